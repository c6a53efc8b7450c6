//! A rank that listens to its peers.

use std::net::IpAddr;
use std::sync::Arc;

use rustix::io::Errno;

use crate::bootstrap::InitParams;
use crate::collnet::Reducers;
use crate::config::Transport;
use crate::config::id::JobId;
use crate::control::{Address, BRIEFLY, Envelope, Listener, Query, Request, Server, ask_all};
use crate::fault::{ErrorKind, Fault};
use crate::job::member::Member;
use crate::job::members::Members;
use crate::net::{Network, interface};
use crate::rank::{Handle, LocalDevice, RankState, neighbours};
use crate::topology::TcpNic;

/// A rank's sockets and network, before it answers. Callers queue until then.
pub(super) struct Listeners {
    pub own: Member,
    listeners: Vec<Listener>,
    network: Network,
    reducers: Reducers,
}

impl Listeners {
    /// At a job's name and a number on this machine, and on TCP if there is a host.
    pub(super) fn open(
        name: u128,
        number: usize,
        host: Option<IpAddr>,
        device: &LocalDevice,
        params: &InitParams,
    ) -> Result<Self, Fault> {
        crate::os::raise_descriptor_limit();
        let local = Listener::new(Address::Local(name, number)).map_err(|error| match error {
            Errno::ADDRINUSE => Fault::new(
                ErrorKind::InvalidArgument,
                format!("rank {number} of this unique id is already taken"),
            )
            .blaming(number),
            error => Fault::system("open the control socket", error),
        })?;
        let mut listeners = vec![local];
        let mut listen = |host: IpAddr| {
            let failed = |error| Fault::system(&format!("listen at {host}"), error);
            let listener = Listener::new(Address::Tcp((host, 0).into())).map_err(failed)?;
            listeners.push_mut(listener).address().map_err(failed)
        };
        let address = host.map(&mut listen).transpose()?;
        let network = Network::new(&params.options, device.gpu.as_ref(), address.is_some())?;
        let mut own = device.member(&params.options, &network, number, address)?;
        for (interface, distance) in &network.interfaces {
            let known = address.filter(|address| address.ip() == interface.address);
            own.interfaces.push(TcpNic {
                name: interface.name.clone(),
                address: known.map_or_else(|| listen(interface.address), Ok)?,
                prefix_len: interface.prefix_len,
                distance: *distance,
            });
        }
        Ok(Self {
            own,
            listeners,
            network,
            reducers: Reducers::new(&params.options, params.settings.ranks)?,
        })
    }
}

/// Dropping it leaves the job.
#[derive(Debug)]
pub(super) struct ControlPlane {
    pub handle: Handle,
    /// A rank that shrinks keeps it, for those that have yet to learn the decision.
    pub server: Option<Arc<Server>>,
}

impl ControlPlane {
    /// A rank of a job that is starting.
    pub(super) fn new(
        id: JobId,
        rank: usize,
        device: &LocalDevice,
        params: &InitParams,
    ) -> Result<Self, Fault> {
        let InitParams {
            settings, options, ..
        } = params;
        let has_network = id.spans_machines()
            || options.node.is_some()
            || !settings.allows_shm
            || settings.transport.is_some_and(Transport::is_network);
        let host = has_network
            .then(|| interface::own_address(options, id.directory))
            .transpose()?;
        let listeners =
            Listeners::open(id.name, rank, host, device, params).inspect_err(|fault| {
                if fault.culprit == Some(rank) {
                    // A job that is still starting would otherwise wait for the rank that this should have been.
                    let envelope = Envelope {
                        from: rank,
                        to: rank,
                        request: Request::Double,
                    };
                    ask_all(
                        &id,
                        &[Query {
                            address: Address::Local(id.name, rank),
                            envelope,
                            patience: 8 * BRIEFLY,
                        }],
                        || true,
                    );
                }
            })?;
        Self::among(id, rank, listeners, None, device, params)
    }

    pub(super) fn among(
        id: JobId,
        rank: usize,
        listeners: Listeners,
        members: Option<&Arc<Members>>,
        device: &LocalDevice,
        params: &InitParams,
    ) -> Result<Self, Fault> {
        let Listeners {
            own,
            listeners,
            mut network,
            mut reducers,
        } = listeners;
        network.rank = rank;
        reducers.first = params.settings.ranks;
        let state = Arc::new(RankState::new(
            id,
            rank,
            own,
            (network, reducers),
            device,
            params.settings,
            params.call_formatter,
        ));
        members
            .iter()
            .for_each(|&members| _ = state.members.set(Arc::clone(members)));
        let mut control_plane = Self {
            handle: Handle(Arc::clone(&state)),
            server: None,
        };
        params
            .abort
            .iter()
            .for_each(|abort| abort.attach(&control_plane.handle));
        // Before it answers, so that a rank of this process which has heard from it can find it.
        neighbours().insert((id, rank), Arc::downgrade(&state));
        control_plane.server = Some(Arc::new(Server::start(
            format!("roundel-ctl-{rank}"),
            state,
            listeners,
        )?));
        Ok(control_plane)
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        let state = &self.handle.0;
        self.handle.spread_fault();
        neighbours().remove(&(state.id, state.rank));
        // First, so that a peer which finds its streams closed also finds this rank gone.
        self.server = None;
        state.heartbeats.close(!std::thread::panicking());
        // A handle may outlive the rank, and should not keep its FIFOs mapped.
        state.inbox.close();
        state.network.close();
        state.reducers.close();
    }
}

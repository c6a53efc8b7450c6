//! The reducer: a control thread that admits members, and a thread for each group.

mod budget;
mod fold;
mod group;
mod member;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};

use roundel_device::launch::MAX_CHANNELS;
use roundel_device::wire::SLOTS;

use self::budget::Budget;
use self::group::ReductionGroup;
use self::member::Member;
use super::address::resolve;
use crate::config::id::JobId;
use crate::config::{Options, ReducerSecret};
use crate::control::{
    Address, Application, Envelope, Listener, Outcome, Request, Response, Server, Service,
};
use crate::fault::{ErrorKind, Fault};
use crate::net::ib::Verbs;
use crate::os::lock;
use crate::topology::{Distance, Nic};

/// Each has a thread.
const MOST_GROUPS: usize = 4096;
/// As many as a communicator can have ranks.
const MOST_NODES: u32 = 4096;
/// A rank waits for data and for credit on each channel.
const MOST_GROUPS_ASKED: usize = 2 * MAX_CHANNELS;

/// A server that folds its groups' slices as they pass. It stops when it is dropped.
#[derive(Debug)]
pub struct Reducer {
    address: SocketAddr,
    server: Option<Server>,
    service: Arc<ReducerService>,
}

impl Reducer {
    /// Listens at `host:port`, where port 0 takes any. Its groups may take half of the machine's memory.
    pub fn start(address: &str, options: &Options) -> Result<Self, Fault> {
        Self::with_budget(address, options, Budget::half_of_memory())
    }

    /// Its groups may take so many bytes.
    pub(super) fn with_budget(address: &str, options: &Options, bytes: u64) -> Result<Self, Fault> {
        let failed = |error| Fault::system(&format!("listen at {address}"), error);
        let resolved = resolve(address, options)?;
        if options.reducer_secret.is_none() && !resolved.ip().to_canonical().is_loopback() {
            let message = format!(
                "anyone who can reach {address} could use this reducer: give it and its ranks a ROUNDEL_REDUCER_SECRET"
            );
            return Err(Fault::new(ErrorKind::InvalidArgument, message));
        }
        let listener = Listener::new(Address::Tcp(resolved)).map_err(failed)?;
        let address = listener.address().map_err(failed)?;
        let service = Arc::new(ReducerService {
            id: ReducerSecret::id(options),
            verbs: Verbs::open(options),
            budget: Budget::new(bytes),
            groups: Mutex::default(),
        });
        let server = Server::start(
            "roundel-reducer".into(),
            Arc::clone(&service),
            vec![listener],
        )?;
        Ok(Self {
            address,
            server: Some(server),
            service,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The bytes that its groups hold.
    #[cfg(test)]
    pub(super) fn held(&self) -> u64 {
        self.service.budget.held()
    }

    /// Keeps it from answering requests about groups, until this is dropped.
    #[cfg(test)]
    pub(super) fn freeze(&self) -> impl Sized {
        lock(&self.service.groups)
    }
}

impl Drop for Reducer {
    fn drop(&mut self) {
        // First, so that no group begins, and a rank that finds its stream closed also finds the reducer gone.
        self.server = None;
        let groups = std::mem::take(&mut *lock(&self.service.groups));
        groups
            .values()
            .filter_map(Weak::upgrade)
            .for_each(|group| group.stop());
    }
}

/// What the control thread answers from.
#[derive(Debug)]
struct ReducerService {
    id: JobId,
    /// Or why there are none.
    verbs: Result<Verbs, String>,
    budget: Budget,
    /// A group is kept by its thread, and by applicants whose answers are still being sent.
    groups: Mutex<HashMap<u128, Weak<ReductionGroup>>>,
}

impl ReducerService {
    fn enrol(&self, application: Application) -> Result<Outcome, Fault> {
        let Application {
            membership,
            shape,
            verbs,
        } = application;
        let buffer_size = shape.slot_len as usize * SLOTS as usize;
        let is_sound = membership.node < membership.nodes
            && membership.nodes <= MOST_NODES
            && Options::check_buffer_size(buffer_size).is_ok()
            // Far from any overflow.
            && shape.first_step < 1 << 60;
        if !is_sound {
            let message = format!(
                "it cannot be node {} of {} with {shape:?}",
                membership.node, membership.nodes
            );
            return Err(Fault::new(ErrorKind::Mismatch, message));
        }
        let group = {
            let mut groups = lock(&self.groups);
            groups.retain(|_, group| group.strong_count() > 0);
            match groups.get(&membership.group).and_then(Weak::upgrade) {
                Some(group) => group,
                None if groups.len() >= MOST_GROUPS => {
                    let message = format!("it serves {MOST_GROUPS} groups already");
                    return Err(Fault::new(ErrorKind::System, message));
                }
                None => {
                    let group =
                        Arc::new(ReductionGroup::new(membership.nodes, shape, &self.budget)?);
                    groups.insert(membership.group, Arc::downgrade(&group));
                    group
                }
            }
        };
        group.check(membership, shape)?;
        let stagings = group.stage()?;
        let (member, greetings) = match verbs {
            None => (Member::over_tcp(stagings), None),
            Some((port, greetings)) => {
                let verbs = self.verbs.as_ref();
                let verbs = verbs.map_err(|why| Fault::new(ErrorKind::Mismatch, why))?;
                let (member, own) = Member::over_verbs(stagings, verbs, port, greetings)
                    .map_err(|error| Fault::system("connect over verbs", error))?;
                (member, Some(own))
            }
        };
        Ok(Outcome {
            then: Some(Box::new(move |socket| {
                member.open(socket);
                group.admit(membership.node, member);
            })),
            ..Response::Enrolled(greetings).into()
        })
    }

    fn nics(&self) -> Result<Vec<Nic>, String> {
        // Its threads run on any core, so no port is nearer than another.
        let nic = |port| Nic {
            port,
            distance: Distance::System,
        };
        let ports = self.verbs.as_ref().map_err(String::clone)?.ports();
        Ok(ports.into_iter().map(nic).collect())
    }
}

impl Service for ReducerService {
    fn secret(&self, name: u128) -> Option<u128> {
        (name == self.id.name).then_some(self.id.secret)
    }

    fn respond(self: Arc<Self>, _: u128, envelope: Envelope) -> Option<Outcome> {
        Some(match envelope.request {
            Request::Ports => Response::Ports(self.nics()).into(),
            Request::Enrol(application) => {
                (self.enrol(*application)).unwrap_or_else(|fault| Response::Failed(fault).into())
            }
            Request::Progress(node, groups) => {
                let progress = |group: &u128| {
                    let group = lock(&self.groups).get(group)?.upgrade()?;
                    group.progress(node)
                };
                Response::Progress(
                    groups
                        .iter()
                        .take(MOST_GROUPS_ASKED)
                        .map(progress)
                        .collect(),
                )
                .into()
            }
            _ => return None,
        })
    }

    fn report_fault(&self, fault: Fault) {
        tracing::warn!(%fault, "a reducer turns callers away");
    }
}

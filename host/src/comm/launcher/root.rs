//! Where rank 0 of a job on several machines waits for the others.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::ops::Range;

use roundel_settings::{Variables, value};
use roundel_transports::{Family, Options};
use xxhash_rust::xxh3::xxh3_64;

use super::detect::Kind;
use super::hostlist;
use crate::{Error, ErrorKind, Result};

/// Below the ephemeral ports, Kubernetes' node ports and `torchrun`'s defaults.
const PORTS: Range<u16> = 20000..29400;

/// A host and port, as the environment names them.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Root {
    pub host: String,
    pub port: u16,
    /// The variable that gave the host.
    pub source: &'static str,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Addresses {
    pub dial: SocketAddr,
    pub listen: SocketAddr,
}

impl Root {
    /// `name` is the communicator's, from which a port is derived.
    pub(super) fn find(kind: Kind, name: &str, variables: Variables<'_>) -> Result<Self> {
        let held = |name| Some((name, variables.text(name)?.parse::<u16>().ok()?));
        let holders: &[_] = match kind {
            Kind::Srun => &[
                "MASTER_PORT",
                "SLURM_SRUN_COMM_PORT",
                "SLURM_STEP_LAUNCHER_PORT",
            ],
            _ => &["MASTER_PORT"],
        };
        let held = Vec::from_iter(holders.iter().copied().filter_map(held));
        let holder = |port| Some(held.iter().find(|held| held.1 == port)?.0);

        let named = variables
            .parse("ROUNDEL_ROOT", |text| {
                let (host, port) = value::host_and_port(text)?;
                match port.and_then(holder) {
                    Some(name) => Err(format!("that port is {name}; choose another, or none")),
                    None => Ok((host, port)),
                }
            })
            .map_err(Error::invalid)?;
        let (source, host, port) = if let Some((host, port)) = named {
            ("ROUNDEL_ROOT", host, port)
        // `MASTER_ADDR` may be left from an earlier step, or be the whole allocation's first node. Under `mpirun`
        // the step is that of its daemons, and need not start at rank 0's node.
        } else if kind == Kind::Srun
            && let Some(host) = variables
                .parse("SLURM_STEP_NODELIST", hostlist::first)
                .map_err(Error::invalid)?
        {
            ("SLURM_STEP_NODELIST", host, None)
        } else if let Some(host) = variables.text("MASTER_ADDR") {
            (
                "MASTER_ADDR",
                host.trim_matches(['[', ']']).to_owned(),
                None,
            )
        } else {
            let how = match kind {
                Kind::OpenMpi => ", as with `mpirun -x ROUNDEL_ROOT=HOST`",
                Kind::Mpich => ", as with `mpirun -genv ROUNDEL_ROOT HOST`",
                Kind::Torchrun | Kind::Srun => "",
            };
            return Err(Error::invalid(format!(
                "this job spans machines, and {} does not say which has rank 0: export its name or address to \
                 all ranks as ROUNDEL_ROOT{how}",
                kind.name()
            )));
        };
        let port = port.unwrap_or_else(|| {
            let next = |port: u16| PORTS.start + (port - PORTS.start + 1) % PORTS.len() as u16;
            let mut port = PORTS.start + (xxh3_64(name.as_bytes()) % PORTS.len() as u64) as u16;
            while holder(port).is_some() {
                port = next(port);
            }
            port
        });
        Ok(Self { host, port, source })
    }

    pub(super) fn resolve(&self, options: &Options, is_here: bool) -> Result<Addresses> {
        let failure = |why: &dyn std::fmt::Display| {
            let message = format!(
                "cannot resolve `{}`, which {} gives as rank 0's host: {why}",
                self.host, self.source
            );
            Error::new(ErrorKind::System, message)
        };
        let found = (&*self.host, self.port).to_socket_addrs();
        let found = Vec::from_iter(
            found
                .map_err(|error| failure(&error))?
                .map(|address| address.ip()),
        );
        let chosen = choose(found.iter().copied(), options.family)
            .ok_or_else(|| failure(&"it has no address"))?;
        let has_rivals = found
            .iter()
            .any(|&other| other != chosen && other.is_ipv4() == chosen.is_ipv4());
        let own = || roundel_transports::default_address(options).map_err(Error::from_fault);
        let is_doubtful = is_here
            && (has_rivals && own().is_ok_and(|own| found.contains(&own))
                || UdpSocket::bind((chosen, 0)).is_err());
        self.addresses(chosen, is_doubtful, own)
    }

    /// Many systems map their own name to 127.0.1.1, while other machines know it by an address that this one
    /// cannot guess. Rank 0 then listens on all, unless the user asked for loopback. So it does if the address
    /// `is_doubtful`: one of several, or not this machine's own, as behind NAT.
    pub(super) fn addresses(
        &self,
        resolved: IpAddr,
        is_doubtful: bool,
        own: impl FnOnce() -> Result<IpAddr>,
    ) -> Result<Addresses> {
        let is_literal =
            self.host.parse::<IpAddr>().is_ok() || self.host.eq_ignore_ascii_case("localhost");
        // Not `MASTER_ADDR`, which the first node's `torchrun` may give as `localhost` while it listens everywhere.
        let is_meant =
            is_literal && (self.source == "ROUNDEL_ROOT" || self.source.ends_with("_COMM_ID"));
        let is_misleading = (resolved.is_loopback() || is_doubtful) && !is_meant;
        let dial = if is_misleading { own()? } else { resolved };
        let listen = match dial {
            _ if !is_misleading || dial.is_loopback() => dial,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let [dial, listen] = [dial, listen].map(|ip| SocketAddr::new(ip, self.port));
        Ok(Addresses { dial, listen })
    }
}

/// The same whatever order the resolver gives.
pub(super) fn choose(
    found: impl Iterator<Item = IpAddr>,
    family: Option<Family>,
) -> Option<IpAddr> {
    let is_link_local = |ip| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    found.min_by_key(|&ip| {
        (
            is_link_local(ip),
            ip.is_ipv6() != (family == Some(Family::V6)),
            !ip.is_loopback(),
            ip,
        )
    })
}

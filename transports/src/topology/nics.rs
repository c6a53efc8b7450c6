//! Which RDMA ports or interfaces a connection uses. Both ends work it out alike.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::Distance;

/// An active port, as other ranks hear of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    /// Its device, such as `mlx5_0`.
    pub device: String,
    /// Counted from 1.
    pub number: u8,
    /// It reaches only ports on the same.
    pub fabric: Fabric,
}

/// The earlier is the likelier to be meant for a job's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Fabric {
    /// InfiniBand itself.
    InfiniBand,
    /// RoCE, with an IPv4 address.
    RoceV4,
    /// RoCE, with an IPv6 address.
    RoceV6,
    /// IPv6 too, as a port has before it is given any address.
    RoceLinkLocal,
}

/// One of a rank's ports. Those at the same place in two ranks' lists are taken to be on one rail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Nic {
    pub port: Port,
    /// From the rank's GPU, or its cores.
    pub distance: Distance,
}

/// An interface on which a rank listens for streams.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TcpNic {
    pub name: String,
    pub address: SocketAddr,
    /// The bits of the address that name its subnet.
    pub prefix_len: u8,
    pub distance: Distance,
}

impl TcpNic {
    fn has_on_subnet(&self, other: IpAddr) -> bool {
        let differing = match (self.address.ip(), other) {
            (IpAddr::V4(a), IpAddr::V4(b)) => u128::from(a.to_bits() ^ b.to_bits()) << 96,
            (IpAddr::V6(a), IpAddr::V6(b)) => a.to_bits() ^ b.to_bits(),
            _ => return false,
        };
        differing.leading_zeros() >= self.prefix_len.into()
    }
}

fn suit([near, far]: [&[Nic]; 2], [a, b]: [usize; 2], cross_nic: Option<bool>) -> bool {
    near[a].port.fabric == far[b].port.fabric && (a == b || cross_nic != Some(false))
}

fn every_pair([near, far]: [usize; 2]) -> impl Iterator<Item = [usize; 2]> + Clone {
    (0..near).flat_map(move |a| (0..far).map(move |b| [a, b]))
}

/// Whether [`choose`] would find any.
pub(crate) fn can_meet(ends: [&[Nic]; 2], cross_nic: Option<bool>) -> bool {
    every_pair(ends.map(<[_]>::len)).any(|pair| suit(ends, pair, cross_nic))
}

/// An index into each list. Each end's turns go round its best ports, but the receiver keeps to the sender's rail
/// if it can, unless it is free to cross.
pub(crate) fn choose(
    ends: [&[Nic]; 2],
    cross_nic: Option<bool>,
    turns: [usize; 2],
) -> Option<[usize; 2]> {
    let cost = |[a, b]: [usize; 2]| {
        let (near, far) = (&ends[0][a], &ends[1][b]);
        suit(ends, [a, b], cross_nic)
            .then_some((near.distance as u32 + far.distance as u32, near.port.fabric))
    };
    take_turns(
        ends.map(<[_]>::len),
        cost,
        |[a, b]| a == b && cross_nic.is_none(),
        turns,
    )
}

/// The same for interfaces. Two suit each other if they are on one subnet or, as on routed rails, have one name.
pub(crate) fn choose_interfaces(
    [near, far]: [&[TcpNic]; 2],
    turns: [usize; 2],
) -> Option<[&TcpNic; 2]> {
    let is_rail = |[a, b]: [usize; 2]| near[a].name == far[b].name;
    let cost = |[a, b]: [usize; 2]| {
        let is_alike = near[a].address.is_ipv4() == far[b].address.is_ipv4();
        (near[a].has_on_subnet(far[b].address.ip()) || is_alike && is_rail([a, b]))
            .then_some(near[a].distance as u32 + far[b].distance as u32)
    };
    take_turns([near.len(), far.len()], cost, is_rail, turns).map(|[a, b]| [&near[a], &far[b]])
}

/// Among the pairs that cost least; `None` is for one that cannot be used.
fn take_turns<C: Ord + Copy>(
    lens: [usize; 2],
    cost: impl Fn([usize; 2]) -> Option<C>,
    is_preferred: impl Fn([usize; 2]) -> bool,
    turns: [usize; 2],
) -> Option<[usize; 2]> {
    let least = every_pair(lens).filter_map(&cost).min()?;
    let best = Vec::from_iter(every_pair(lens).filter(|&pair| cost(pair) == Some(least)));
    let by_sender = Vec::from_iter(best.chunk_by(|one, next| one[0] == next[0]));
    let own = by_sender[turns[0] % by_sender.len()];
    let preferred = own.iter().find(|&&pair| is_preferred(pair));
    Some(*preferred.unwrap_or(&own[turns[1] % own.len()]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::Distance::{Switch, System};

    fn nics(distances: &[Distance], fabric: Fabric) -> Vec<Nic> {
        let nic = |&distance| Nic {
            port: Port {
                device: "nic".into(),
                number: 1,
                fabric,
            },
            distance,
        };
        distances.iter().map(nic).collect()
    }

    #[test]
    fn channels_spread_over_the_nearest_ports_and_cross_rails_only_if_they_may() {
        let (alike, left, right) = (
            nics(&[Switch; 2], Fabric::RoceV4),
            nics(&[Switch, System], Fabric::RoceV4),
            nics(&[System, Switch], Fabric::RoceV4),
        );
        for (ends, cross_nic, expected) in [
            ([&alike, &alike], None, [[0, 0], [1, 1], [0, 0]]),
            ([&alike, &alike], Some(true), [[0, 1], [1, 0], [0, 1]]),
            ([&left, &left], None, [[0, 0]; 3]),
            ([&left, &right], None, [[0, 1]; 3]),
            ([&left, &right], Some(false), [[0, 0], [1, 1], [0, 0]]),
        ] {
            assert_eq!(
                [0, 1, 2].map(
                    |turn| choose(ends.map(Vec::as_slice), cross_nic, [turn, turn + 1]).unwrap()
                ),
                expected
            );
        }
        for other in [Fabric::InfiniBand, Fabric::RoceLinkLocal] {
            assert_eq!(
                choose([&alike, &nics(&[Switch], other)], None, [0; 2]),
                None
            );
        }
        let mixed = [
            nics(&[Switch], Fabric::RoceV4),
            nics(&[Switch], Fabric::InfiniBand),
        ]
        .concat();
        assert_eq!(
            [0, 1].map(|turn| choose([&mixed; 2], None, [turn; 2])),
            [Some([1, 1]); 2]
        );
    }

    #[test]
    fn interfaces_pair_by_subnet_or_else_by_name() {
        let node = |all: &[(&str, &str, u8)]| {
            Vec::from_iter(all.iter().map(|&(name, ip, prefix_len)| TcpNic {
                name: name.into(),
                address: (ip.parse::<IpAddr>().unwrap(), 1).into(),
                prefix_len,
                distance: System,
            }))
        };
        let here = node(&[("eth0", "10.0.0.1", 24), ("eth1", "10.0.1.1", 24)]);
        for (there, expected) in [
            (
                node(&[("ens5", "10.0.1.2", 24), ("ens6", "10.0.0.2", 24)]),
                Some(["ens6", "ens5"]),
            ),
            (
                node(&[("eth1", "10.8.1.2", 32), ("eth0", "10.8.0.2", 32)]),
                Some(["eth0", "eth1"]),
            ),
            (
                node(&[("ens5", "10.0.2.2", 24), ("eth0", "fd00::2", 64)]),
                None,
            ),
        ] {
            let found =
                [0, 1].map(|turn| Some(&*choose_interfaces([&here, &there], [turn, 0])?[1].name));
            assert_eq!(found, expected.map_or([None; 2], |names| names.map(Some)));
        }
    }
}

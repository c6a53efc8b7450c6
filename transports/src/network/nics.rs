//! Which RDMA ports a connection uses. Both ends work it out alike.

use serde::{Deserialize, Serialize};

use super::ib::Port;
use crate::hardware::Distance;

/// One of a rank's ports. Those at the same place in two ranks' lists are taken to be on one rail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Nic {
    pub port: Port,
    /// From the rank's GPU, or its cores.
    pub distance: Distance,
}

/// How many are as near as any.
pub(crate) fn nearest(nics: &[Nic]) -> usize {
    let least = nics.iter().map(|nic| nic.distance).min();
    nics.iter()
        .filter(|nic| Some(nic.distance) == least)
        .count()
}

/// An index into each list. Successive turns go round the best pairs.
pub(crate) fn choose(
    [near, far]: [&[Nic]; 2],
    cross_nic: Option<bool>,
    turn: usize,
) -> Option<[usize; 2]> {
    // In this order, neighbouring turns differ at both ends.
    let pairs =
        (0..far.len()).flat_map(|shift| (0..near.len()).map(move |a| [a, (a + shift) % far.len()]));
    let usable = pairs.filter(|&[a, b]| {
        near[a].port.is_roce == far[b].port.is_roce && (a == b || cross_nic != Some(false))
    });
    let cost = |[a, b]: [usize; 2]| {
        (
            near[a].distance as u32 + far[b].distance as u32,
            a != b && cross_nic.is_none(),
        )
    };
    let least = usable.clone().map(cost).min()?;
    let best = Vec::from_iter(usable.filter(|&pair| cost(pair) == least));
    Some(best[turn % best.len()])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hardware::Distance::{Switch, System};

    fn nics(distances: &[Distance], is_roce: bool) -> Vec<Nic> {
        let nic = |&distance| Nic {
            port: Port {
                device: "nic".into(),
                number: 1,
                is_roce,
            },
            distance,
        };
        distances.iter().map(nic).collect()
    }

    #[test]
    fn channels_spread_over_the_nearest_ports_and_cross_rails_only_if_they_may() {
        let (alike, left, right) = (
            nics(&[Switch; 2], true),
            nics(&[Switch, System], true),
            nics(&[System, Switch], true),
        );
        for (ends, cross_nic, expected) in [
            ([&alike, &alike], None, [[0, 0], [1, 1], [0, 0]]),
            ([&alike, &alike], Some(true), [[0, 0], [1, 1], [0, 1]]),
            ([&left, &left], None, [[0, 0]; 3]),
            ([&left, &right], None, [[0, 1]; 3]),
            ([&left, &right], Some(false), [[0, 0], [1, 1], [0, 0]]),
        ] {
            assert_eq!(
                [0, 1, 2].map(|turn| choose(ends.map(Vec::as_slice), cross_nic, turn).unwrap()),
                expected
            );
        }
        assert_eq!(choose([&alike, &nics(&[Switch], false)], None, 0), None);
    }
}

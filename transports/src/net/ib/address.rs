//! Which of its GIDs a port goes by, and how it reaches another port.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::topology::Fabric;

/// An entry in a port's table of GIDs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub index: u8,
    pub gid: Ipv6Addr,
    pub is_roce_v2: bool,
}

/// Where a port is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Address {
    pub is_roce: bool,
    /// Whether packets need a global routing header even within its subnet, as a virtual function's do.
    pub needs_header: bool,
    pub lid: u16,
    pub gid: Ipv6Addr,
}

/// What packets to a port must bear.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Heading {
    pub lid: u16,
    /// If they need a global routing header.
    pub gid: Option<Ipv6Addr>,
}

/// The LID by which other InfiniBand subnets reach this GID, if they can.
fn floating_lid(gid: Ipv6Addr) -> Option<u16> {
    Some(gid.segments()[2]).filter(|&lid| lid != 0)
}

/// The entry that the user asked for, or else the one that reaches furthest. Only RoCE heeds the user, since a
/// machine's InfiniBand ports lack the index that its Ethernet ports need.
pub(super) fn choose(table: &[Entry], is_roce: bool, wanted: Option<u8>) -> Option<Entry> {
    let filled = table
        .iter()
        .copied()
        .filter(|entry| !entry.gid.is_unspecified());
    let at = |index| filled.clone().find(|entry| entry.index == index);
    match wanted.filter(|_| is_roce) {
        Some(index) => at(index),
        None if is_roce => filled.min_by_key(|entry| {
            let ipv4 = entry.gid.to_ipv4_mapped();
            let is_local = ipv4.map_or(entry.gid.is_unicast_link_local(), |ip| ip.is_link_local());
            (!entry.is_roce_v2, is_local, ipv4.is_none(), entry.index)
        }),
        None => at(1)
            .filter(|entry| floating_lid(entry.gid).is_some())
            .or_else(|| at(0)),
    }
}

impl Address {
    pub(super) fn fabric(&self) -> Fabric {
        match self.gid {
            _ if !self.is_roce => Fabric::InfiniBand,
            gid if gid.to_ipv4_mapped().is_some() => Fabric::RoceV4,
            gid if gid.is_unicast_link_local() => Fabric::RoceLinkLocal,
            _ => Fabric::RoceV6,
        }
    }

    /// How to reach `peer` from here, or why it cannot be done.
    pub(super) fn heading(&self, peer: &Self) -> Result<Heading, String> {
        if self.is_roce != peer.is_roce {
            return Err(
                "one port is InfiniBand and the other RoCE: choose ports with ROUNDEL_IB_HCA"
                    .into(),
            );
        }
        let is_ipv4 = |address: &Self| address.gid.to_ipv4_mapped().is_some();
        if self.is_roce && is_ipv4(self) != is_ipv4(peer) {
            return Err(format!(
                "the GIDs {} and {} are of different IP versions: choose them with ROUNDEL_IB_GID_INDEX",
                self.gid, peer.gid
            ));
        }
        let subnet = |address: &Self| address.gid.segments()[3];
        let (lid, gid) = if self.is_roce {
            (0, Some(peer.gid))
        } else if subnet(self) == subnet(peer) {
            let needs_header = self.needs_header || peer.needs_header;
            (peer.lid, needs_header.then_some(peer.gid))
        } else {
            (floating_lid(peer.gid).unwrap_or(peer.lid), Some(peer.gid))
        };
        Ok(Heading { lid, gid })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(table: &[(&str, bool)], is_roce: bool, wanted: Option<u8>) -> Option<u8> {
        let entries = Vec::from_iter((0..).zip(table).map(|(index, &(gid, is_roce_v2))| Entry {
            index,
            gid: gid.parse().unwrap(),
            is_roce_v2,
        }));
        choose(&entries, is_roce, wanted).map(|entry| entry.index)
    }

    fn address(is_roce: bool, lid: u16, gid: &str) -> Address {
        let gid = gid.parse().unwrap();
        Address {
            is_roce,
            needs_header: false,
            lid,
            gid,
        }
    }

    #[test]
    fn roce_prefers_version_2_then_a_routable_address_then_ipv4() {
        let table = [
            ("fe80::1", false),
            ("::ffff:10.0.0.1", false),
            ("fe80::1", true),
            ("::ffff:169.254.0.1", true),
            ("fd00::1", true),
            ("::ffff:10.0.0.1", true),
        ];
        for len in 1..=table.len() {
            assert_eq!(chosen(&table[..len], true, None), Some(len as u8 - 1));
        }
        assert_eq!(chosen(&[("::", true)], true, None), None);
    }

    #[test]
    fn infiniband_takes_the_second_gid_only_if_it_is_routable() {
        for (second, index) in [("fec0:0:12:1::5", 1), ("fec0:0:0:1::5", 0), ("::", 0)] {
            let table = [("fe80::5", false), (second, false)];
            assert_eq!(
                [None, Some(3)].map(|wanted| chosen(&table, false, wanted)),
                [Some(index); 2]
            );
        }
    }

    #[test]
    fn an_index_that_was_asked_for_has_no_substitute() {
        let table = [("fe80::1", true), ("::ffff:10.0.0.1", true), ("::", true)];
        let found = [0, 2, 3].map(|index| chosen(&table, true, Some(index)));
        assert_eq!(found, [Some(0), None, None]);
    }

    #[test]
    fn a_port_that_needs_a_global_header_gets_one_both_ways() {
        let plain = address(false, 3, "fe80::5");
        let guest = Address {
            needs_header: true,
            ..address(false, 4, "fe80::6")
        };
        for (here, peer) in [(plain, guest), (guest, plain)] {
            let (lid, gid) = (peer.lid, Some(peer.gid));
            assert_eq!(here.heading(&peer), Ok(Heading { lid, gid }));
        }
    }

    #[test]
    fn infiniband_otherwise_needs_a_global_header_only_between_subnets() {
        let here = address(false, 3, "fec0:0:11:1::5");
        for (gid, lid, is_global) in [
            ("fec0:0:12:1::6", 4, false),
            ("fec0:0:12:2::6", 0x12, true),
            ("fec0:0:0:2::6", 4, true),
        ] {
            let peer = address(false, 4, gid);
            let gid = is_global.then_some(peer.gid);
            assert_eq!(here.heading(&peer), Ok(Heading { lid, gid }));
        }
    }

    #[test]
    fn a_fabric_goes_by_the_link_and_the_kind_of_address() {
        let fabrics =
            ["::ffff:10.0.0.1", "fd00::6", "fe80::6"].map(|gid| address(true, 0, gid).fabric());
        assert_eq!(
            fabrics,
            [Fabric::RoceV4, Fabric::RoceV6, Fabric::RoceLinkLocal]
        );
        assert_eq!(address(false, 4, "fe80::6").fabric(), Fabric::InfiniBand);
    }

    #[test]
    fn ports_that_cannot_meet_name_the_cure() {
        let here = address(true, 0, "::ffff:10.0.0.1");
        let why = |peer| here.heading(&peer).unwrap_err();
        assert!(why(address(false, 4, "fe80::6")).ends_with("ROUNDEL_IB_HCA"));
        assert!(why(address(true, 0, "fd00::6")).ends_with("ROUNDEL_IB_GID_INDEX"));
    }
}

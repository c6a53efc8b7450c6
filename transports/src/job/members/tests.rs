use super::*;
use crate::job::member::ProcessToken;
use crate::topology::{Fabric, Hardware, Location, Nic, Port};

/// Devices 0 and 1 are joined by NVLink, 0 and 2 by a PCIe switch, 0 and 4 by a host bridge, and 3 reaches
/// nothing.
fn member(process: ProcessToken, device: u64) -> Member {
    use Distance::{Bridge, Switch, System};
    use Nvlink::{Absent, Up};
    let peers = [
        &[(1, Up, System), (2, Absent, Switch), (4, Absent, Bridge)][..],
        &[(0, Up, System)],
        &[(0, Absent, Switch)],
        &[],
        &[(0, Absent, Bridge)],
    ];
    let access = |other| {
        let mut linked = peers[device as usize].iter();
        let found = linked.find(|link| link.0 == other);
        PeerAccess {
            device: other,
            can_map: found.is_some(),
            nvlink: found.map_or(Absent, |link| link.1),
            distance: found.map_or(System, |link| link.2),
        }
    };
    let gpu = Gpu {
        device,
        name: String::new(),
        bus_id: String::new(),
        context: 100 + device,
        capability: 90,
        target: 90,
        resident_blocks: 64,
        peers: (0..5)
            .filter(|&other| other != device)
            .map(access)
            .collect(),
        nvml_failure: None,
        has_nvlink: device < 2,
        is_mig: false,
        has_pools: true,
        has_multicast: false,
    };
    Member {
        process,
        machine: process / 10,
        ipc: 0,
        interfaces: Vec::new(),
        name: "the same everywhere".into(),
        is_labelled: false,
        socket: 0,
        address: Some(([127, 0, 0, 1], 1).into()),
        nics: Err("it is a test".into()),
        gpu: Some(gpu),
        location: Location::default(),
    }
}

fn members(all: Vec<Member>, transport: Option<Transport>) -> Result<Members, Fault> {
    let settings = Settings {
        ranks: all.len(),
        max_blocks: None,
        transport,
        allows_p2p: true,
        allows_shm: true,
        p2p_level: P2pLevel::default(),
        direct: true,
        has_foreign_buffers: false,
        slot_lens: [256; 3],
        network_slot_lens: [256; 3],
        first_step: 0,
        streams: 1,
        queue_pairs: 1,
        cross_nic: None,
        reducers: Default::default(),
        nvls: false,
    };
    Members::new(all, &settings, Vec::new())
}

#[test]
fn nodes_go_by_memory_and_not_by_name() {
    let all = vec![member(10, 0), member(20, 1), member(11, 1)];
    let linked = members(all.clone(), Some(Transport::Shm)).unwrap();
    assert_eq!(linked.nodes(), [0, 1, 0]);
    assert_eq!(
        [1, 2].map(|peer| linked.path(0, peer).transport),
        [Transport::Socket, Transport::Shm]
    );
    assert_eq!(
        linked.explain(0, 1),
        "different nodes, and rank 0 has no RDMA port: it is a test"
    );
    let fault = members(all, Some(Transport::Ib)).unwrap_err();
    assert_eq!(
        fault.message,
        "the IB transport was forced, but rank 0 has no RDMA port: it is a test"
    );
}

#[test]
fn each_pair_gets_what_its_link_can_do() {
    use Transport::{P2p, Shm};
    // The transport, whether lines stay whole, and whether direct primitives may skip the FIFO.
    for (others, expected) in [
        (&[(0, 0)][..], (P2p, true, true)),
        (&[(0, 1)], (P2p, true, true)),
        (&[(0, 2)], (P2p, false, false)),
        (&[(0, 3)], (Shm, false, false)),
        (&[(0, 4)], (Shm, false, false)),
        (&[(1, 0)], (P2p, true, false)),
        (&[(1, 1)], (P2p, true, false)),
        (&[(1, 3)], (Shm, false, false)),
        (&[(1, 1), (1, 2)], (P2p, true, false)),
        (&[(10, 1)], (Transport::Socket, true, false)),
    ] {
        let devices = [(0, 0)].iter().chain(others);
        let all = devices.map(|&(process, device)| member(process, device));
        let members = members(all.collect(), None).unwrap();
        let path = members.path(0, 1);
        let found = (path.transport, path.is_coherent, path.allows_direct());
        assert_eq!((found, members.path(1, 0)), (expected, path), "{others:?}");
    }
}

#[test]
fn forcing_p2p_names_a_pair_that_cannot_have_it() {
    let all = vec![member(0, 0), member(0, 1), member(0, 2)];
    let fault = members(all, Some(Transport::P2p)).unwrap_err();
    assert!(
        (fault.message).ends_with(
            "ranks 1 and 2 cannot map each other's GPU memory: the GPUs have no peer access"
        ),
        "{fault}"
    );
}

/// The ranks of two processes, on device 0 and another. `change` applies to the second one's GPU.
fn pair(device: u64, change: fn(&mut Gpu)) -> Vec<Member> {
    let mut all = vec![member(0, 0), member(1, device)];
    change(all[1].gpu.as_mut().unwrap());
    all
}

fn isolate(gpu: &mut Gpu) {
    gpu.peers.clear();
}

fn cut_nvlink(gpu: &mut Gpu) {
    gpu.peers[0].nvlink = Nvlink::Down;
}

fn lose_nvml(gpu: &mut Gpu) {
    gpu.nvml_failure = Some("NVML is missing".into());
    gpu.peers[0].nvlink = gpu.peers[0].nvlink.min(Nvlink::Unconfirmed);
}

#[test]
fn a_slow_link_has_one_cause_in_its_reason_and_its_warning() {
    let mut contexts = pair(0, |gpu| gpu.context += 1);
    contexts[1].process = 0;
    let mut containers = pair(1, |_| ());
    containers[1].ipc = 1;
    let blind = |gpu: &mut Gpu| {
        lose_nvml(gpu);
        isolate(gpu);
    };
    for (all, cause) in [
        (
            pair(1, isolate),
            "a process is isolated from its peer's GPU",
        ),
        (pair(1, blind), "NVML is missing"),
        (pair(1, lose_nvml), "no link counts as NVLink"),
        (pair(1, cut_nvlink), "NVLink is down"),
        (pair(1, |gpu| gpu.has_pools = false), "no memory pools"),
        (
            pair(1, |gpu| gpu.peers[0].can_map = false),
            "no peer access",
        ),
        (pair(4, |_| ()), "ROUNDEL_P2P_LEVEL"),
        (contexts, "different contexts"),
        (containers, "--ipc=host"),
    ] {
        let linked = members(all.clone(), None).unwrap();
        assert_eq!(linked.path(0, 1).transport, Transport::Shm, "{cause}");
        let warning = linked.shortfall(0, 1, false).expect(cause);
        assert_eq!(linked.shortfall(1, 0, false).as_ref(), Some(&warning));
        for text in [warning, linked.explain(0, 1)] {
            assert!(text.contains(cause), "{text}");
        }
        let forced = members(all.clone(), Some(Transport::Shm)).unwrap();
        assert_eq!(forced.shortfall(0, 1, false), None, "{cause}");
        let settings = Settings {
            allows_p2p: false,
            ..linked.settings
        };
        let disabled = Members::new(all, &settings, Vec::new()).unwrap();
        assert_eq!(disabled.shortfall(0, 1, false), None, "{cause}");
    }
}

#[test]
fn there_is_no_warning_where_nothing_is_lost() {
    let mig = |gpu: &mut Gpu| {
        gpu.is_mig = true;
        isolate(gpu);
    };
    let mut far_apart = pair(4, isolate);
    for (bridge, member) in far_apart.iter_mut().enumerate() {
        let location = format!(r#"{{"processor": 0, "steps": [{bridge}]}}"#);
        member.location = serde_json::from_str(&location).unwrap();
    }
    for (all, reason) in [
        (far_apart, "isolated"),
        (pair(0, |_| ()), "one GPU"),
        (pair(1, |_| ()), "over NVLink"),
        (pair(2, |_| ()), "over PCIe"),
        (pair(2, lose_nvml), "over PCIe"),
        (pair(3, |gpu| gpu.has_pools = false), "no peer access"),
        (pair(1, mig), "MIG"),
        (vec![member(0, 0), member(10, 4)], "different nodes"),
    ] {
        let linked = members(all, None).unwrap();
        assert!(linked.explain(0, 1).contains(reason), "{reason}");
        assert_eq!(linked.shortfall(0, 1, false), None, "{reason}");
    }
}

#[test]
fn a_chosen_level_silences_only_what_it_rules_out() {
    let warns = |p2p_level, all: Vec<Member>| {
        let settings = Settings {
            p2p_level,
            ..members(all.clone(), None).unwrap().settings
        };
        let linked = Members::new(all, &settings, Vec::new()).unwrap();
        linked.shortfall(0, 1, true).is_some()
    };
    assert!(!warns(P2pLevel::default(), pair(4, |_| ())));
    assert!(!warns(
        P2pLevel::Nvlink,
        pair(2, |gpu| gpu.has_pools = false)
    ));
    assert!(!warns(P2pLevel::Nvlink, pair(2, isolate)));
    assert!(!warns(P2pLevel::Local, pair(1, cut_nvlink)));
    assert!(warns(P2pLevel::Nvlink, pair(1, cut_nvlink)));
    assert!(warns(P2pLevel::Nvlink, pair(1, isolate)));
}

#[test]
fn more_than_eight_peers_need_nvlink() {
    for (gpus, nvlink, transport) in [
        (9, Nvlink::Absent, Transport::P2p),
        (10, Nvlink::Absent, Transport::Shm),
        (10, Nvlink::Up, Transport::P2p),
    ] {
        let access = |device| PeerAccess {
            device,
            can_map: true,
            nvlink,
            distance: Distance::Switches,
        };
        let all = (0..gpus).map(|device| {
            let mut member = member(device.into(), 0);
            let gpu = member.gpu.as_mut().unwrap();
            gpu.device = device;
            gpu.peers = Vec::from_iter((0..16).filter(|&other| other != device).map(access));
            member
        });
        let linked = members(all.collect(), None).unwrap();
        assert_eq!(linked.path(0, 1).transport, transport);
        let warning = linked.shortfall(0, 1, false).unwrap_or_default();
        assert_eq!(warning.contains("8 peers"), transport == Transport::Shm);
    }
}

/// A cloud's file, with so many processors, switches on each, and GPUs and NICs on each of those.
fn cloud_xml([processors, switches, gpus, nics]: [usize; 4]) -> String {
    let mut xml =
        String::from("<!-- For every machine of this size. -->\r\n<system version=\"1\">");
    for processor in 0..processors {
        xml += &format!(
            "<cpu numaid='{processor}' affinity='0,{:08x}'>",
            0xff << (8 * processor)
        );
        for switch in processor * switches..(processor + 1) * switches {
            xml += &format!("<pci busid='ffff:ff:{switch:02x}.0' class='0x060400'>");
            for (count, domain, class) in [(gpus, 0xa, "0x030200"), (nics, 0x100, "0x020700")] {
                for index in switch * count..(switch + 1) * count {
                    xml += &format!(
                        "<pci busid='{:04X}:00:00.0' class='{class}'/>",
                        domain + index
                    );
                }
            }
            xml += "</pci>";
        }
        xml += "</cpu>";
    }
    xml + "</system>"
}

/// The bus ids of the devices of some classes, each with the number of its switch.
fn listed(xml: &str, class: &str) -> Vec<(String, u32)> {
    let document = roxmltree::Document::parse(xml).unwrap();
    let devices = document.descendants().filter(|node| {
        node.attribute("class")
            .is_some_and(|own| own.starts_with(class))
    });
    Vec::from_iter(devices.map(|node| {
        (
            node.attribute("busid").unwrap().into(),
            node.parent().unwrap().id().get(),
        )
    }))
}

#[test]
fn with_a_clouds_topology_every_gpu_has_its_own_nic_and_every_nic_works() {
    for xml in [[4, 1, 2, 2], [2, 4, 1, 1], [2, 2, 2, 1]].map(cloud_xml) {
        let (gpus, nics) = (listed(&xml, "0x03"), listed(&xml, "0x02"));
        let named = Vec::from_iter(
            (nics.iter().enumerate()).map(|(index, nic)| (format!("mlx5_{index}"), nic.0.clone())),
        );
        let hardware = Hardware::in_cloud(&named, &xml);
        let rank = |rank: usize| {
            let nic = |(device, _): &(String, String)| Nic {
                distance: hardware.distance(device, Some(&gpus[rank % 8].0)),
                port: Port {
                    device: device.clone(),
                    number: 1,
                    fabric: Fabric::InfiniBand,
                },
            };
            Member {
                nics: Ok(named.iter().map(nic).collect()),
                ..member((rank / 8 * 10 + rank % 8) as u128, 3)
            }
        };
        let linked = members((0..16).map(rank).collect(), None).unwrap();
        assert_eq!(linked.nic_counts(Transport::Ib)[1], nics.len());
        // A ring leaves by each rank in turn, while other algorithms have them all send on one channel.
        for channel_of in [|_| 0, |gpu| gpu as u32, |gpu| (gpu as u32 + 1) % 8] {
            let mut loads = vec![0; nics.len()];
            for (gpu, (_, switch)) in gpus.iter().enumerate() {
                let [own, theirs] = linked
                    .ports([gpu, 8 + gpu], channel_of(gpu), false)
                    .unwrap();
                assert_eq!((nics[own].1, theirs), (*switch, own));
                assert_eq!(linked.all[gpu].nics()[own].distance, Distance::Switch);
                loads[own] += 1;
            }
            assert_eq!(loads, vec![8 / nics.len(); nics.len()]);
        }
    }
}

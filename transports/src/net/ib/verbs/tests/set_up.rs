//! Choosing ports, and what stops a connection from being made.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::super::bindings::{QP_AV, QP_RETRY_CNT, QP_TIMEOUT, QpAttr, QpInitAttr};
use super::harness::*;
use crate::connection::Staging;
use crate::net::ib::EndParams;
use crate::topology::Port;

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn the_options_choose_ports_and_gids() {
    let port = |device: &str| Port {
        device: device.into(),
        number: 1,
        fabric: crate::topology::Fabric::RoceV4,
    };
    let verbs = open(&[]).unwrap();
    assert_eq!(verbs.ports(), [port("rxe0"), port("rxe1")]);
    assert_eq!(verbs.nics[0].address.gid.to_string(), "::ffff:10.77.0.1");
    assert_eq!(
        open(&[("ROUNDEL_IB_HCA", "^rxe0:1")]).unwrap().ports(),
        [port("rxe1")]
    );

    let verbs = open(&[("ROUNDEL_IB_GID_INDEX", "0")]).unwrap();
    assert!(verbs.nics[0].address.gid.is_unicast_link_local());
    for (name, value, reason) in [
        ("ROUNDEL_IB_DISABLE", "1", "ROUNDEL_IB_DISABLE is set"),
        (
            "ROUNDEL_IB_HCA",
            "mlx5",
            "rxe0: ROUNDEL_IB_HCA=mlx5 leaves out port 1",
        ),
        ("NCCL_NET", "socket", "NCCL_NET is Socket"),
        (
            "NCCL_IB_PKEY",
            "1",
            "rxe0: port 1 has no partition key at NCCL_IB_PKEY=1",
        ),
        (
            "ROUNDEL_IB_GID_INDEX",
            "99",
            "rxe1: port 1 has no GID at ROUNDEL_IB_GID_INDEX=99",
        ),
    ] {
        let why = open(&[(name, value)]).unwrap_err();
        assert!(why.contains(reason), "{why}");
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn ends_that_do_not_match_are_refused() {
    let verbs = open(&[]).unwrap();
    let greeting = |staging, params| verbs.prepare(staging, params).unwrap().greeting();
    let sender = params(true);
    for (greeting, reason) in [
        (vec![], "malformed"),
        (greeting(staging(0), sender)[..20].to_vec(), "malformed"),
        (
            greeting(staging(0), params(false)),
            "one sender and one receiver",
        ),
        (
            greeting(staging(0), EndParams { lanes: 1, ..sender }),
            "lanes: 1",
        ),
        (greeting(staging(7), sender), "first_step: 7"),
        (
            greeting(
                Staging {
                    slot_len: 256,
                    ..staging(0)
                },
                sender,
            ),
            "slot_len: 256",
        ),
    ] {
        let receiver = verbs.prepare(staging(0), params(false)).unwrap();
        let error = receiver.connect(&greeting).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
    for (params, reason) in [
        (EndParams { lanes: 0, ..sender }, "1 to 8 lanes, not 0"),
        (EndParams { port: 2, ..sender }, "no RDMA port at index 2"),
    ] {
        let error = verbs.prepare(staging(0), params).unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn memory_that_cannot_be_locked_names_the_limit() {
    let verbs = open(&[]).unwrap();
    // The limit does not bind a thread with this capability, which root has.
    let (powers, limit) = (capabilities(None).unwrap(), getrlimit(Resource::Memlock));
    let mut fewer = powers;
    fewer.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, fewer).unwrap();
    setrlimit(
        Resource::Memlock,
        Rlimit {
            current: Some(64 << 10),
            ..limit
        },
    )
    .unwrap();
    let outcomes = [false, true].map(|is_on_gpu| {
        verbs.prepare(
            Staging {
                on_gpu: is_on_gpu.then(|| Err("it is a test".into())),
                ..staging(0)
            },
            params(false),
        )
    });
    setrlimit(Resource::Memlock, limit).unwrap();
    set_capabilities(None, powers).unwrap();

    let [host, gpu] = outcomes.map(|outcome| outcome.unwrap_err().to_string());
    assert!(
        host.starts_with("rxe0:1: cannot register 132096 bytes: Cannot allocate"),
        "{host}"
    );
    assert!(
        host.contains("`ulimit -l`") && gpu.contains("nvidia-peermem"),
        "{host}, {gpu}"
    );
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn the_kernel_has_the_settings_of_each_queue_pair() {
    let set = [
        ("NCCL_IB_TC", "106"),
        ("NCCL_IB_FIFO_TC", "192"),
        ("NCCL_IB_RETRY_CNT", "3"),
        ("NCCL_IB_TIMEOUT", "18"),
    ];
    for (variables, expected) in [
        (&[][..], [[0, 6, 20]; 2]),
        (&set, [[106, 3, 18], [192, 3, 18]]),
    ] {
        let verbs = open(variables).unwrap();
        let [mut sender, receiver] =
            [true, false].map(|is_sender| verbs.prepare(staging(0), params(is_sender)).unwrap());
        sender.meet(&receiver.greeting()).unwrap();
        let (api, lane) = (verbs.nics[0].device.api, sender.lane(1));
        let found = [&lane.forward, &lane.reverse].map(|pair| {
            let (mut found, mask) = (QpAttr::default(), QP_AV | QP_RETRY_CNT | QP_TIMEOUT);
            // SAFETY: the queue pair is alive, and it writes the two structs.
            let status = unsafe {
                (api.ibv_query_qp)(
                    pair.queues.get(),
                    &mut found,
                    mask,
                    &mut QpInitAttr::default(),
                )
            };
            assert_eq!(status, 0);
            [
                found.ah_attr.grh.traffic_class,
                found.retry_cnt,
                found.timeout,
            ]
        });
        assert_eq!(found, expected);
    }
    Harness::new(&open(&[set[0], ("NCCL_IB_SL", "5")]).unwrap(), PLAIN).carry(&[100; 20]);
}

#[test]
#[ignore = "needs Soft-RoCE: run scripts/check-verbs"]
fn more_ranks_and_connections_take_no_more_descriptors() {
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let connect = |_| {
        let mut harness = Harness::new(&open(&[]).unwrap(), PLAIN);
        harness.carry(&[100]);
        assert!(crate::connection::Relay::interest(&harness.receiver).is_some());
        harness
    };
    let (_first, before) = (connect(0), descriptors());
    let _others = Vec::from_iter((0..20).map(connect));
    assert_eq!(descriptors(), before);
}

//! The socket transport, over loopback.

use roundel::{Call, Op, Transport, UniqueId};
use roundel_tests::{here, in_processes, on_threads, thinning};

use crate::support::*;

#[test]
fn every_algorithm_conforms() {
    for algorithm in algorithms() {
        let report = suite(algorithm, 6 * thinning())
            .transport(Transport::Socket)
            .ranks([2, 4])
            .run()
            .unwrap();
        assert!(report.cases() * thinning() > 100, "{report}");
    }
}

#[test]
fn a_large_message_takes_several_streams() {
    in_processes(2, here, |process| {
        let config = over_sockets()
            .variable("ROUNDEL_SOCKET_STREAMS", "3")
            .variable("ROUNDEL_TUNING", "off");
        let comm = config
            .init_rank(&process.share(UniqueId::local), process.index, 2)
            .unwrap();
        let streams = |count: usize| {
            let plan = comm.plan(&Call::all_reduce_in_place(&mut vec![0_u32; count], Op::Sum));
            all_reduce(&comm, count).unwrap();
            plan.unwrap().unwrap().channels()
        };
        assert_eq!([streams(1 << 14), streams(1 << 22)], [1, 3]);
        assert!(ports(ESTABLISHED).len() >= 3);
        comm.barrier().unwrap();
    });
}

#[test]
fn a_thread_may_connect_to_one_that_is_still_joining() {
    for _ in 0..10 {
        let id = UniqueId::local().unwrap();
        std::thread::scope(|scope| {
            for rank in 0..12 {
                scope.spawn(move || {
                    all_reduce(&config().init_rank(&id, rank, 12).unwrap(), 10).unwrap()
                });
            }
        });
    }
}

#[test]
fn a_job_on_one_machine_opens_no_port() {
    in_processes(2, here, |process| {
        let comm = config()
            .init_rank(&process.share(UniqueId::local), process.index, 2)
            .unwrap();
        all_reduce(&comm, 1000).unwrap();
        assert_eq!(tcp_sockets(), []);
    });
}

#[test]
fn labels_make_nodes_and_the_ring_crosses_each_boundary_once() {
    in_processes(6, here, |process| {
        let config = on_loopback().variable("ROUNDEL_NODE", ["a", "b"][process.index % 2]);
        let comm = config
            .init_rank(&process.share(|| config.unique_id()), process.index, 6)
            .unwrap();
        let own = process.index;
        assert_eq!(
            [(own + 1) % 6, (own + 2) % 6].map(|peer| comm.transport(peer)),
            [Some(Transport::Socket), Some(Transport::Shm)]
        );
        let sum =
            || comm.run(Call::all_reduce_in_place(&mut [1_f32; 600], Op::Sum).algorithm("ring"));
        sum().unwrap();
        // The ring is 0 2 4 1 3 5. A question to a control thread may show for a moment.
        let expected = usize::from(![2, 3].contains(&own));
        assert!(
            (0..100).any(|_| ports(ESTABLISHED).len() == expected),
            "rank {own}: {:?}",
            tcp_sockets()
        );
        // A rank that left now would close a stream that its peer has yet to count.
        sum().unwrap();
    });
}

#[test]
fn a_send_outlives_its_sender() {
    on_threads(&over_sockets(), 2, |comm| {
        let message = Vec::from_iter(0..300_000_u32);
        if comm.rank() == 0 {
            return comm
                .send(&message, 1)
                .and_then(|()| comm.destroy())
                .unwrap();
        }
        std::thread::sleep(std::time::Duration::from_millis(200));
        let mut received = vec![0; message.len()];
        comm.recv(&mut received, 0).unwrap();
        assert!(received == message);
    });
}

#[test]
fn communicators_leave_no_socket_behind() {
    in_processes(1, here, |_| {
        for _ in 0..20 {
            let handles = on_threads(&over_sockets(), 3, |comm| {
                all_reduce(&comm, 5000)
                    .map(|()| comm.abort_handle())
                    .unwrap()
            });
            assert_eq!((tcp_sockets(), handles.len()), (vec![], 3));
        }
    });
}

#[test]
fn bad_settings_are_named() {
    for (config, words) in [
        (
            over_sockets().variable("ROUNDEL_SOCKET_IFNAME", "=none"),
            "no interface suits ROUNDEL_SOCKET_IFNAME",
        ),
        (
            config().variable("ROUNDEL_SOCKET_STREAMS", "many"),
            "ROUNDEL_SOCKET_STREAMS is `many`",
        ),
        (
            config().variable("ROUNDEL_SOCKET_NAME", "lo"),
            "there is no variable ROUNDEL_SOCKET_NAME",
        ),
        (
            on_loopback().transport(Transport::Ib),
            "IB transport was forced, but rank 0 has no RDMA port: ROUNDEL_IB_DISABLE",
        ),
    ] {
        let error = config.init_all(2).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

//! Ranks in several processes, over IPC and SHM.

use std::process::{Command, ExitStatus};
use std::sync::Barrier;
use std::{env, thread};

use gpu_emulator::testing::{self, Link};
use roundel::conformance::Suite;
use roundel::cuda::{self, Call};
use roundel::topo::Map;
use roundel::{Config, ErrorKind, Op, Protocol, Transport, UniqueId};

use crate::exchanges;
use crate::support::{
    Rank, algorithms, assert_warns, config, data, emulator, sample, with_buffers,
};

const PLACE: &str = "EMULATED_PLACE";
/// If it is set, each process of [`in_processes`] sees only its own ranks' GPUs.
pub(crate) const HIDE_PEERS: &str = "EMULATED_HIDE_PEERS";

/// Runs `body` for each rank, given its process and its device. The processes are copies of this one, so only
/// the first returns.
pub(crate) fn in_processes(
    config: &Config,
    places: &[(usize, usize)],
    body: impl Fn(Rank) + Sync,
) -> Vec<ExitStatus> {
    let visible = |process: usize| {
        let own = places.iter().filter(|place| place.0 == process);
        env::var_os(HIDE_PEERS).map(|_| Vec::from_iter(own.map(|place| place.1)))
    };
    let Ok(place) = env::var(PLACE) else {
        let id = UniqueId::local().unwrap();
        let start = |process: usize| {
            let mut command = Command::new(env::current_exe().unwrap());
            if let Some(devices) = visible(process) {
                let list = Vec::from_iter(devices.iter().map(usize::to_string));
                command.env("CUDA_VISIBLE_DEVICES", list.join(","));
            }
            command
                .args(env::args().skip(1))
                .env(PLACE, format!("{process} {id}"))
                .spawn()
                .unwrap()
        };
        let children = Vec::from_iter((0..=places.iter().max().unwrap().0).map(start));
        return children
            .into_iter()
            .map(|mut child| child.wait().unwrap())
            .collect();
    };
    let (process, id) = place.split_once(' ').unwrap();
    let (process, id, body) = (
        process.parse::<usize>().unwrap(),
        &id.parse().unwrap(),
        &body,
    );
    thread::scope(|scope| {
        for (rank, &(_, device)) in places
            .iter()
            .enumerate()
            .filter(|(_, place)| place.0 == process)
        {
            let ordinal = visible(process).and_then(|own| own.iter().position(|&it| it == device));
            let context = cuda::context(ordinal.unwrap_or(device)).unwrap();
            scope.spawn(move || {
                body(Rank::new(
                    config
                        .init_rank_cuda(&context, id, rank, places.len())
                        .unwrap(),
                ))
            });
        }
    });
    std::process::exit(0)
}

/// `transport` is that between processes.
fn conform(config: &Config, places: &[(usize, usize)], transport: Transport, seed: u64) {
    let statuses = in_processes(config, places, |rank| {
        let own = places[rank.comm.rank()].0;
        for (peer, _) in places
            .iter()
            .enumerate()
            .filter(|(_, place)| place.0 != own)
        {
            assert_eq!(rank.comm.transport(peer), Some(transport));
        }
        for algorithm in algorithms().into_iter().filter(|it| !it.is_on_request()) {
            let report = Suite::new(algorithm)
                .seed(seed)
                .sample(sample(80))
                .run_rank(&rank.comm)
                .unwrap();
            assert!(
                report.cases() > 0 || report.skipped_ranks() == [places.len()],
                "{report}"
            );
            assert_eq!(
                report.to_string().contains("LL128"),
                transport == Transport::Shm && report.cases() > 0
            );
        }
        exchanges::exchange_all(&rank);
        assert_eq!(
            testing::calls("cuMemPoolImportPointer") > 0,
            transport == Transport::P2p
        );
        assert_eq!(
            testing::calls("cuMemHostRegister") > 0,
            transport == Transport::Shm
        );
        rank.comm.destroy().unwrap();
    });
    assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
}

fn on_both_targets(link: Link, body: impl Fn(u64)) {
    for target in [75, 90] {
        let mut machine = emulator().sm(target).link(link);
        if target == 90 {
            machine = machine.env(HIDE_PEERS, "1");
        }
        let output = machine.output(|| body(target.into()));
        assert!(
            output.status.success() && !output.stderr.contains("gpu-emulator:"),
            "sm_{target}"
        );
    }
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_process_per_rank_over_ipc() {
    on_both_targets(Link::Nvlink, |seed| {
        conform(
            &with_buffers(config(), 8192),
            &[(0, 0), (1, 1)],
            Transport::P2p,
            seed,
        )
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_process_per_rank_over_shm() {
    on_both_targets(Link::None, |seed| {
        conform(
            &with_buffers(config(), 8192),
            &[(0, 0), (1, 1)],
            Transport::Shm,
            seed,
        )
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn threads_and_processes_together() {
    let places = [(0, 0), (0, 1), (1, 2), (1, 3)];
    emulator().run(|| conform(&with_buffers(config(), 8192), &places, Transport::P2p, 1));
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn threads_and_processes_mix_p2p_and_shm() {
    let machine = emulator().isolated(true).env(HIDE_PEERS, "1");
    assert_warns(machine, Some("isolated from its peer's GPU"), 2, || {
        let places = [(0, 0), (0, 1), (1, 2), (1, 3)];
        let statuses = in_processes(&with_buffers(config(), 8192), &places, |rank| {
            let [near, far] = [1, 2].map(|bit| rank.comm.transport(rank.comm.rank() ^ bit));
            assert_eq!([near, far], [Transport::P2p, Transport::Shm].map(Some));
            rank.all_reduce(0, 1000, |call| call);
            exchanges::exchange_all(&rank);
        });
        assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
    });
}

/// Runs `body` in processes that see only their own GPUs, on a machine that must have nothing to report or warn of.
fn with_peers_hidden(places: &[(usize, usize)], body: impl Fn(Rank) + Sync) {
    assert_warns(emulator().env(HIDE_PEERS, "1"), None, 0, || {
        let statuses = in_processes(&with_buffers(config(), 8192), places, body);
        assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn processes_that_see_one_gpu_each_have_p2p_and_ll128() {
    with_peers_hidden(&[(0, 5), (1, 2)], |rank| {
        assert_eq!(cuda::device_count().unwrap(), 1);
        let map = Map::of(&rank.comm).to_string();
        assert!(map.contains("0 - 1: P2P, peer access over NVLink"), "{map}");
        for (call, &protocol) in Protocol::ALL.iter().enumerate() {
            rank.all_reduce(call, 3000, |call| call.protocol(protocol));
        }
        assert_eq!(testing::calls("cuMemHostRegister"), 0);
        rank.comm.destroy().unwrap();
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn ranks_of_a_process_share_one_import_that_outlives_the_first_to_leave() {
    let turn = Barrier::new(2);
    with_peers_hidden(&[(0, 0), (0, 1), (1, 2)], |rank| {
        let (Rank { comm, stream }, own) = (&rank, rank.comm.rank());
        let sent = rank.upload(&rank.data(0, 100));
        let receive = |peer| {
            let mut received = rank.blank::<f32>(100);
            comm.recv(&mut received, peer, stream).unwrap();
            assert_eq!(rank.download(&received), data(0, peer, 100));
        };
        let send = || {
            comm.send(&sent, 2, stream).unwrap();
            comm.synchronize().unwrap();
        };
        match own {
            0 => {
                send();
                turn.wait();
                turn.wait();
                rank.comm.destroy().unwrap();
                turn.wait();
            }
            1 => {
                turn.wait();
                send();
                turn.wait();
                turn.wait();
                send();
                let imports = [
                    "cuMemPoolImportFromShareableHandle",
                    "cuMemPoolImportPointer",
                ];
                assert_eq!(imports.map(testing::calls), [1, 1]);
            }
            _ => [0, 1, 1].into_iter().for_each(receive),
        }
    });
}

/// Rank 1 is the root of `calls` reduces, and begins the last once rank 0 has made its own `sent` and is gone.
fn reduce_late([sent, calls]: [usize; 2], destroys: bool) {
    emulator().run(|| {
        let statuses = in_processes(&config(), &[(0, 0), (1, 1)], |rank| {
            let (Rank { comm, stream }, is_sender) = (&rank, rank.comm.rank() == 0);
            let mut pid = rank.upload(&[std::process::id()]);
            let call = Call::broadcast_in_place(&mut pid, 0, stream);
            comm.run(call.protocol(Protocol::Ll)).unwrap();
            let sender = format!("/proc/{}", rank.download(&pid)[0]);
            for number in 0..if is_sender { sent } else { calls } {
                while !is_sender && number + 1 == calls && std::fs::exists(&sender).unwrap() {
                    thread::sleep(std::time::Duration::from_millis(10));
                }
                let mut buffer = rank.upload(&rank.data(number, 64));
                let call = Call::reduce_in_place(&mut buffer, Op::Sum, 1, stream);
                let call = call.algorithm("two_shot").protocol(Protocol::Simple);
                // Only a plan with a rendezvous has the root write to the sender's memory.
                assert!(comm.plan(&call).unwrap().unwrap().is_direct_if_shared());
                let outcome = comm.run(call).and_then(|()| comm.synchronize());
                if number == sent {
                    let error = outcome.unwrap_err();
                    assert_eq!(
                        (error.kind(), error.culprit()),
                        (ErrorKind::PeerLost, Some(0))
                    );
                    return;
                }
                outcome.unwrap();
                assert!(is_sender || rank.download(&buffer) == rank.sum(number, 64));
            }
            match destroys {
                true => rank.comm.destroy().unwrap(),
                false => std::process::exit(0),
            }
        });
        assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_rank_that_has_sent_its_part_may_leave_before_its_peer_begins() {
    for (calls, destroys) in [(1, true), (1, false), (2, true), (2, false)] {
        reduce_late([calls; 2], destroys);
    }
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_rank_that_has_left_without_sending_is_missed() {
    reduce_late([0, 1], true);
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn processes_share_the_switch() {
    emulator().run(|| {
        let config = with_buffers(config(), 8192).max_blocks(4).nvls(true);
        let statuses = in_processes(&config, &[(0, 0), (1, 1), (2, 2)], |rank| {
            for (call, len) in [(0, 5), (1, 30_000)] {
                rank.all_reduce(call, len, |call| call.algorithm("nvls"));
            }
            assert!(testing::counters().multimem_stores.0[4] > 0);
        });
        assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn processes_share_a_gpu_with_the_default_buffers() {
    emulator().devices(1).run(|| {
        let statuses = in_processes(&config(), &[(0, 0), (1, 0)], |rank| {
            assert_eq!(
                rank.comm.transport(1 - rank.comm.rank()),
                Some(Transport::P2p)
            );
            rank.all_reduce(0, 3, |call| call);
            // More connections than the first slab holds.
            rank.all_reduce(1, 50_000, |call| {
                call.protocol(roundel::Protocol::Simple).channels(32)
            });
        });
        assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn an_arena_grows_behind_a_kernel_whose_peer_is_late() {
    emulator().run(|| {
        let statuses = in_processes(&config(), &[(0, 0), (1, 1), (2, 2)], |rank| {
            let mut buffers = [0, 1].map(|call| rank.upload(&rank.data(call, 9000)));
            if rank.comm.rank() == 2 {
                thread::sleep(std::time::Duration::from_millis(500));
            }
            // The second needs more connections than the first slab holds.
            for (buffer, channels) in buffers.iter_mut().zip([1, 32]) {
                let call =
                    Call::all_reduce_in_place(buffer, Op::Sum, &rank.stream).algorithm("ring");
                rank.comm
                    .run(call.protocol(roundel::Protocol::Simple).channels(channels))
                    .unwrap();
            }
            assert!(rank.download(&buffers[1]) == rank.sum(1, 9000));
        });
        assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
    });
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn a_dead_process_ends_its_peers_kernels() {
    for link in [Link::Nvlink, Link::None] {
        emulator().link(link).run(|| {
            let statuses = in_processes(&config(), &[(0, 0), (1, 1)], |rank| {
                rank.all_reduce(0, 100, |call| call);
                if rank.comm.rank() == 1 {
                    std::process::exit(7);
                }
                let mut buffer = rank.upload(&rank.data(1, 100));
                let enqueued = rank.comm.run(Call::all_reduce_in_place(
                    &mut buffer,
                    Op::Sum,
                    &rank.stream,
                ));
                let error = enqueued.and_then(|()| rank.comm.synchronize()).unwrap_err();
                assert!(
                    error.kind() == ErrorKind::PeerLost && error.to_string().contains("rank 1"),
                    "{error}"
                );
            });
            assert_eq!(
                Vec::from_iter(statuses.iter().map(ExitStatus::code)),
                [Some(0), Some(7)]
            );
        });
    }
}

#[test]
#[cfg_attr(not(has_default_targets), ignore = "needs the default PTX")]
fn what_a_rank_has_sent_to_another_node_arrives_though_it_exits_at_once() {
    let config = config().transport(Transport::Socket);
    let config =
        (config.variable("ROUNDEL_SOCKET_IFNAME", "lo")).variable("ROUNDEL_IB_DISABLE", "1");
    for &protocol in Protocol::ALL {
        emulator().run(|| {
            let statuses = in_processes(&config, &[(0, 0), (1, 1)], |rank| {
                let (Rank { comm, stream }, mut buffer) = (&rank, rank.upload(&rank.data(0, 100)));
                let mut sum = || {
                    let call = Call::all_reduce_in_place(&mut buffer, Op::Max, stream);
                    comm.run(call.algorithm("tree").protocol(protocol)).unwrap();
                };
                // Rank 0 sends last. By then its proxy has long been idle, and naps.
                sum();
                if comm.rank() == 1 {
                    thread::sleep(std::time::Duration::from_millis(1500));
                }
                sum();
                stream.synchronize().unwrap();
                let found = stream.clone_dtoh(&buffer).unwrap();
                let [own, other] = [0, 1].map(|rank| data(0, rank, 100));
                assert!(
                    found
                        .into_iter()
                        .eq(own.into_iter().zip(other).map(|(a, b)| a.max(b)))
                );
                assert_eq!(comm.error(), None);
                std::process::exit(0)
            });
            assert!(statuses.iter().all(ExitStatus::success), "{statuses:?}");
        });
    }
}

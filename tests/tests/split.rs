//! Communicators that are split from others.

use std::time::Duration;
use std::{fs, thread};

use roundel::{Communicator, Config, ErrorKind, Op, Transport};
use roundel_tests::on_threads;

fn config() -> Config {
    Config::new().timeout(Duration::from_secs(30))
}

/// What each rank of `comm` gives, in its order.
fn roll_call(comm: &Communicator, own: usize) -> Vec<u64> {
    let mut all = vec![0; comm.ranks()];
    comm.all_gather(&[own as u64], &mut all).unwrap();
    all
}

#[test]
fn colours_choose_the_communicator_and_keys_the_order() {
    let top = usize::MAX;
    let wishes = [
        (Some(top), 5),
        (Some(0), top),
        (None, 0),
        (Some(top), 5),
        (Some(0), 0),
        (Some(top), 1),
        (Some(7), 9),
    ];
    let found = on_threads(&config(), wishes.len(), |parent| {
        let (color, key) = wishes[parent.rank()];
        let child = parent.split(color, key).unwrap();
        assert!(parent.split(None, 0).unwrap().is_none());
        parent.barrier().unwrap();
        child.map_or(Vec::new(), |child| roll_call(&child, parent.rank()))
    });
    let expected: [&[u64]; 7] = [
        &[5, 0, 3],
        &[4, 1],
        &[],
        &[5, 0, 3],
        &[4, 1],
        &[5, 0, 3],
        &[6],
    ];
    assert_eq!(found, expected);
}

#[test]
fn children_inherit_settings_and_live_their_own_lives() {
    on_threads(&config().transport(Transport::Shm), 4, |parent| {
        let rank = parent.rank();
        let [doomed, twin] = [(); 2].map(|()| parent.split(Some(0), 0).unwrap().unwrap());
        parent.barrier().unwrap();
        drop(parent);
        if rank == 0 {
            doomed.abort();
        } else {
            assert!(matches!(
                doomed.barrier().unwrap_err().kind(),
                ErrorKind::Aborted | ErrorKind::PeerLost
            ));
        }
        let pair = twin.split(Some(rank % 2), 0).unwrap().unwrap();
        assert_eq!(pair.transport(1 - pair.rank()), Some(Transport::Shm));
        assert_eq!(
            roll_call(&pair, rank),
            [rank as u64 % 2, rank as u64 % 2 + 2]
        );
    });
}

#[test]
fn a_rank_that_does_not_split_is_an_error() {
    let kinds = on_threads(&config(), 2, |parent| match parent.rank() {
        0 => parent.split(Some(0), 0).unwrap_err().kind(),
        _ => parent
            .all_reduce_in_place(&mut [1_f32], Op::Sum)
            .unwrap_err()
            .kind(),
    });
    assert_eq!(kinds, [ErrorKind::Mismatch; 2]);
}

#[test]
fn a_job_of_two_nodes_splits_into_rows_and_columns() {
    let config = config()
        .variable("ROUNDEL_SOCKET_IFNAME", "lo")
        .variable("ROUNDEL_IB_DISABLE", "1");
    let id = config.unique_id().unwrap();
    let run = |rank: usize| {
        let config = config
            .clone()
            .variable("ROUNDEL_NODE", ["a", "b"][rank / 2]);
        let parent = config.init_rank(&id, rank, 4).unwrap();
        for (color, other, transport) in [
            (rank / 2, rank ^ 1, Transport::P2p),
            (rank % 2, rank ^ 2, Transport::Socket),
        ] {
            let child = parent.split(Some(color), 4 - rank).unwrap().unwrap();
            assert_eq!(child.transport(1 - child.rank()), Some(transport));
            assert_eq!(
                roll_call(&child, rank),
                [rank.max(other) as u64, rank.min(other) as u64]
            );
        }
    };
    thread::scope(|scope| (0..4).for_each(|rank| drop(scope.spawn(move || run(rank)))));
}

/// In a process of its own, since another test here opens ports.
#[test]
fn a_local_job_splits_without_a_port() {
    const ALONE: &str = "SPLIT_TEST_IS_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", "a_local_job_splits_without_a_port"])
            .env(ALONE, "1");
        let printed = String::from_utf8(command.output().unwrap().stdout).unwrap();
        return assert!(printed.contains("ok. 1 passed"), "{printed}");
    }
    let tcp_sockets = || {
        let tables = ["tcp", "tcp6"]
            .map(|name| fs::read_to_string(format!("/proc/self/net/{name}")).unwrap_or_default())
            .concat();
        let inodes = Vec::from_iter(
            tables
                .lines()
                .filter_map(|line| Some(format!("socket:[{}]", line.split_whitespace().nth(9)?))),
        );
        let files = fs::read_dir("/proc/self/fd")
            .unwrap()
            .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        files
            .filter(|file| inodes.iter().any(|inode| file.as_os_str() == &**inode))
            .count()
    };
    let _children = on_threads(&config(), 3, |parent| {
        parent.split(Some(0), 0).unwrap().unwrap()
    });
    assert_eq!(tcp_sockets(), 0);
    let _control = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    assert_eq!(tcp_sockets(), 1);
}

//! What a cluster sets up for every job: NCCL's files and variables, and containers.

use std::cell::LazyCell;
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use gpu_emulator::testing::Emulator;
use roundel::{Config, ErrorKind, Op, Transport, UniqueId, cuda};
use roundel_tests::{here, in_processes};

use crate::support::*;

#[test]
fn the_environment_outranks_nccls_file_which_outranks_the_defaults() {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join(".nccl.conf"), "NCCL_P2P_DISABLE=1\n").unwrap();
    let other = home.path().join("other.conf");
    std::fs::write(
        &other,
        "NCCL_P2P_DISABLE=1\r\nNCCL_SHM_DISABLE=1\r\nNCCL_NET=Socket\r\nNCCL_SOCKET_IFNAME=lo",
    )
    .unwrap();
    let command = |index: usize, program: &Path| {
        let mut command = here(index, program);
        command.env("HOME", home.path());
        command.envs(
            [
                None,
                Some(("NCCL_P2P_DISABLE", "0".as_ref())),
                Some(("NCCL_CONF_FILE", other.as_os_str())),
            ][index],
        );
        command
    };
    in_processes(3, command, |process| {
        let expected = [Transport::Shm, Transport::P2p, Transport::Socket][process.index];
        assert_eq!(
            Config::new().init_all(2).unwrap()[0].transport(1),
            Some(expected)
        );
    });
}

#[test]
fn ranks_that_each_make_an_id_for_a_fixed_address_join_again_and_again() {
    let address = LazyCell::new(|| {
        TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
    });
    let command = |index: usize, program: &Path| {
        let mut command = here(index, program);
        command
            .env("NCCL_COMM_ID", address.to_string())
            .env("ROUNDEL_SECRET", "a test's");
        command
    };
    in_processes(3, command, |process| {
        let config = config().variable("ROUNDEL_NODE", &process.index.to_string());
        let join = |_| {
            config
                .init_rank(&UniqueId::new().unwrap(), process.index, 3)
                .unwrap()
        };
        let comms = Vec::from_iter((0..5).map(join));
        comms.iter().for_each(|comm| all_reduce(comm, 100).unwrap());
        // An id that is handed round still works.
        let handed = config
            .init_rank(&process.share(UniqueId::new), process.index, 3)
            .unwrap();
        all_reduce(&handed.split(Some(0), 0).unwrap().unwrap(), 100).unwrap();
    });
}

#[test]
fn asking_for_infiniband_rules_out_sockets_but_not_one_node() {
    let config = on_loopback().variable("NCCL_NET", "IB");
    config.init_all(2).unwrap();
    let detoured = config
        .variable("NCCL_P2P_DISABLE", "1")
        .variable("NCCL_SHM_DISABLE", "1");
    let error = detoured.init_all(2).unwrap_err();
    assert_eq!(
        (error.kind(), error.to_string()),
        (
            ErrorKind::InvalidArgument,
            "NCCL_NET is IB, but rank 0 has no RDMA port: ROUNDEL_IB_DISABLE is set".into()
        )
    );
}

/// As Kubernetes runs pods that have the host's network, and nothing else of it.
fn in_container(_: usize, program: &Path) -> Command {
    let mut command = Command::new("unshare");
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command.args([
        "--ipc",
        "--mount",
        "--uts",
        "--pid",
        "--fork",
        "--kill-child",
        "sh",
        "-c",
    ]);
    command
        .arg("mount -t tmpfs shm /dev/shm && exec \"$0\" \"$@\"")
        .arg(program);
    Emulator::new().devices(2).apply(&mut command);
    command
}

#[test]
#[cfg_attr(
    not(all(has_namespaces, has_default_targets)),
    ignore = "needs namespaces and the default PTX"
)]
fn containers_that_share_only_a_network_link_through_the_hosts_memory() {
    in_processes(2, in_container, |process| {
        let (rank, id) = (process.index, process.share(|| on_loopback().unique_id()));
        let context = cuda::context(rank).unwrap();
        let comm = on_loopback()
            .init_rank_cuda(&context, &id, rank, 2)
            .unwrap();
        assert_eq!(comm.transport(1 - rank), Some(Transport::Shm));
        let stream = context.default_stream();
        let mut buffer = stream.clone_htod(&[1 + rank as u32; 3000]).unwrap();
        comm.all_reduce_in_place(&mut buffer, Op::Sum, &stream)
            .unwrap();
        comm.destroy().unwrap();
        assert_eq!(stream.clone_dtoh(&buffer).unwrap(), [3; 3000]);
    });
}

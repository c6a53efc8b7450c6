//! The conformance suite across network namespaces, with shared memory inside each.

use std::cell::LazyCell;

use gpu_emulator::testing::{Emulator, Link};
use roundel::{AnyCommunicator, Config, Transport, cuda};
use roundel_tests::{Nodes, Process, in_processes};

use roundel_tests::thinning;

use crate::support::*;

fn across(node_of: &[usize], body: impl FnOnce(Process)) {
    let nodes = LazyCell::new(|| Nodes::new(node_of.iter().max().unwrap() + 1, None).unwrap());
    let command = |index: usize, program: &_| {
        let mut command = nodes.command(node_of[index], program);
        Emulator::new()
            .devices(4)
            .sm([75, 90][node_of.len() / nodes_in(node_of) % 2])
            .link(Link::None)
            .apply(&mut command);
        command
    };
    in_processes(node_of.len(), command, body);
}

fn nodes_in(node_of: &[usize]) -> usize {
    node_of.iter().max().unwrap() + 1
}

fn conform(
    comm: &impl AnyCommunicator,
    transport: impl Fn(usize) -> Option<Transport>,
    node_of: &[usize],
    rank: usize,
    one_in: usize,
) {
    for peer in (0..node_of.len()).filter(|&peer| peer != rank) {
        let expected = if node_of[peer] == node_of[rank] {
            Transport::Shm
        } else {
            Transport::Socket
        };
        assert_eq!(transport(peer), Some(expected));
    }
    let runs_here = |algorithm: &roundel::Algorithm| {
        one_in == thinning() || algorithm.ptx().targets().count() > 0
    };
    for algorithm in algorithms().into_iter().filter(runs_here) {
        let report = suite(algorithm, one_in).run_rank(comm).unwrap();
        assert!(report.cases() > 0, "{report}");
    }
}

fn on_the_cpu(node_of: &[usize], config: Config) {
    across(node_of, |process| {
        let (config, rank) = (with_small_buffers(config), process.index);
        let comm = config
            .init_rank(&process.share(|| config.unique_id()), rank, node_of.len())
            .unwrap();
        conform(
            &comm,
            |peer| comm.transport(peer),
            node_of,
            rank,
            thinning(),
        );
        comm.destroy().unwrap();
    });
}

fn on_emulated_gpus(node_of: &[usize]) {
    across(node_of, |process| {
        let (config, rank) = (with_small_buffers(config()), process.index);
        let id = process.share(|| config.unique_id());
        let comm = config
            .init_rank_cuda(&cuda::context(rank).unwrap(), &id, rank, node_of.len())
            .unwrap();
        conform(&comm, |peer| comm.transport(peer), node_of, rank, 40);
        comm.destroy().unwrap();
    });
}

macro_rules! layouts {
    ($($name:ident: $node_of:expr, $family:literal;)*) => {$(
        mod $name {
            #[test]
            #[cfg_attr(not(has_namespaces), ignore = "needs network namespaces")]
            fn on_the_cpu() {
                super::on_the_cpu(&$node_of, super::config().variable("ROUNDEL_SOCKET_FAMILY", $family));
            }

            #[test]
            #[cfg_attr(not(all(has_namespaces, has_default_targets)), ignore = "needs namespaces and the default PTX")]
            fn on_emulated_gpus() {
                super::on_emulated_gpus(&$node_of);
            }
        }
    )*};
}

layouts! {
    two_by_two: [0, 1, 0, 1], "";
    four_by_one: [0, 1, 2, 3], "AF_INET6";
    three_and_one: [0, 0, 1, 0], "AF_INET";
}

#[test]
#[cfg_attr(not(has_namespaces), ignore = "needs network namespaces")]
fn the_id_may_come_from_a_machine_with_no_rank_0() {
    across(&[0, 1, 2], |process| {
        let rank = (process.index + 1) % 3;
        let comm = config()
            .init_rank(&process.share(roundel::UniqueId::new), rank, 3)
            .unwrap();
        all_reduce(&comm, 3 << 20).unwrap();
    });
}

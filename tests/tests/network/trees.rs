//! Users' trees, where channels leave a node by each of its ranks in turn.

use std::thread;

use roundel::{Algorithm, Call, Op, UniqueId, collective};

use crate::support::*;

/// It is right only if each node's chain starts at its first rank.
#[collective(AllReduce, cpu_only)]
fn by_first_ranks(at: Tree) {
    require(at.nodes > 1);
    match at.position {
        Root => recvReduceCopySend(chunk(0))
            .from(at.children)
            .to(at.children),
        _ => {
            let above = at.rank_of(at.node, at.local_rank - 1);
            let up = if at.local_rank == 0 { at.parent } else { above };
            recvReduceSend(chunk(0)).from(at.children).to(up);
            recvCopySend(chunk(0)).from(up).to(at.children);
        }
    }
}

/// No rank needs scratch on the first two channels.
#[collective(AllReduce, cpu_only)]
fn with_late_scratch(at: Tree) {
    match at.position {
        Root => {
            if at.nodes > 1 && at.local_rank == 2 {
                recvReduceCopy(chunk(0)).from(at.children).writing(scratch);
                copySend(chunk(0)).reading(scratch).to(at.children);
            } else {
                recvReduceCopySend(chunk(0))
                    .from(at.children)
                    .to(at.children);
            }
        }
        _ => {
            recvReduceSend(chunk(0)).from(at.children).to(at.parent);
            recvCopySend(chunk(0)).from(at.parent).to(at.children);
        }
    }
}

fn sums_on_two_nodes_of_three(algorithm: Algorithm) {
    let id = UniqueId::local().unwrap();
    let rank = |rank: usize| {
        let config = on_loopback().variable("ROUNDEL_NODE", &(rank / 3).to_string());
        let comm = config.prefer(algorithm).init_rank(&id, rank, 6).unwrap();
        let mut buffer = vec![1 + rank as u32; 60_000];
        comm.run(Call::all_reduce_in_place(&mut buffer, Op::Sum).channels(6))
            .unwrap();
        assert_eq!(
            comm.last_plan().unwrap().algorithm().name(),
            algorithm.name()
        );
        assert!(buffer.iter().all(|&sum| sum == 21));
        assert!(suite(algorithm, 20).run_rank(&comm).unwrap().cases() > 0);
    };
    thread::scope(|scope| (0..6).for_each(|index| drop(scope.spawn(move || rank(index)))));
}

#[test]
fn a_tree_that_counts_on_first_ranks_gets_them() {
    sums_on_two_nodes_of_three(by_first_ranks());
}

#[test]
fn a_tree_has_the_scratch_that_any_of_its_channels_needs() {
    sums_on_two_nodes_of_three(with_late_scratch());
}

//! Ranks in several processes, each of which is this test binary running the same test again.

use std::process::{Command, Stdio};
use std::{env, thread};

use roundel::conformance::Suite;
use roundel::{Config, Transport, UniqueId};

use crate::support::{config, with_buffers};
use crate::{exchanges, groups};
use roundel_tests::custom;

const ID: &str = "CONFORMANCE_ID";
const PROCESS: &str = "CONFORMANCE_PROCESS";

fn run_rank(config: &Config, id: &UniqueId, rank: usize, process_of: &[usize]) {
    let comm = config.init_rank(id, rank, process_of.len()).unwrap();
    for peer in (0..comm.ranks()).filter(|&peer| peer != rank) {
        let near = process_of[peer] == process_of[rank];
        assert_eq!(
            comm.transport(peer),
            Some(if near { Transport::P2p } else { Transport::Shm })
        );
    }
    for algorithm in [roundel_tests::usual_built_ins(), custom::all()].concat() {
        let suite = Suite::new(algorithm).sample(roundel_tests::thinning().try_into().unwrap());
        let report = suite.seed(1).run_rank(&comm).unwrap();
        assert!(report.cases() > 0, "{report}");
    }
    exchanges::exchange_all(&comm);
    groups::mix(&comm);
    groups::alternate(&comm);
    comm.destroy().unwrap();
}

/// `process_of` gives each rank's process.
fn across_processes(test: &str, config: &Config, process_of: &[usize]) {
    if let (Ok(id), Ok(process)) = (env::var(ID), env::var(PROCESS)) {
        let (id, process) = (id.parse().unwrap(), process.parse::<usize>().unwrap());
        return thread::scope(|scope| {
            for rank in (0..process_of.len()).filter(|&rank| process_of[rank] == process) {
                scope.spawn(move || run_rank(config, &id, rank, process_of));
            }
        });
    }
    let id = UniqueId::local().unwrap().to_string();
    let start = |process: usize| {
        Command::new(env::current_exe().unwrap())
            .args(["--exact", &format!("processes::{test}")])
            .envs([(ID, &id), (PROCESS, &process.to_string())])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let children = Vec::from_iter((0..=*process_of.iter().max().unwrap()).map(start));
    let outputs = Vec::from_iter(
        children
            .into_iter()
            .map(|child| child.wait_with_output().unwrap()),
    );
    let printed = Vec::from_iter(
        outputs
            .iter()
            .map(|output| String::from_utf8_lossy(&output.stdout)),
    );
    assert!(
        printed.iter().all(|text| text.contains("ok. 1 passed")),
        "{}",
        printed.concat()
    );
}

#[test]
fn a_process_per_rank() {
    across_processes("a_process_per_rank", &config(), &[0, 1]);
}

#[test]
fn threads_and_processes_together() {
    across_processes(
        "threads_and_processes_together",
        &with_buffers(config(), 4096),
        &[0, 0, 1, 2],
    );
}

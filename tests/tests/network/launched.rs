//! Ranks in namespaces that join from Slurm's variables, with no help from each other.

use std::cell::LazyCell;
use std::time::Duration;

use roundel::{Config, Op, Transport};
use roundel_tests::{Nodes, in_processes};

#[test]
fn a_step_joins_twice_and_splits_across_machines() {
    let site = LazyCell::new(|| (Nodes::new(2, None).unwrap(), tempfile::tempdir().unwrap()));
    let task = |rank: usize, program: &_| {
        let mut command = site.0.command(rank / 2, program);
        command.env("XDG_CONFIG_HOME", site.1.path()).envs([
            ("SLURM_JOB_ID", "1"),
            ("SLURM_STEP_ID", "0"),
            ("SLURM_STEP_NUM_TASKS", "4"),
            ("SLURM_STEP_NUM_NODES", "2"),
            ("SLURM_STEP_NODELIST", "10.77.[0-1].2"),
            ("SLURM_PROCID", &rank.to_string()),
            ("SLURM_LOCALID", &(rank % 2).to_string()),
            // Both communicators then use one port, in turn.
            ("ROUNDEL_ROOT", "10.77.0.2:20000"),
            ("ROUNDEL_IB_DISABLE", "1"),
        ]);
        command
    };
    in_processes(4, task, |process| {
        let (config, rank) = (
            Config::new().timeout(Duration::from_secs(60)),
            process.index,
        );
        let [first, second] = [(); 2].map(|()| config.init_from_launcher().unwrap());
        let row = first.split(Some(rank / 2), 0).unwrap().unwrap();
        let column = second.split(Some(rank % 2), 4 - rank).unwrap().unwrap();
        assert_eq!(row.transport(1 - row.rank()), Some(Transport::Shm));
        assert_eq!(column.transport(1 - column.rank()), Some(Transport::Socket));
        for (comm, ranks) in [
            (first, 0b1111),
            (second, 0b1111),
            (row, 0b11 << (rank & 2)),
            (column, 0b101 << (rank % 2)),
        ] {
            let mut bits = [1_u32 << rank];
            comm.all_reduce_in_place(&mut bits, Op::Sum).unwrap();
            assert_eq!(bits, [ranks]);
        }
    });
}

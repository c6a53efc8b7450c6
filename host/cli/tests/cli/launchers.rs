//! The command under real launchers, and under the variables that Slurm's manual gives.

use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use tempfile::TempDir;

use crate::Outcome;

const PERF: &str = "perf all_reduce -b 8 -e 512K -f 256 -n 2";

/// A home folder, and the only variables that a job sees.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Runs `words`, split at spaces and after any `NAME=value`, on the binary and its arguments.
    fn command(&self, words: &str, arguments: &str) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=10", "120", "env"]);
        for word in words.split_whitespace() {
            match word.strip_prefix('@') {
                Some(tool) => {
                    let tools = env::var_os("ROUNDEL_TEST_LAUNCHERS")
                        .expect("scripts/check-launchers sets it");
                    command.arg(Path::new(&tools).join(tool))
                }
                None => command.arg(word),
            };
        }
        command
            .arg(env!("CARGO_BIN_EXE_roundel"))
            .args(arguments.split_whitespace());
        command
            .env_clear()
            .env("PATH", env::var_os("PATH").unwrap_or_default());
        command
            .env("HOME", self.0.path())
            .env("TMPDIR", self.0.path());
        command.envs([
            ("CUDA_VISIBLE_DEVICES", ""),
            ("ROUNDEL_SOCKET_IFNAME", "lo"),
            ("ROUNDEL_IB_DISABLE", "1"),
        ]);
        command.current_dir(&self.0).stdin(Stdio::null());
        command
    }

    /// The output of several commands, run together. Launchers may chatter on the standard error.
    #[track_caller]
    fn run(&self, launches: &[String], arguments: &str) -> String {
        let outcomes = together(launches.iter().map(|words| self.command(words, arguments)));
        assert!(
            outcomes.iter().all(|outcome| outcome.code == Some(0)),
            "{outcomes:#?}"
        );
        outcomes.into_iter().map(|outcome| outcome.stdout).collect()
    }

    /// Checks that one rank printed one right table.
    #[track_caller]
    fn perf(&self, launches: &[String], flags: &str, ranks: usize, header: &str) {
        assert_table(
            &self.run(launches, &format!("{PERF} {flags}")),
            ranks,
            header,
        );
    }

    /// Also checks that each round, which joins anew, is printed once.
    #[track_caller]
    fn conformance(&self, launches: &[String], ranks: usize) {
        let flags = "conformance broadcast --algo ring --proto ll --sample 40 --budget 2";
        let report = self.run(launches, flags);
        for line in [
            &format!("ranks {ranks}, seed 0:"),
            "cases passed in",
            "# roundel",
        ] {
            assert_eq!(report.matches(line).count(), 1, "{report}");
        }
    }

    /// A name for a job, from which its port is derived, that no other test has.
    fn job(&self) -> &str {
        self.0.path().file_name().unwrap().to_str().unwrap()
    }

    /// The tasks of a step, dealt to its nodes in blocks.
    fn srun(&self, nodes: usize, each: usize) -> Vec<String> {
        let task = |rank| {
            format!(
                "SLURM_JOB_ID={} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS={} SLURM_STEP_NUM_NODES={nodes} \
                 SLURM_STEP_NODELIST=127.0.0.[1-{nodes}] SLURM_PROCID={rank} SLURM_LOCALID={} ROUNDEL_NODE=n{}",
                self.job(),
                nodes * each,
                rank % each,
                rank / each
            )
        };
        (0..nodes * each).map(task).collect()
    }
}

fn together(commands: impl Iterator<Item = Command>) -> Vec<Outcome> {
    let threads = commands.map(|mut command| thread::spawn(move || Outcome::of(&mut command)));
    Vec::from_iter(threads)
        .into_iter()
        .map(|thread| thread.join().unwrap())
        .collect()
}

#[track_caller]
fn assert_table(table: &str, ranks: usize, header: &str) {
    for (text, count) in [
        (&*format!("# nRanks {ranks} "), 1),
        (header, 1),
        (" float ", 3),
        ("Out of bounds values : 0 OK", 1),
    ] {
        assert_eq!(
            table.to_lowercase().matches(&text.to_lowercase()).count(),
            count,
            "`{text}` in {table}"
        );
    }
}

#[test]
fn slurms_variables_join_one_node() {
    let site = Site::new();
    site.perf(&site.srun(1, 3), "", 3, "launch: srun transport: shm");
    site.perf(
        &site.srun(1, 2),
        "--transport socket",
        2,
        "launch: srun transport: socket",
    );
    site.conformance(&site.srun(1, 2), 2);
    assert!(site.0.path().join(".config/roundel/key").is_file());
}

#[test]
fn slurms_variables_join_several_nodes() {
    let site = Site::new();
    site.perf(&site.srun(3, 1), "", 3, "launch: srun transport: socket");
    site.conformance(&site.srun(2, 2), 4);
    let map = site.run(&site.srun(2, 2), "topo").to_lowercase();
    for line in [
        "node 0, n0: ranks 0 1\n",
        "node 1, n1: ranks 2 3\n",
        "\n0 - 1: shm, ",
        "\n1 - 3: socket, ",
    ] {
        assert_eq!(map.matches(line).count(), 1, "`{line}` in {map}");
    }
}

#[test]
fn two_jobs_of_one_name_that_share_machines_stay_apart() {
    let site = Site::new();
    // The second job runs while the first one's rank 0 is waiting.
    let tasks = (site.srun(2, 1).into_iter())
        .flat_map(|task| [1, 2].map(|host| format!("{task} ROUNDEL_ROOT=127.0.0.{host}")));
    let mut tasks = Vec::from_iter(tasks)
        .into_iter()
        .map(|task| site.command(&task, PERF));
    let mut waiting = tasks.next().unwrap();
    let first = thread::spawn(move || Outcome::of(&mut waiting));
    let [root, late, other] = [(); 3].map(|()| tasks.next().unwrap());
    thread::sleep(std::time::Duration::from_millis(300));
    let mut outcomes = together([root, other].into_iter());
    outcomes.extend(together([late].into_iter()));
    outcomes.push(first.join().unwrap());
    assert!(
        outcomes.iter().all(|outcome| outcome.code == Some(0)),
        "{outcomes:#?}"
    );
}

#[test]
fn a_secret_in_the_environment_needs_no_home() {
    let site = Site::new();
    let tasks = site
        .srun(2, 1)
        .into_iter()
        .map(|task| task + " ROUNDEL_SECRET=shared");
    site.perf(&Vec::from_iter(tasks), "", 2, "launch: srun");
    assert_eq!(fs::read_dir(&site.0).unwrap().count(), 0);
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn local_ranks_take_the_gpus_in_turn() {
    let site = Site::new();
    let machine = gpu_emulator::testing::Emulator::new().devices(2).sm(90);
    let run = |arguments| {
        let outcomes = together(site.srun(1, 2).iter().map(|task| {
            let mut command = site.command(task, arguments);
            machine.apply(command.env("CUDA_VISIBLE_DEVICES", "0,1"));
            command
        }));
        String::from_iter(outcomes.into_iter().map(Outcome::success))
    };
    assert_table(
        &run("perf all_reduce -b 8 -e 8K -f 32 -n 1"),
        2,
        "backend: cuda launch: srun",
    );
    let map = run("topo");
    assert!(map.contains("NVLink"), "{map}");
}

#[test]
fn flags_that_disagree_with_the_launcher_are_settled() {
    let site = Site::new();
    let run = |task: &str, flags| Outcome::of(&mut site.command(task, &format!("{PERF} {flags}")));
    let (lone, first) = (&site.srun(1, 1)[0], &site.srun(1, 2)[0]);
    run(first, "--ranks 3").refusal("srun started 2 ranks");
    run(&format!("{first} SLURM_PROCID=two"), "").refusal("SLURM_PROCID is `two`");
    assert_table(
        &run(first, "--ranks 3 --launch processes").success(),
        3,
        "launch: processes",
    );
    assert_table(&run(lone, "--ranks 3").success(), 3, "launch: threads");
}

#[test]
#[ignore = "needs Open MPI; run scripts/check-launchers"]
fn open_mpi() {
    let site = Site::new();
    let mpirun = ["@openmpi/bin/mpirun --allow-run-as-root --oversubscribe -n 3".to_owned()];
    site.perf(&mpirun, "", 3, "launch: mpirun transport: shm");
    site.perf(
        &mpirun,
        "--transport socket",
        3,
        "launch: mpirun transport: socket",
    );
    site.conformance(&mpirun, 3);
}

#[test]
#[ignore = "needs MPICH; run scripts/check-launchers"]
fn mpich() {
    let site = Site::new();
    let mpirun = "@mpich/bin/mpirun -localhost 127.0.0.1 -n 3".to_owned();
    site.conformance(std::slice::from_ref(&mpirun), 3);
    // Only the address of each `mpirun` tells these jobs apart.
    for outcome in together([(); 2].map(|()| site.command(&mpirun, PERF)).into_iter()) {
        assert_table(&outcome.success(), 3, "launch: mpirun transport: shm");
    }
}

#[test]
#[ignore = "needs MPICH; run scripts/check-launchers"]
fn mpich_on_two_hosts() {
    let site = Site::new();
    let mpirun =
        "@mpich/bin/mpirun -localhost 127.0.0.1 -launcher fork -hosts 127.0.0.1:2,127.0.0.2:2 -n 4";
    let Outcome { code, stderr, .. } = Outcome::of(&mut site.command(mpirun, PERF));
    assert!(
        code != Some(0) && stderr.contains("mpirun -genv ROUNDEL_ROOT HOST"),
        "{stderr}"
    );
    let rooted = [format!("{mpirun} -genv ROUNDEL_ROOT 127.0.0.1")];
    site.perf(
        &rooted,
        "--transport socket",
        4,
        "launch: mpirun transport: socket",
    );
}

/// A port for `torchrun` to hold.
fn free_port() -> u16 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}

#[test]
#[ignore = "needs PyTorch; run scripts/check-launchers"]
fn torchrun_inside_a_slurm_step() {
    let site = Site::new();
    let torchrun = [format!(
        "{} @pytorch/bin/torchrun --master-addr 127.0.0.1 --master-port {} --nproc-per-node 3 --no-python",
        site.srun(1, 1)[0],
        free_port()
    )];
    site.perf(&torchrun, "", 3, "launch: torchrun transport: shm");
}

#[test]
#[ignore = "needs PyTorch; run scripts/check-launchers"]
fn torchrun_on_two_nodes() {
    let site = Site::new();
    let nodes = |counts: [usize; 2]| {
        let port = free_port();
        [0, 1].map(|node| {
            format!(
                "ROUNDEL_NODE=n{node} @pytorch/bin/torchrun --nnodes 2 --node-rank {node} --master-addr 127.0.0.1 \
                 --master-port {port} --nproc-per-node {} --no-python",
                counts[node]
            )
        })
    };
    site.perf(&nodes([1, 2]), "", 3, "launch: torchrun transport: socket");
    site.conformance(&nodes([2, 2]), 4);
}

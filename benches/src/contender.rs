//! How each library is built and started.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use roundel::UniqueId;

use crate::Point;
use crate::worker::Worker;

const OPEN_MPI: &str = "--mca pml ob1 --mca btl sm,self";
const OPEN_MPI_TCP: &str = "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo";
const UCC: &str = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=sm,self \
    --mca coll_ucc_enable 1 --mca coll_ucc_priority 100";
const MPICH: &str = "-hosts 127.0.0.1 -bind-to core -genv UCX_TLS sm,self";

pub struct Contender {
    pub name: &'static str,
    ranks: usize,
    launch: Launch,
}

enum Launch {
    Roundel {
        pinned: bool,
        over_tcp: bool,
    },
    Mpi {
        launcher: PathBuf,
        flags: String,
        program: PathBuf,
    },
}

impl Contender {
    /// Roundel first, then its peers. Each rank is pinned to a core, unless there are too few.
    pub fn all(peers: &Path, ranks: usize, is_crowded: bool, over_tcp: bool) -> Result<Vec<Self>> {
        let mpi = |name, prefix: &str, flags: String| {
            let prefix = peers.join(prefix);
            let launch = Launch::Mpi {
                program: compile(&prefix)?,
                launcher: prefix.join("bin/mpiexec"),
                flags,
            };
            anyhow::Ok(Self {
                name,
                ranks,
                launch,
            })
        };
        let roundel = Self {
            name: "Roundel",
            ranks,
            launch: Launch::Roundel {
                pinned: !is_crowded,
                over_tcp,
            },
        };
        if is_crowded || over_tcp {
            let links = if over_tcp { OPEN_MPI_TCP } else { OPEN_MPI };
            let flags = match is_crowded {
                true => {
                    format!("{links} --oversubscribe --bind-to none --mca mpi_yield_when_idle 1")
                }
                false => format!("{links} --bind-to core"),
            };
            return Ok(vec![roundel, mpi("Open MPI", "openmpi", flags)?]);
        }
        Ok(vec![
            roundel,
            mpi("Open MPI", "openmpi", format!("{OPEN_MPI} --bind-to core"))?,
            mpi("UCC", "openmpi", format!("{UCC} --bind-to core"))?,
            mpi("MPICH", "mpich", MPICH.to_owned())?,
        ])
    }

    /// The microseconds per call at each point.
    pub fn measure(&self, points: &[Point]) -> Result<Vec<f64>> {
        let commands = match &self.launch {
            Launch::Roundel { pinned, over_tcp } => {
                let id = UniqueId::local()?;
                (0..self.ranks)
                    .map(|rank| {
                        Worker {
                            id,
                            rank,
                            ranks: self.ranks,
                            pinned: *pinned,
                            over_tcp: *over_tcp,
                        }
                        .command()
                    })
                    .collect::<Result<_>>()?
            }
            Launch::Mpi {
                launcher,
                flags,
                program,
            } => {
                let mut command = Command::new(launcher);
                command
                    .args(flags.split_whitespace())
                    .args(["-np", &self.ranks.to_string()])
                    .arg(program);
                // Containers run as root, which Open MPI otherwise refuses.
                command
                    .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
                    .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
                vec![command]
            }
        };
        let start = |mut command: Command| {
            command.args(
                points
                    .iter()
                    .map(|point| format!("{}:{}", point.bytes, point.calls)),
            );
            command
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .spawn()
                .with_context(|| format!("cannot start {}", self.name))
        };
        let children = commands
            .into_iter()
            .map(start)
            .collect::<Result<Vec<_>>>()?;
        let mut times = Vec::new();
        for child in children {
            let output = child.wait_with_output()?;
            ensure!(
                output.status.success(),
                "{} failed with {}",
                self.name,
                output.status
            );
            for line in String::from_utf8_lossy(&output.stdout).lines() {
                times.extend(
                    line.strip_prefix("microseconds ")
                        .map(str::parse::<f64>)
                        .transpose()?,
                );
            }
        }
        ensure!(
            times.len() == points.len(),
            "{} gave {} times for {} sizes",
            self.name,
            times.len(),
            points.len()
        );
        Ok(times)
    }
}

/// Builds the MPI program against the library in `prefix`, beside this executable.
fn compile(prefix: &Path) -> Result<PathBuf> {
    let library = prefix
        .file_name()
        .context("a prefix has a name")?
        .to_string_lossy();
    let program = std::env::current_exe()?.with_file_name(format!("all-reduce-{library}"));
    let status = Command::new(prefix.join("bin/mpicc"))
        .envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")])
        .args([
            "-O2",
            concat!(env!("CARGO_MANIFEST_DIR"), "/peers/all_reduce.c"),
            "-o",
        ])
        .arg(&program)
        .arg(format!("-Wl,-rpath,{}", prefix.join("lib").display()))
        .status()
        .with_context(|| format!("cannot run mpicc in {}", prefix.display()))?;
    ensure!(status.success(), "cannot build the benchmark for {library}");
    Ok(program)
}

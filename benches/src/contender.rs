//! Starts a contender, and reads its times.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::case::{Case, Point};
use crate::worker::{Style, Worker};

pub(crate) struct Contender {
    pub name: &'static str,
    pub is_rival: bool,
    pub launch: Launch,
}

pub(crate) enum Launch {
    Roundel(Style),
    /// One that starts its own ranks, with its first arguments.
    Program(PathBuf, Vec<OsString>),
    /// The same, for one that may share its buffers.
    Sharing(PathBuf, Vec<OsString>),
}

impl Contender {
    /// The microseconds per call at each point.
    pub(crate) fn measure(&self, case: Case, points: &[Point]) -> Result<Vec<f64>> {
        let commands = match &self.launch {
            Launch::Roundel(style) => Worker::commands(*style, case, points)?,
            Launch::Program(program, first) | Launch::Sharing(program, first) => {
                let mut command = Command::new(program);
                let sizes = (points.iter()).map(|point| format!("{}:{}", point.bytes, point.calls));
                command
                    .args(first)
                    .args(case.arguments(matches!(self.launch, Launch::Sharing(..))))
                    .args(sizes)
                    // NumPy's threads would spin on the ranks' cores during the first size.
                    .env("OPENBLAS_NUM_THREADS", "1")
                    // Containers run as root, which Open MPI otherwise refuses.
                    .env("OMPI_ALLOW_RUN_AS_ROOT", "1")
                    .env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
                    .envs([
                        ("I_MPI_FABRICS", "shm"),
                        ("I_MPI_PIN", "0"),
                        ("I_MPI_HYDRA_BOOTSTRAP", "fork"),
                    ])
                    .env("CUDA_VISIBLE_DEVICES", "");
                vec![command]
            }
        };
        let start = |mut command: Command| {
            command
                .envs([("ROUNDEL_SOCKET_IFNAME", "lo"), ("ROUNDEL_TUNING", "off")])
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

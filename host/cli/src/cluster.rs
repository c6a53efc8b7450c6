//! The flags that choose a cluster to simulate, and algorithms to add to it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use roundel::sim::{Cluster, Simulator};
use roundel::{Collective, Config};

use crate::{own, values};

#[derive(clap::Args)]
pub(crate) struct Imagined {
    /// A preset (alps or h100), a cluster file, or a tuning file
    #[arg(long, value_name = "NAME|FILE")]
    pub cluster: Option<String>,
    /// The number of its nodes [default: its own]
    #[arg(long, value_name = "N", value_parser = values::ranks(), requires = "cluster", conflicts_with = "ranks")]
    nodes: Option<usize>,
    /// The number of its reducers [default: as many as ROUNDEL_REDUCERS lists]
    #[arg(long, value_name = "N", requires = "cluster")]
    reducers: Option<usize>,
    /// A Rust file whose collectives join the built-in ones
    #[arg(long, value_name = "FILE")]
    pub file: Option<PathBuf>,
}

pub(crate) struct Simulation {
    pub simulator: Simulator,
    pub cluster: Cluster,
    /// The collective and the name of each algorithm in the file.
    pub added: Vec<(Collective, String)>,
}

impl Imagined {
    pub(crate) fn open(&self, ranks: Option<usize>) -> Result<Simulation> {
        let name = self
            .cluster
            .as_deref()
            .context("there is no --cluster; give alps, h100 or a file")?;
        let cluster = match Cluster::preset(name) {
            Err(_) if Path::new(name).exists() => Cluster::read(name.as_ref())?,
            found => found.map_err(|why| anyhow!("there is no file {name}, and {why}"))?,
        };
        let cluster = match (self.nodes, ranks) {
            (Some(nodes), _) => cluster.with_nodes(nodes),
            (_, Some(ranks)) => cluster.with_ranks(ranks),
            _ => cluster,
        };
        let cluster = self
            .reducers
            .into_iter()
            .fold(cluster, Cluster::with_reducers);
        let (mut simulator, mut added) = (Simulator::new(&cluster, &Config::new())?, Vec::new());
        for algorithm in own::load(self.file.as_deref(), None)? {
            simulator.register(algorithm)?;
            added.push((algorithm.collective(), algorithm.name().to_owned()));
        }
        Ok(Simulation {
            simulator,
            cluster,
            added,
        })
    }
}

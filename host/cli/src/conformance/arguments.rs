//! The flags of `roundel conformance`.

use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ArgAction;
use roundel::conformance::Suite;
use roundel::{Algorithm, Codec, Collective, Epilogue, Protocol, collectives};

use crate::backend::Placement;
use crate::{own, values};

#[derive(clap::Args, Clone)]
#[command(args_override_self = true)]
pub(crate) struct Arguments {
    /// Only this one of all_reduce, all_gather, reduce_scatter, broadcast, reduce and sendrecv
    #[arg(value_parser = values::collective)]
    collective: Option<Collective>,
    /// Only the algorithms of this name, such as ring or tree
    #[arg(long, value_name = "NAME")]
    algo: Option<String>,
    /// A Rust file whose algorithms take the place of the built-in ones
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Set by [`Self::settle`].
    #[arg(skip)]
    algorithms: Vec<Algorithm>,
    /// Only this protocol: Simple, LL or LL128
    #[arg(long, value_name = "NAME", value_parser = values::protocol)]
    proto: Option<Protocol>,
    /// Give every call this epilogue, and try only the algorithms that can have one
    #[arg(long, value_name = "NAME", value_parser = values::epilogue)]
    epilogue: Option<Epilogue>,
    /// The same for a codec
    #[arg(long, value_name = "NAME", value_parser = values::codec)]
    codec: Option<Codec>,
    /// The numbers of ranks [default: the launcher's, else 1,2,3,4,5,6,7,8,9,16]
    #[arg(
        long,
        value_name = "N,...",
        action = ArgAction::Set,
        value_delimiter = ',',
        value_parser = values::ranks()
    )]
    pub ranks: Vec<usize>,
    #[command(flatten)]
    pub placement: Placement,
    /// Run about one case in so many
    #[arg(long, value_name = "N", default_value = "1")]
    sample: NonZero<usize>,
    /// Draws the data, the sample, and what is not tried exhaustively
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Go on with the next seed for as long as another round should end within this time
    #[arg(long, value_name = "TIME", default_value = "0", value_parser = values::duration)]
    budget: Duration,
    /// How long a call may make no progress
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = values::timeout)]
    timeout: Duration,
}

impl Arguments {
    /// Fills in what depends on a launcher or a file.
    pub(crate) fn settle(mut self) -> Result<Self> {
        match self.placement.settle(&self.ranks)? {
            Some(launched) => self.ranks = vec![launched],
            None if self.ranks.is_empty() => self.ranks.extend((1..=9).chain([16])),
            None => {}
        }
        self.algorithms = self.choose()?;
        Ok(self)
    }

    pub(crate) fn budget(&self) -> Duration {
        self.budget
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// A suite for each algorithm chosen.
    pub(crate) fn suites(&self, ranks: usize, seed: u64) -> Vec<Suite> {
        let suite = |algorithm| {
            let suite = self
                .epilogue
                .into_iter()
                .fold(Suite::new(algorithm), Suite::epilogue);
            (self.codec.into_iter().fold(suite, Suite::codec))
                .ranks([ranks])
                .protocols(self.proto.map_or(Protocol::ALL.to_vec(), |only| vec![only]))
                .sample(self.sample)
                .seed(seed)
                .timeout(self.timeout())
        };
        self.algorithms.iter().copied().map(suite).collect()
    }

    fn choose(&self) -> Result<Vec<Algorithm>> {
        let has_stages = |found| match found {
            Collective::AllReduce | Collective::ReduceScatter => true,
            Collective::Reduce => self.epilogue.is_none(),
            _ => self.epilogue.is_none() && self.codec.is_none(),
        };
        let is_wanted = |found| {
            self.collective
                .map_or(has_stages(found), |only| only == found)
        };
        if let Some(path) = &self.file {
            let file = own::File::read(path)?.only(self.algo.as_deref(), is_wanted)?;
            return file.load(Some(&self.placement.resolve()?.0));
        }
        let mut algorithms = collectives::every();
        algorithms.retain(|known| is_wanted(known.collective()));
        if let Some(name) = &self.algo {
            let mut names = Vec::from_iter(algorithms.iter().map(|known| known.name()));
            names.sort_unstable();
            names.dedup();
            algorithms.retain(|known| known.name() == values::normalise(name));
            ensure!(
                !algorithms.is_empty(),
                "there is no algorithm `{name}`; choose from {}",
                names.join(", ")
            );
        }
        if self.algo.is_none() {
            algorithms.retain(|known| self.codec.is_none() || known.carries_codecs());
        }
        Ok(algorithms)
    }
}

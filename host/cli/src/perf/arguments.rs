//! The flags of `roundel perf`.

use std::path::PathBuf;

use roundel::Algorithm;
use roundel::perf::{Benchmark, Sweep};

use crate::backend::{Backend, Placement};
use crate::calls::{Choices, Pictures, Sizes};
use crate::{own, values};

#[derive(clap::Args, Clone)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub(crate) struct Arguments {
    /// all_reduce, all_gather, reduce_scatter, broadcast, reduce, sendrecv, alltoall, gather or scatter
    #[arg(value_name = "COLLECTIVE", value_parser = values::benchmark, required_unless_present = "file")]
    wished_collective: Option<Benchmark>,
    /// Set by [`Self::settle`].
    #[arg(skip = Benchmark::AllReduce)]
    pub collective: Benchmark,
    /// A Rust file whose algorithm is timed; the collective or --algo picks one of several
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Set by [`Self::settle`].
    #[arg(skip)]
    own: Option<Algorithm>,
    #[command(flatten)]
    pub sizes: Sizes,
    /// Timed calls at each size
    #[arg(short = 'n', long, value_name = "N", default_value_t = 20)]
    pub iters: usize,
    /// Untimed calls before them
    #[arg(
        short = 'w',
        long = "warmup_iters",
        alias = "warmup-iters",
        value_name = "N",
        default_value_t = 1
    )]
    pub warmup_iters: usize,
    /// On GPUs, time this many launches of a graph of the timed calls, by device events [default: none, or 1 on the
    /// emulator's clock]
    #[arg(short = 'G', long, value_name = "N")]
    pub cudagraph: Option<usize>,
    /// 1 or 2 puts the data in shared buffers, which the ranks of a node read and write in place
    #[arg(short = 'R', long = "local_register", alias = "local-register", value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u8).range(0..=2))]
    pub local_register: u8,
    /// Checked calls after them
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    pub check: usize,
    #[command(flatten)]
    pub choices: Choices,
    /// The number of ranks [default: the launcher's, else 2]
    #[arg(long = "ranks", value_name = "N", value_parser = values::ranks())]
    wished_ranks: Option<usize>,
    /// Set by [`Self::settle`].
    #[arg(skip)]
    pub ranks: usize,
    #[command(flatten)]
    pub placement: Placement,
    #[command(flatten)]
    pub pictures: Pictures,
    /// Print one JSON document in place of the table
    #[arg(long)]
    pub json: bool,
}

impl Arguments {
    /// Fills in what depends on a launcher or a file.
    pub(crate) fn settle(mut self) -> anyhow::Result<Self> {
        let launched = self.placement.settle(self.wished_ranks.as_slice())?;
        self.ranks = launched.or(self.wished_ranks).unwrap_or(2);
        if let Some(path) = &self.file {
            let is_wanted = |found| {
                self.wished_collective
                    .is_none_or(|wished| wished == Benchmark::of(found))
            };
            let file = own::File::read(path)?.only(self.choices.algo.as_deref(), is_wanted)?;
            self.own = Some(file.single(&self.placement.resolve()?.0)?);
        }
        let own = self.own.map(|own| Benchmark::of(own.collective()));
        self.collective = own.or(self.wished_collective).unwrap_or(self.collective);
        Ok(self)
    }

    /// How many launches of a graph are timed. The emulator's clock can be read only by events.
    pub(crate) fn graph_launches(&self, backend: &Backend) -> usize {
        (self.cudagraph.unwrap_or(0)).max(backend.is_modelled().into())
    }

    pub(crate) fn sweep(&self, backend: &Backend) -> Sweep {
        let sweep = self
            .own
            .map_or_else(|| Sweep::new(self.collective), Sweep::of);
        let sweep = self.sizes.apply(self.choices.apply(sweep, self.ranks));
        self.pictures
            .apply(sweep)
            .iterations(self.iters)
            .graph_launches(self.graph_launches(backend))
            .shared_buffers(self.local_register > 0)
            .warm_ups(self.warmup_iters)
            .checks(self.check)
    }
}

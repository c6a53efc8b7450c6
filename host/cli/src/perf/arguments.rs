//! The flags of `roundel perf`.

use roundel::perf::{Benchmark, Operator, Step, Sweep};
use roundel::{DataType, Protocol, Summation};

use crate::backend::Placement;
use crate::values::{self, Choice};

const DEFAULT_INCREMENT: usize = 1 << 20;

#[derive(clap::Args, Clone)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub struct Arguments {
    /// all_reduce, all_gather, reduce_scatter, broadcast, reduce, sendrecv, alltoall, gather or scatter
    #[arg(value_parser = values::benchmark)]
    pub collective: Benchmark,
    /// The first size, such as 8, 4K, 128M or 1G
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "32M", value_parser = values::size)]
    pub minbytes: usize,
    /// The size to stop at
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "32M", value_parser = values::size)]
    pub maxbytes: usize,
    /// What to add to each size [default: 1M]
    #[arg(short = 'i', long, value_name = "SIZE", value_parser = values::size)]
    stepbytes: Option<usize>,
    /// What to multiply each size by, in place of -i
    #[arg(short = 'f', long, value_name = "FACTOR")]
    stepfactor: Option<usize>,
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
    /// Checked calls after them
    #[arg(short = 'c', long, value_name = "N", default_value_t = 1)]
    pub check: usize,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2, a Rust name such as f32, or all
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float", value_parser = values::data_type)]
    datatype: Choice<DataType>,
    /// sum, prod, max, min, avg, mulsum or all
    #[arg(short = 'o', long, default_value = "sum", value_parser = values::operator)]
    op: Choice<Operator>,
    /// The root's rank, or all
    #[arg(short = 'r', long, default_value = "0", value_parser = values::root)]
    root: Choice<usize>,
    /// The number of ranks [default: the launcher's, else 2]
    #[arg(long = "ranks", value_name = "N", value_parser = values::ranks())]
    wished_ranks: Option<usize>,
    /// Set by [`Self::settle`].
    #[arg(skip)]
    pub ranks: usize,
    #[command(flatten)]
    pub placement: Placement,
    /// How floats are combined: fastest, reproducible or wide
    #[arg(long, value_name = "NAME", default_value = "fastest", value_parser = values::summation)]
    pub summation: Summation,
    /// Force an algorithm, such as ring, tree, one_shot or two_shot
    #[arg(long, value_name = "NAME")]
    algo: Option<String>,
    /// Force a protocol: Simple, LL or LL128
    #[arg(long, value_name = "NAME", value_parser = values::protocol)]
    proto: Option<Protocol>,
    /// Force the number of channels
    #[arg(long, value_name = "N")]
    channels: Option<usize>,
    /// Print one JSON document in place of the table
    #[arg(long)]
    pub json: bool,
}

impl Arguments {
    /// Fills in what depends on a launcher.
    pub fn settle(mut self) -> anyhow::Result<Self> {
        let launched = self.placement.settle(self.wished_ranks.as_slice())?;
        self.ranks = launched.or(self.wished_ranks).unwrap_or(2);
        Ok(self)
    }

    /// A factor above 1 wins over an increment, as in nccl-tests.
    pub fn step(&self) -> Step {
        match (self.stepfactor, self.stepbytes) {
            (Some(factor @ 2..), _) | (Some(factor), None) => Step::Multiply(factor),
            (_, increment) => Step::Add(increment.unwrap_or(DEFAULT_INCREMENT)),
        }
    }

    pub fn sweep(&self) -> Sweep {
        let mut sweep = Sweep::new(self.collective)
            .sizes(self.minbytes..=self.maxbytes, self.step())
            .iterations(self.iters)
            .warm_ups(self.warmup_iters)
            .checks(self.check)
            .summation(self.summation)
            .data_types(self.datatype.among(DataType::ALL.iter().copied()))
            .operators(self.op.among(Operator::ALL.iter().copied()))
            .roots(self.root.among(0..self.ranks));
        if let Some(name) = &self.algo {
            sweep = sweep.algorithm(&values::normalise(name));
        }
        if let Some(protocol) = self.proto {
            sweep = sweep.protocol(protocol);
        }
        if let Some(channels) = self.channels {
            sweep = sweep.channels(channels);
        }
        sweep
    }
}

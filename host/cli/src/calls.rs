//! The flags that describe calls, for the commands that time, predict or explain them.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use roundel::perf::{Benchmark, Operator, Step, Sweep};
use roundel::{Codec, DataType, Epilogue, Protocol, Summation};

use crate::output;
use crate::values::{self, Choice};

const DEFAULT_INCREMENT: usize = 1 << 20;

#[derive(clap::Args, Clone)]
pub(crate) struct Sizes {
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
}

#[derive(clap::Args, Clone)]
pub(crate) struct Choices {
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2, a Rust name such as f32, or all
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float", value_parser = values::data_type)]
    datatype: Choice<DataType>,
    /// sum, prod, max, min, avg, mulsum or all
    #[arg(short = 'o', long, default_value = "sum", value_parser = values::operator)]
    op: Choice<Operator>,
    /// The root's rank, or all
    #[arg(short = 'r', long, default_value = "0", value_parser = values::root)]
    root: Choice<usize>,
    /// How floats are combined: fastest, reproducible, invariant or wide [default: fastest for perf, else ROUNDEL_SUMMATION]
    #[arg(long, value_name = "NAME", value_parser = values::summation)]
    pub summation: Option<Summation>,
    /// Finish each row of the result by add_rms_norm, add_layer_norm, either with _fp8, or to_f32
    #[arg(long, value_name = "NAME", value_parser = values::epilogue)]
    pub epilogue: Option<Epilogue>,
    /// The elements in each of those rows
    #[arg(long, value_name = "N", default_value_t = 4096, requires = "epilogue")]
    pub row: usize,
    /// Send values encoded by int8, fp8 or bfloat16
    #[arg(long, value_name = "NAME", value_parser = values::codec)]
    pub codec: Option<Codec>,
    /// Force an algorithm, such as ring, tree, one_shot or two_shot
    #[arg(long, value_name = "NAME")]
    pub algo: Option<String>,
    /// Force a protocol: Simple, LL or LL128
    #[arg(long, value_name = "NAME", value_parser = values::protocol)]
    proto: Option<Protocol>,
    /// Force the number of channels
    #[arg(long, value_name = "N")]
    channels: Option<usize>,
}

/// What to make of a sweep, besides its table.
#[derive(clap::Args, Clone)]
pub(crate) struct Pictures {
    /// Add rows for every algorithm and protocol that the planner chooses among
    #[arg(long)]
    compare: bool,
    /// Compare them, and draw their times and bus bandwidths in an SVG file
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,
    /// Write a trace that Perfetto opens, with a track for each rank and channel
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
}

impl Sizes {
    /// A factor above 1 wins over an increment, as in nccl-tests.
    pub(crate) fn step(&self) -> Step {
        match (self.stepfactor, self.stepbytes) {
            (Some(factor @ 2..), _) | (Some(factor), None) => Step::Multiply(factor),
            (_, increment) => Step::Add(increment.unwrap_or(DEFAULT_INCREMENT)),
        }
    }

    pub(crate) fn apply(&self, sweep: Sweep) -> Sweep {
        sweep.sizes(self.minbytes..=self.maxbytes, self.step())
    }
}

impl Choices {
    pub(crate) fn sweep(&self, benchmark: Benchmark, ranks: usize) -> Sweep {
        self.apply(Sweep::new(benchmark), ranks)
    }

    pub(crate) fn apply(&self, sweep: Sweep, ranks: usize) -> Sweep {
        let mut sweep = sweep
            .data_types(self.datatype.among(DataType::ALL.iter().copied()))
            .operators(self.op.among(Operator::ALL.iter().copied()))
            .roots(self.root.among(0..ranks));
        if let Some(summation) = self.summation {
            sweep = sweep.summation(summation);
        }
        if let Some(epilogue) = self.epilogue {
            sweep = sweep.epilogue(epilogue, self.row);
        }
        if let Some(codec) = self.codec {
            sweep = sweep.codec(codec);
        }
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

    /// Whether each size has just one call.
    pub(crate) fn is_single(&self) -> bool {
        self.datatype != Choice::All && self.op != Choice::All && self.root != Choice::All
    }
}

impl Pictures {
    /// Before the work, so that none is lost to a slip.
    pub(crate) fn check(&self, choices: &Choices) -> Result<()> {
        ensure!(
            self.chart.is_none() || choices.is_single(),
            "a chart shows one type, operator and root, not all"
        );
        self.chart
            .iter()
            .chain(&self.trace)
            .try_for_each(|path| output::check_place(path))
    }

    pub(crate) fn apply(&self, sweep: Sweep) -> Sweep {
        if self.compare || self.chart.is_some() {
            sweep.compare()
        } else {
            sweep
        }
    }
}

//! Times f32 all-reduce on GPUs beside a device-to-device copy and NCCL, and prints the ratios.

mod field;
mod nccl;
mod rank;

use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::{Result, ensure};
use clap::{Parser, value_parser};
use roundel::cuda;

use crate::field::Field;
use crate::nccl::Nccl;

#[derive(Parser)]
#[command(about = "Times f32 all-reduce on GPUs beside a device-to-device copy and NCCL")]
struct Options {
    /// The number of ranks, which take the GPUs in turn. By default one for each GPU, and at least 2.
    #[arg(long, value_parser = value_parser!(u32).range(2..=256))]
    ranks: Option<u32>,
    /// The smallest size; each next one is four times as large.
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u64).range(4..))]
    min_bytes: u64,
    /// The largest size.
    #[arg(long, default_value_t = 256 << 20, value_parser = value_parser!(u64).range(..=1 << 34))]
    max_bytes: u64,
    /// How many turns each contender gets at each size.
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// The calls in a turn.
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    calls: u32,
    /// NCCL's library. If it cannot be loaded, NCCL is skipped.
    #[arg(long, default_value = "libnccl.so.2")]
    nccl: OsString,
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(
        options.min_bytes <= options.max_bytes,
        "--min-bytes is above --max-bytes"
    );
    let gpus = cuda::device_count()?;
    let ranks = options.ranks.map_or(gpus.max(2), |ranks| ranks as usize);
    let counts = std::iter::successors(Some(options.min_bytes as usize / 4), |count| {
        Some(count * 4)
    });
    let counts = Vec::from_iter(counts.take_while(|&count| 4 * count as u64 <= options.max_bytes));
    let mut field = Field::new(ranks, counts.last().copied().unwrap_or(1))?;

    let (mut out, name) = (io::stdout(), field.ranks[0].stream.context().name()?);
    writeln!(
        out,
        "# f32 sum all-reduce, out of place, {ranks} ranks on {} x {name}",
        gpus.min(ranks)
    )?;
    writeln!(
        out,
        "# medians of {} interleaved rounds of {} calls; a ratio above 1 means that Roundel is faster",
        options.rounds, options.calls
    )?;
    if name.starts_with("Emulated") {
        writeln!(
            out,
            "# Times are emulated: they measure an interpreter, and say nothing of a GPU."
        )?;
    }
    match (ranks <= gpus).then(|| Nccl::load(&options.nccl)) {
        None => writeln!(out, "# NCCL skipped: it needs a GPU for each rank")?,
        Some(Err(why)) => writeln!(out, "# NCCL skipped: {why:#}")?,
        Some(Ok(mut nccl)) => {
            writeln!(out, "# NCCL {}", nccl.version()?)?;
            nccl.connect(&field.ranks)?;
            field.nccl = Some(nccl);
        }
    }
    writeln!(
        out,
        "#      bytes  Roundel us  busbw GB/s     copy us  ratio     NCCL us  ratio"
    )?;
    for count in counts {
        let medians = measure(&mut field, count, &options)?;
        writeln!(out, "{}", row(4 * count, ranks, &medians))?;
    }
    Ok(())
}

/// Each contender's median time. They take turns, so that a drifting clock or a neighbour affects all alike.
fn measure(field: &mut Field, count: usize, options: &Options) -> Result<Vec<f64>> {
    let contenders = field.contenders();
    contenders
        .iter()
        .try_for_each(|&contender| field.check(contender, count))?;
    let mut times = vec![Vec::new(); contenders.len()];
    for round in 0..options.rounds as usize {
        for turn in (0..contenders.len()).map(|turn| (turn + round) % contenders.len()) {
            times[turn].push(field.time(contenders[turn], count, options.calls)?);
        }
    }
    let median = |mut times: Vec<f64>| {
        times.sort_by(f64::total_cmp);
        f64::midpoint(times[(times.len() - 1) / 2], times[times.len() / 2])
    };
    Ok(times.into_iter().map(median).collect())
}

/// `times` are Roundel's, the copy's, and NCCL's if it ran.
fn row(bytes: usize, ranks: usize, times: &[f64]) -> String {
    let own = times[0];
    let bus_bandwidth = bytes as f64 / own / 1e3 * 2.0 * (ranks - 1) as f64 / ranks as f64;
    let [copy, nccl] = [1, 2].map(|index| match times.get(index) {
        Some(time) => format!("{time:>12.2}{:>7.2}", time / own),
        None => format!("{:>12}{:>7}", "N/A", "N/A"),
    });
    format!("{bytes:>12}{own:>12.2}{bus_bandwidth:>12.2}{copy}{nccl}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_the_others_time_over_roundels() {
        let words = |times| Vec::from_iter(row(1_000_000, 4, times).split_whitespace()).join(" ");
        assert_eq!(
            words(&[10.0, 2.5, 20.0]),
            "1000000 10.00 150.00 2.50 0.25 20.00 2.00"
        );
        assert_eq!(
            words(&[10.0, 2.5]),
            "1000000 10.00 150.00 2.50 0.25 N/A N/A"
        );
    }
}

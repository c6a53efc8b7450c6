//! Quartiles and ratios, as a Markdown table.

use crate::Point;

/// Interpolates between the two nearest samples.
fn quantile(mut samples: Vec<f64>, fraction: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    let place = fraction * (samples.len() - 1) as f64;
    let (below, above) = (
        samples[place.floor() as usize],
        samples[place.ceil() as usize],
    );
    below + (above - below) * place.fract()
}

/// How many times faster the first is than the best of the rest.
fn ratio(times: &[f64]) -> f64 {
    best_peer(times) / times[0]
}

fn best_peer(times: &[f64]) -> f64 {
    times[1..].iter().copied().fold(f64::INFINITY, f64::min)
}

fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

fn size(bytes: usize) -> String {
    let units = [(20, "MiB"), (10, "KiB")];
    let (shift, unit) = units
        .into_iter()
        .find(|&(shift, _)| bytes.is_multiple_of(1 << shift))
        .unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

fn row(cells: impl IntoIterator<Item = String>) {
    println!(
        "|{}",
        cells
            .into_iter()
            .map(|cell| format!(" {cell:>9} |"))
            .collect::<String>()
    );
}

/// `rounds[contender][round][point]` is in microseconds, and contender 0 is Roundel.
pub fn print(names: &[&str], points: &[Point], rounds: &[Vec<Vec<f64>>]) {
    println!(
        "Microseconds per call: lower quartiles, then upper (Q3). A ratio is the best peer's time over ours.\n"
    );
    let titles = [
        &["Size"],
        names,
        &["Ratio", "Q3 ours", "Q3 peer", "Q3 ratio"],
    ]
    .concat();
    row(titles.iter().map(ToString::to_string));
    row(titles.iter().map(|_| "--------:".to_owned()));
    let time = |time: f64| {
        format!(
            "{time:.*}",
            if time < 10.0 {
                2
            } else {
                usize::from(time < 1000.0)
            }
        )
    };
    let mut ratios = [Vec::new(), Vec::new()];
    for (index, point) in points.iter().enumerate() {
        let [lower, upper] = [0.25, 0.75].map(|fraction| {
            let of = |rounds: &Vec<Vec<f64>>| {
                quantile(rounds.iter().map(|round| round[index]).collect(), fraction)
            };
            rounds.iter().map(of).collect::<Vec<_>>()
        });
        ratios[0].push(ratio(&lower));
        ratios[1].push(ratio(&upper));
        let rest = [
            format!("{:.2}", ratio(&lower)),
            time(upper[0]),
            time(best_peer(&upper)),
            format!("{:.2}", ratio(&upper)),
        ];
        row([size(point.bytes)]
            .into_iter()
            .chain(lower.into_iter().map(time))
            .chain(rest));
    }
    println!();
    for (name, ratios) in ["Lower", "Upper"].into_iter().zip(ratios) {
        let least = ratios.iter().copied().fold(f64::INFINITY, f64::min);
        println!(
            "{name} quartiles: geometric mean {:.2}, least {least:.2}",
            geometric_mean(&ratios)
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statistics_match_ones_worked_by_hand() {
        assert_eq!(quantile(vec![40.0, 10.0, 30.0, 20.0], 0.25), 17.5);
        assert_eq!(ratio(&[2.0, 9.0, 3.0, 5.0]), 1.5);
        assert!((geometric_mean(&[2.0, 8.0]) - 4.0).abs() < 1e-12);
    }
}

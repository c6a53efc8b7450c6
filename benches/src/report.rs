//! Medians and ratios, as a Markdown table.

use crate::case::Point;
use crate::contender::Contender;

/// One collective's sweep, at one distance between the cores.
pub(crate) struct Results {
    pub title: String,
    pub points: Vec<Point>,
    /// Each contender's name, and its microseconds at each point.
    pub ours: Vec<(&'static str, Vec<f64>)>,
    rivals: Vec<(&'static str, Vec<f64>)>,
}

pub(crate) fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) / 2].midpoint(samples[samples.len() / 2])
}

fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

pub(crate) fn size(bytes: usize) -> String {
    let units = [(1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|&(unit, _)| bytes as f64 >= unit) {
        Some((unit, name)) => {
            let count = bytes as f64 / unit;
            format!("{count:.0$} {name}", usize::from(count < 10.0))
        }
        None => format!("{bytes} B"),
    }
}

fn time(microseconds: f64) -> String {
    let decimals = usize::from(microseconds < 10.0) + usize::from(microseconds < 1000.0);
    format!("{microseconds:.decimals$}")
}

fn row(cells: impl IntoIterator<Item = String>) {
    let cells = cells.into_iter().map(|cell| format!(" {cell:>9} |"));
    println!("|{}", String::from_iter(cells));
}

impl Results {
    /// `rounds[contender][round][point]` is in microseconds.
    pub(crate) fn new(
        title: String,
        contenders: &[Contender],
        points: Vec<Point>,
        rounds: &[Vec<Vec<f64>>],
    ) -> Self {
        let [mut ours, mut rivals] = [Vec::new(), Vec::new()];
        for (contender, rounds) in contenders.iter().zip(rounds) {
            let middle = |point: usize| median(rounds.iter().map(|round| round[point]).collect());
            let side = if contender.is_rival {
                &mut rivals
            } else {
                &mut ours
            };
            side.push((contender.name, (0..points.len()).map(middle).collect()));
        }
        Self {
            title,
            points,
            ours,
            rivals,
        }
    }

    /// At each point, how many times as fast as the best rival these times are.
    pub(crate) fn ratios(&self, times: &[f64]) -> Vec<f64> {
        let ratio = |(point, own): (usize, &f64)| {
            let rivals = self.rivals.iter().map(|(_, times)| times[point]);
            rivals.fold(f64::INFINITY, f64::min) / own
        };
        times.iter().enumerate().map(ratio).collect()
    }

    pub(crate) fn print(&self) {
        println!(
            "Microseconds per call, as medians. A ratio is the best rival's time over ours.\n"
        );
        let sizes = self.points.iter().map(|point| size(point.bytes));
        let mut columns = vec![("Size".to_owned(), Vec::from_iter(sizes))];
        for (name, times) in self.ours.iter().chain(&self.rivals) {
            columns.push((name.to_string(), times.iter().copied().map(time).collect()));
        }
        let mut summary = String::new();
        for (name, times) in &self.ours {
            let ratios = self.ratios(times);
            let least = ratios.iter().copied().fold(f64::INFINITY, f64::min);
            summary += &format!(
                "{}, {name}: geometric mean {:.2}, least {least:.2}\n",
                self.title,
                geometric_mean(&ratios)
            );
            let cells = ratios.iter().map(|ratio| format!("{ratio:.2}"));
            columns.push((format!("{name} ratio"), cells.collect()));
        }
        row(columns.iter().map(|(title, _)| title.clone()));
        row(columns.iter().map(|_| "--------:".to_owned()));
        for point in 0..self.points.len() {
            row(columns.iter().map(|(_, cells)| cells[point].clone()));
        }
        println!("\n{summary}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statistics_match_ones_worked_by_hand() {
        assert_eq!(median(vec![40.0, 10.0, 30.0, 20.0]), 25.0);
        assert_eq!(median(vec![40.0, 10.0, 30.0]), 30.0);
        assert!((geometric_mean(&[2.0, 8.0]) - 4.0).abs() < 1e-12);
        let results = Results {
            title: String::new(),
            points: Vec::new(),
            ours: Vec::new(),
            rivals: vec![("a", vec![9.0, 10.0]), ("b", vec![3.0, 12.0])],
        };
        assert_eq!(results.ratios(&[2.0, 4.0]), [1.5, 2.5]);
    }
}

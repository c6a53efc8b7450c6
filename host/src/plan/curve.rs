//! Measured times, which take the place of estimates.

use roundel_device::wire::Format;

use crate::{Algorithm, Collective, Protocol};

/// One candidate's times.
#[derive(Clone, Debug)]
pub(crate) struct Curve {
    pub collective: Collective,
    pub algorithm: String,
    pub protocol: Protocol,
    /// As they were forced. A short call uses fewer.
    pub channels: u64,
    /// The bytes of a block, rising, each with its nanoseconds. There is at least one.
    pub points: Vec<[f64; 2]>,
}

impl Curve {
    pub fn is_of(&self, algorithm: Algorithm, protocol: Protocol) -> bool {
        (self.collective, self.protocol) == (algorithm.collective(), protocol)
            && self.algorithm.eq_ignore_ascii_case(algorithm.name())
    }

    /// On straight lines between the points, and level before the first. After the last, the order of the candidates
    /// may well change, so there is nothing.
    pub fn nanoseconds(&self, block_len: u64) -> Option<f64> {
        // LL sends whole lines, and among the shortest calls one more can mean another cache miss.
        let len = match self.protocol {
            Protocol::Ll => {
                let whole = block_len.next_multiple_of(Format::of(Protocol::Ll).payload.into());
                (whole as f64)
                    .min(self.points.last()?[0])
                    .max(block_len as f64)
            }
            _ => block_len as f64,
        };
        let (earlier, later) = self
            .points
            .split_at(self.points.partition_point(|&[at, _]| at < len));
        let [high, after] = *later.first()?;
        Some(earlier.last().map_or(after, |[low, before]| {
            before + (after - before) * (len - low) / (high - low)
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_between_and_beyond_the_points() {
        let curve = Curve {
            collective: Collective::AllReduce,
            algorithm: "ring".into(),
            protocol: Protocol::Simple,
            channels: 1,
            points: vec![[8.0, 100.0], [16.0, 140.0], [32.0, 300.0]],
        };
        let times = [0, 8, 12, 16, 20, 32].map(|len| curve.nanoseconds(len).unwrap());
        assert_eq!(
            (times, curve.nanoseconds(33)),
            ([100.0, 100.0, 120.0, 140.0, 180.0, 300.0], None)
        );
        let in_lines = Curve {
            protocol: Protocol::Ll,
            points: vec![[24.0, 100.0], [32.0, 200.0], [36.0, 300.0]],
            ..curve
        };
        assert_eq!(
            [24, 25, 33, 37].map(|len| in_lines.nanoseconds(len)),
            [Some(100.0), Some(200.0), Some(300.0), None]
        );
    }
}

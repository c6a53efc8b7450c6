//! Runs a pass whose messages are encoded, by the rules of `roundel_device::stage::codec`.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::memory::Address;
use super::pass::{Event, Pass};
use crate::case::Case;
use crate::ir::{Buffer, Collective};

/// Why an algorithm cannot carry a codec.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Uncodable {
    /// It is no all-reduce, reduce-scatter or reduce.
    Collective,
    /// It uses the network or the switch.
    Hub,
    /// It uses the accumulator, or `reduce`.
    LocalFold,
    /// It is marked `exact_only`.
    ExactOnly,
    /// Some rank would keep a value that its peers have only seen encoded.
    UnequalBits,
}

impl std::fmt::Display for Uncodable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Collective => "only an all-reduce, a reduce-scatter or a reduce can",
            Self::Hub => "the network and the switch cannot decode",
            Self::LocalFold => "it uses the accumulator or `reduce`",
            Self::ExactOnly => "it is `exact_only`",
            Self::UnequalBits => {
                "ranks would end with different bits, unless each result is sent on by the primitive that completes it"
            }
        })
    }
}

/// A hash of an expression, and how often the input that is encoded most on its way there has been.
#[derive(Clone, Copy, Default)]
struct Coded {
    hash: u64,
    encodings: u32,
}

impl Coded {
    fn after(self, operation: u64, encodings: u32) -> Self {
        Self {
            hash: xxh3_64_with_seed(&self.hash.to_le_bytes(), operation),
            encodings: self.encodings + encodings,
        }
    }

    fn encoded(self) -> Self {
        self.after(1, 1)
    }

    fn rounded(self) -> Self {
        self.after(2, 0)
    }

    fn plus(self, other: Self) -> Self {
        let (low, high) = (self.hash.min(other.hash), self.hash.max(other.hash));
        Self {
            hash: xxh3_64_with_seed(&low.to_le_bytes(), high),
            encodings: self.encodings.max(other.encodings),
        }
    }
}

/// The most times that a value is encoded in a pass that is right.
pub(super) fn encodings(
    case: Case<'_>,
    pass: &Pass<'_>,
    order: &[Event],
) -> Result<u32, Uncodable> {
    use Collective::{AllReduce, Reduce, ReduceScatter};
    let (program, script) = (case.program, pass.script);
    if !matches!(program.collective, AllReduce | ReduceScatter | Reduce) {
        return Err(Uncodable::Collective);
    } else if program.needs().hub() {
        return Err(Uncodable::Hub);
    } else if program.exact_only {
        return Err(Uncodable::ExactOnly);
    } else if script
        .has(|step| step.primitive.uses(Buffer::Accumulator) || step.primitive.folds_target())
    {
        return Err(Uncodable::LocalFold);
    }
    let contents = compute(pass, order);
    let mut most = 0;
    for chunk in 0..script.chunks {
        let mut results = (0..script.ranks).filter_map(|rank| {
            let buffer = Buffer::Output;
            contents[Address {
                rank,
                buffer,
                chunk,
            }
            .index(script)]
        });
        let first = results.next().unwrap_or_default();
        if results.any(|other| other.hash != first.hash) {
            return Err(Uncodable::UnequalBits);
        }
        most = most.max(first.encodings);
    }
    Ok(most)
}

/// What each address holds at the end.
fn compute(pass: &Pass<'_>, order: &[Event]) -> Vec<Option<Coded>> {
    let script = pass.script;
    let mut contents = vec![None; Address::count(script)];
    // The message of every step, chunk by chunk, and where each step's start.
    let (mut messages, mut starts) = (Vec::<Coded>::new(), pass.table(0));
    let mut operands = Vec::new();
    for &event in order {
        let (step, rank) = (pass.step(event), pass.rank(event));
        let (from, to) = script.legs(step);
        starts[event.strand][event.index] = messages.len();
        for (offset, chunk) in step.chunks().each(script.chunks).enumerate() {
            let index = |buffer| {
                Address {
                    rank,
                    buffer,
                    chunk,
                }
                .index(script)
            };
            operands.clear();
            operands.extend((0..from.len()).map(|place| {
                let sender = pass.sender(event, place);
                messages[starts[sender.strand][sender.index] + offset]
            }));
            if let Some(source) = step.primitive.source {
                let input = || Coded::default().after(3 + rank as u64, 0);
                let place = script.senders(step).position(|peer| peer > rank);
                let local = contents[index(source)].unwrap_or_else(input);
                operands.insert(place.unwrap_or(from.len()), local);
            }
            let sum = (operands.iter().copied().reduce(Coded::plus)).unwrap_or_default();
            let forwards = operands.len() == 1 && from.len() == 1;
            let message = if forwards || to.is_empty() {
                sum
            } else {
                sum.encoded()
            };
            if let Some(target) = step.primitive.target {
                contents[index(target)] = Some(if from.is_empty() {
                    sum
                } else {
                    message.rounded()
                });
            }
            messages.push(message);
        }
    }
    contents
}

//! Checks a call's arguments, and breaks it into the requests that algorithms serve.

use std::ops::Range;

use roundel_device::arch::cpu::registration::Span;
use roundel_device::geometry::PACK;
use roundel_transports::Lane;

use super::{Buffers, Call, Operation};
use crate::{Collective, Error, Result};

/// One collective, or one end of a send. The lengths of its buffers agree with `block_len`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub collective: Collective,
    pub lane: Lane,
    /// 0 where there is none.
    pub root: usize,
    /// The bytes of one block.
    pub block_len: usize,
    /// Empty where this rank has none.
    pub input: Span,
    /// Empty where this rank has none.
    pub output: Span,
}

/// The rank that makes a call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub rank: usize,
    pub ranks: usize,
    /// Memory that the rank owns, for a barrier to reduce.
    pub token: Span,
}

/// A barrier reduces its first byte into its last. They are apart, since an algorithm may be `out_of_place_only`, and aligned.
pub(crate) const TOKEN_LEN: usize = PACK as usize + 1;

/// Hands each of a call's requests to `serve`.
#[inline(always)]
pub(crate) fn split(
    call: &Call<'_>,
    caller: Caller,
    mut serve: impl FnMut(Request) -> Result<()>,
) -> Result<()> {
    let args = Arguments { caller, call };
    match call.operation {
        Operation::Collective { collective, root } => serve(args.collective(collective, root)?),
        operation => args.exchange(operation, &mut serve),
    }
}

pub(crate) fn are_equal(counts: &[usize]) -> bool {
    counts.array_windows().all(|[a, b]| a == b)
}

fn name(operation: Operation<'_>) -> &'static str {
    match operation {
        Operation::Collective { collective, .. }
        | Operation::Uneven { collective, .. }
        | Operation::Promised { collective, .. } => collective.name(),
        Operation::Send { .. } => "send",
        Operation::Recv { .. } => "recv",
        Operation::AllToAll { .. } | Operation::AllToAllRanges { .. } => "all_to_all",
        Operation::AllGatherBySends { .. } => "all_gather",
        Operation::Gather { .. } => "gather",
        Operation::Scatter { .. } => "scatter",
        Operation::Barrier => "barrier",
    }
}

struct Arguments<'a> {
    caller: Caller,
    call: &'a Call<'a>,
}

impl Arguments<'_> {
    #[cold]
    fn refuse(&self, why: std::fmt::Arguments<'_>) -> Error {
        Error::invalid(format!(
            "{} on rank {} of {}: {why}",
            name(self.call.operation),
            self.caller.rank,
            self.caller.ranks
        ))
    }

    fn count(&self, span: Span) -> usize {
        span.size() / self.call.buffers.data_type.size()
    }

    #[inline]
    fn check_rank(&self, what: &str, rank: usize) -> Result<()> {
        if rank < self.caller.ranks {
            Ok(())
        } else {
            Err(self.refuse(format_args!("{what} {rank} is out of range")))
        }
    }

    #[inline]
    fn check_equal(&self, input: Span, output: Span) -> Result<()> {
        if input.size() == output.size() {
            return Ok(());
        }
        Err(self.refuse(format_args!(
            "the input has {} elements, but the output has {}",
            self.count(input),
            self.count(output)
        )))
    }

    /// Checks that `whole` is one `block` per rank.
    fn check_blocks(
        &self,
        (whole_name, whole): (&str, Span),
        (block_name, block): (&str, Span),
    ) -> Result<()> {
        if block.size().checked_mul(self.caller.ranks) == Some(whole.size()) {
            return Ok(());
        }
        let (found, each, ranks) = (self.count(whole), self.count(block), self.caller.ranks);
        Err(self.refuse(format_args!("the {whole_name} has {found} elements, but must have {ranks} times the {block_name}'s {each}")))
    }

    /// A buffer's parts in rank order: equal ones, or those of the given counts.
    fn parts<'c>(
        &self,
        name: &str,
        whole: Span,
        counts: Option<&'c [usize]>,
    ) -> Result<impl Iterator<Item = Span> + use<'c>> {
        let (ranks, total, size) = (
            self.caller.ranks,
            self.count(whole),
            self.call.buffers.data_type.size(),
        );
        match counts {
            None if !total.is_multiple_of(ranks) => {
                return Err(self.refuse(format_args!(
                    "the {name} has {total} elements, which is not a multiple of {ranks}"
                )));
            }
            Some(counts) if counts.len() != ranks => {
                return Err(self.refuse(format_args!(
                    "the {name} has {} counts, but needs one per rank",
                    counts.len()
                )));
            }
            Some(counts) => {
                let sum: u128 = counts.iter().map(|&count| count as u128).sum();
                if sum != total as u128 {
                    return Err(self.refuse(format_args!(
                        "the {name} has {total} elements, but its counts add up to {sum}"
                    )));
                }
            }
            None => {}
        }
        Ok((0..ranks).scan(0, move |offset, rank| {
            let len = counts.map_or(total / ranks, |counts| counts[rank]) * size;
            *offset += len;
            whole.part(*offset - len, len)
        }))
    }

    /// A buffer's parts in rank order, from their ranges of elements.
    fn ranges(&self, name: &str, whole: Span, ranges: &[Range<usize>]) -> Result<Vec<Span>> {
        let (total, size) = (self.count(whole), self.call.buffers.data_type.size());
        if ranges.len() != self.caller.ranks {
            let found = ranges.len();
            return Err(self.refuse(format_args!(
                "the {name} has {found} ranges, but needs one per rank"
            )));
        }
        let part = |(peer, range): (usize, &Range<usize>)| {
            let is_within = range.start <= range.end && range.end <= total;
            let part = is_within.then(|| whole.part(range.start * size, range.len() * size));
            part.flatten().ok_or_else(|| {
                self.refuse(format_args!(
                    "rank {peer}'s range {range:?} is no part of the {name}'s {total} elements"
                ))
            })
        };
        ranges.iter().enumerate().map(part).collect()
    }

    fn check_disjoint(&self, ranges: &[Range<usize>]) -> Result<()> {
        let mut sorted = Vec::from_iter(ranges.iter().filter(|range| !range.is_empty()));
        sorted.sort_unstable_by_key(|range| range.start);
        match sorted
            .array_windows()
            .find(|[low, high]| low.end > high.start)
        {
            Some([low, high]) => Err(self.refuse(format_args!(
                "the output's ranges {low:?} and {high:?} overlap"
            ))),
            None => Ok(()),
        }
    }

    /// The buffer that holds one block: the caller's, or in place this rank's part of `whole`.
    fn own_block(&self, whole: (&str, Span), block: (&str, Span)) -> Result<Span> {
        if self.call.buffers.in_place {
            return Ok(self
                .parts("buffer", whole.1, None)?
                .nth(self.caller.rank)
                .unwrap_or_default());
        }
        self.check_blocks(whole, block).map(|()| block.1)
    }

    #[inline(always)]
    fn collective(&self, collective: Collective, root: usize) -> Result<Request> {
        self.check_rank("root", root)?;
        let Buffers {
            mut input,
            mut output,
            ..
        } = self.call.buffers;
        let block = match collective {
            Collective::AllGather => {
                input = self.own_block(("output", output), ("input", input))?;
                input
            }
            Collective::ReduceScatter => {
                output = self.own_block(("input", input), ("output", output))?;
                output
            }
            Collective::Broadcast if self.caller.rank != root => {
                input = Span::default();
                output
            }
            Collective::Reduce if self.caller.rank != root => {
                output = Span::default();
                input
            }
            _ => self.check_equal(input, output).map(|()| input)?,
        };
        Ok(Request {
            collective,
            lane: Lane::COLLECTIVES,
            root,
            block_len: block.size(),
            input,
            output,
        })
    }

    fn promised(&self, collective: Collective, blocks: usize) -> Result<Request> {
        let whole = self.collective(collective, 0)?;
        match self.count(whole.input) {
            count if count.is_multiple_of(blocks) => Ok(Request {
                block_len: whole.block_len / blocks,
                ..whole
            }),
            count => Err(self.refuse(format_args!(
                "the input has {count} elements, which is not a multiple of {blocks}"
            ))),
        }
    }

    fn pair(sender: usize, receiver: usize, input: Span, output: Span) -> Request {
        let lane = Lane::between(sender, receiver);
        Request {
            collective: Collective::SendRecv,
            lane,
            root: 0,
            block_len: input.size().max(output.size()),
            input,
            output,
        }
    }

    fn send(&self, input: Span, peer: usize) -> Request {
        Self::pair(self.caller.rank, peer, input, Span::default())
    }

    fn recv(&self, output: Span, peer: usize) -> Request {
        Self::pair(peer, self.caller.rank, Span::default(), output)
    }

    /// The part that stays on this rank.
    fn keep(&self, input: Span, output: Span) -> Result<Request> {
        if input.size() != output.size() {
            let (sent, received) = (self.count(input), self.count(output));
            return Err(self.refuse(format_args!(
                "its own part has {sent} elements in the input, but {received} in the output"
            )));
        }
        Ok(Self::pair(
            self.caller.rank,
            self.caller.rank,
            input,
            output,
        ))
    }

    fn all_to_all(
        &self,
        parts: impl Iterator<Item = (Span, Span)>,
        serve: &mut dyn FnMut(Request) -> Result<()>,
    ) -> Result<()> {
        let mut own = None;
        for (peer, (input, output)) in parts.enumerate() {
            if peer == self.caller.rank {
                own = Some(self.keep(input, output)?);
            } else {
                serve(self.send(input, peer))?;
                serve(self.recv(output, peer))?;
            }
        }
        // It comes last, so that a CPU copies it while the sends travel.
        own.map_or(Ok(()), serve)
    }

    /// Checks this rank's own part, once there is a count for each rank.
    fn check_count(&self, (name, part): (&str, Span), counts: &[usize]) -> Result<()> {
        let (found, wanted) = (self.count(part), counts[self.caller.rank]);
        if found == wanted {
            return Ok(());
        }
        Err(self.refuse(format_args!(
            "the {name} has {found} elements, but this rank's count is {wanted}"
        )))
    }

    /// A broadcast of each part of an all-gather, or a reduce of each part of a reduce-scatter.
    fn uneven(
        &self,
        whole: Collective,
        counts: &[usize],
        serve: &mut dyn FnMut(Request) -> Result<()>,
    ) -> Result<()> {
        let Buffers { input, output, .. } = self.call.buffers;
        let (collective, (name, all), (own_name, own)) = match whole.reduces() {
            true => (Collective::Reduce, ("input", input), ("output", output)),
            false => (Collective::Broadcast, ("output", output), ("input", input)),
        };
        let parts = self.parts(name, all, Some(counts))?;
        self.check_count((own_name, own), counts)?;
        if are_equal(counts) {
            return serve(self.collective(whole, 0)?);
        }
        parts.enumerate().try_for_each(|(root, part)| {
            let own = if root == self.caller.rank {
                own
            } else {
                Span::default()
            };
            let (input, output) = if whole.reduces() {
                (part, own)
            } else {
                (own, part)
            };
            serve(Request {
                collective,
                lane: Lane::COLLECTIVES,
                root,
                block_len: part.size(),
                input,
                output,
            })
        })
    }

    /// The operations that are made of other calls.
    fn exchange(
        &self,
        operation: Operation<'_>,
        serve: &mut dyn FnMut(Request) -> Result<()>,
    ) -> Result<()> {
        let (Buffers { input, output, .. }, rank) = (self.call.buffers, self.caller.rank);
        match operation {
            Operation::Collective { collective, root } => serve(self.collective(collective, root)?),
            Operation::Send { peer } => self
                .check_rank("peer", peer)
                .and_then(|()| serve(self.send(input, peer))),
            Operation::Recv { peer } => self
                .check_rank("peer", peer)
                .and_then(|()| serve(self.recv(output, peer))),
            Operation::Promised { collective, blocks } => {
                serve(self.promised(collective, blocks.unwrap_or(1))?)
            }
            Operation::Barrier => {
                let [input, output] =
                    [0, TOKEN_LEN - 1].map(|at| self.caller.token.part(at, 1).unwrap_or_default());
                serve(Request {
                    collective: Collective::AllReduce,
                    lane: Lane::COLLECTIVES,
                    root: 0,
                    block_len: 1,
                    input,
                    output,
                })
            }
            Operation::AllToAll { counts } => {
                if counts.is_none() {
                    self.check_equal(input, output)?;
                }
                let inputs = self.parts("input", input, counts.map(|[sent, _]| sent))?;
                let outputs = self.parts("output", output, counts.map(|[_, received]| received))?;
                self.all_to_all(inputs.zip(outputs), serve)
            }
            Operation::AllToAllRanges {
                ranges: [sent, received],
            } => {
                let inputs = self.ranges("input", input, sent)?;
                let outputs = self.ranges("output", output, received)?;
                self.check_disjoint(received)?;
                self.all_to_all(inputs.into_iter().zip(outputs), serve)
            }
            Operation::Uneven { collective, counts } => self.uneven(collective, counts, serve),
            Operation::AllGatherBySends { counts } => {
                let outputs = self.parts("output", output, Some(counts))?;
                self.check_count(("input", input), counts)?;
                self.all_to_all(outputs.map(|part| (input, part)), serve)
            }
            Operation::Gather { root, .. } if root != rank => self
                .check_rank("root", root)
                .and_then(|()| serve(self.send(input, root))),
            Operation::Gather { counts, .. } => {
                if counts.is_none() {
                    self.check_blocks(("output", output), ("input", input))?;
                }
                self.parts("output", output, counts)?
                    .enumerate()
                    .try_for_each(|(peer, part)| {
                        serve(if peer == rank {
                            self.keep(input, part)?
                        } else {
                            self.recv(part, peer)
                        })
                    })
            }
            Operation::Scatter { root, .. } if root != rank => self
                .check_rank("root", root)
                .and_then(|()| serve(self.recv(output, root))),
            Operation::Scatter { counts, .. } => {
                if counts.is_none() {
                    self.check_blocks(("input", input), ("output", output))?;
                }
                self.parts("input", input, counts)?
                    .enumerate()
                    .try_for_each(|(peer, part)| {
                        serve(if peer == rank {
                            self.keep(part, output)?
                        } else {
                            self.send(part, peer)
                        })
                    })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_whose_multiple_overflows_is_refused() {
        // Wrapping arithmetic would make four of these inputs exactly the output.
        let mut call = Call::all_gather::<u64>(&[], &mut []);
        call.buffers.input = Span::new(std::ptr::dangling(), (1 << 62) + 8);
        call.buffers.output = Span::new(std::ptr::dangling(), 32);
        let caller = Caller {
            rank: 0,
            ranks: 4,
            token: Span::default(),
        };
        let error = split(&call, caller, |_| Ok(())).unwrap_err();
        assert!(error.to_string().contains("must have 4 times"), "{error}");
    }
}

//! Runs a pass: once for its accesses to memory, and once for its values.

use std::collections::BTreeMap;

use roundel_device::schedule::COPY;

use super::memory::{Address, Memory, Placement};
use super::pass::{Event, Pass};
use super::value::{Value, Values};
use crate::case::Case;
use crate::error::{Fault, fault};
use crate::ir::{Buffer, Inbound, Outbound, Primitive, Shape, Site, Via};

/// Finds races, and accesses to chunks that are missing, unwritten or overwritten.
pub(super) fn hazards(
    case: Case<'_>,
    pass: &Pass<'_>,
    order: &[Event],
    placement: Placement,
) -> Result<(), Fault> {
    let mut memory = Memory::new(case, pass, placement);
    for &event in order {
        memory.start(event);
        let (step, rank) = (pass.step(event), pass.rank(event));
        let (primitive, (_, to)) = (step.primitive, pass.script.legs(step));
        // The connection back carries the receiver's own sends, which can run at the same time.
        if case.program.shape == Shape::Pair && rank == 1 && !to.is_empty() {
            fault!(step.site, "the receiver of a `Pair` cannot send");
        }
        for (offset, chunk) in step.chunks().each(pass.script.chunks).enumerate() {
            let at = |rank, buffer| Address {
                rank,
                buffer,
                chunk,
            };
            if let Some(Inbound::Read) = primitive.inbound {
                for (place, peer) in pass.script.senders(step).enumerate() {
                    let offer = pass.step(pass.sender(event, place));
                    if let Some(buffer) = offer.primitive.source {
                        let chunk = offer.chunks().get(offset, pass.script.chunks);
                        memory.read_offered(
                            Address {
                                chunk,
                                ..at(peer, buffer)
                            },
                            event,
                        )?;
                    }
                }
            }
            if let Some(source) = primitive.source {
                memory.read(at(rank, source), event)?;
                if let Some(Outbound::Offer) = primitive.outbound {
                    memory.offer(at(rank, source), to.len());
                }
            }
            match (primitive.inbound, primitive.target) {
                (Some(Inbound::Written), _) => {
                    memory.receive_direct(at(rank, Buffer::Output), event)?
                }
                (Some(Inbound::Held), Some(target)) => {
                    memory.read(at(rank, target), event)?;
                    memory.write(at(rank, target), event)?
                }
                _ if primitive == COPY && !case.program.collective.reduces() => {
                    memory.copy_input(at(rank, Buffer::Output), event)?
                }
                (_, Some(target)) => memory.write(at(rank, target), event)?,
                (_, None) => {}
            }
            if let Some(Outbound::Write) = primitive.outbound {
                for peer in pass.script.receivers(step) {
                    memory.send_direct(at(peer, Buffer::Output), event)?;
                }
            }
        }
    }
    Ok(())
}

/// What a chunk of an output ends with, and the rows that it was promised.
pub(super) struct Outcome {
    pub value: Option<Value>,
    pub rows: Vec<usize>,
}

/// Shows that, out of place, every output ends as promised, and gives the outcome in each chunk: of each rank in
/// turn, if the collective permutes.
pub(super) fn results(
    case: Case<'_>,
    pass: &Pass<'_>,
    order: &[Event],
    values: &mut Values,
) -> Result<Vec<Outcome>, Fault> {
    hazards(case, pass, order, Placement::OutOfPlace)?;
    let ending = Ending {
        case,
        pass,
        order,
        contents: compute(case, pass, order, values),
        values,
    };
    let (ranks, chunks) = (case.layout.ranks(), pass.script.chunks);
    if case.program.collective.permutes() {
        let of_row = |row| ending.outcome(row / chunks..row / chunks + 1, row % chunks);
        (0..ranks * chunks).map(of_row).collect()
    } else {
        (0..chunks)
            .map(|chunk| ending.outcome(0..ranks, chunk))
            .collect()
    }
}

/// A pass that has run.
struct Ending<'a> {
    case: Case<'a>,
    pass: &'a Pass<'a>,
    order: &'a [Event],
    contents: Vec<Option<(Value, Site)>>,
    values: &'a Values,
}

impl Ending<'_> {
    /// Judges a chunk on ranks that are all promised the same.
    fn outcome(&self, ranks: std::ops::Range<usize>, chunk: usize) -> Result<Outcome, Fault> {
        let (case, values, chunks) = (self.case, self.values, self.pass.script.chunks);
        let (collective, buffer) = (case.program.collective, Buffer::Output);
        let rows = case.rows(ranks.start, chunk, chunks)?;
        let mut first: Option<(usize, Value)> = None;
        for rank in ranks.filter(|&rank| collective.lack(buffer, rank, chunk, case.root).is_none())
        {
            let address = Address {
                rank,
                buffer,
                chunk,
            };
            let (value, site) = match self.contents[address.index(self.pass.script)] {
                None if rows.is_empty() => continue,
                None => fault!(case.program.site, "{address} is never written"),
                Some((_, site)) if rows.is_empty() => {
                    fault!(site, "{address} is written, but is promised nothing")
                }
                Some(content) => content,
            };
            if first.is_some_and(|(_, first)| values.form(first) == values.form(value)) {
                continue;
            }
            if let Some((row, flaw)) = flaw(values.contributions(value), &rows, |row| {
                case.row_name(row, chunks)
            }) {
                let site = (collective.reduces() && !collective.permutes())
                    .then(|| passed_over(self.pass, self.order, row, chunk))
                    .flatten()
                    .unwrap_or(site);
                fault!(site, "rank {rank}'s chunk {chunk} {flaw}");
            }
            if let Some((other, _)) = first.filter(|_| !case.program.exact_only) {
                fault!(
                    site,
                    "ranks {other} and {rank} reduce chunk {chunk} in different orders or precisions, so their bits may differ; if it is only for integers, min and max, mark it `exact_only`"
                );
            }
            first = Some((rank, value));
        }
        Ok(Outcome {
            value: first.map(|(_, value)| value),
            rows,
        })
    }
}

/// What each address holds at the end, and which statement wrote it. The pass must be free of hazards, so
/// that a direct transfer gives what the FIFO would.
fn compute(
    case: Case<'_>,
    pass: &Pass<'_>,
    order: &[Event],
    values: &mut Values,
) -> Vec<Option<(Value, Site)>> {
    let chunks = pass.script.chunks;
    let mut contents = vec![None; Address::count(pass.script)];
    // The results of every step, chunk by chunk, and where each step's start.
    let (mut results, mut starts) = (Vec::new(), pass.table(0));
    let mut operands = Vec::new();
    // By rank: the operands of the wide fold that its accumulator has begun.
    let mut accumulators = vec![Vec::new(); case.layout.ranks()];
    for &event in order {
        let (step, rank) = (pass.step(event), pass.rank(event));
        let (from, _) = pass.script.legs(step);
        starts[event.strand][event.index] = results.len();
        for (offset, chunk) in step.chunks().each(chunks).enumerate() {
            let index = |buffer| {
                Address {
                    rank,
                    buffer,
                    chunk,
                }
                .index(pass.script)
            };
            let Primitive {
                source,
                target,
                wide,
                ..
            } = step.primitive;
            let resumes = source == Some(Buffer::Accumulator);
            let suspends = target == Some(Buffer::Accumulator);
            match (resumes, suspends) {
                (true, true) => operands = std::mem::take(&mut accumulators[rank]),
                (true, false) => operands.clone_from(&accumulators[rank]),
                (false, _) => operands.clear(),
            }
            for place in 0..from.len() {
                let sender = pass.sender(event, place);
                operands.push(results[starts[sender.strand][sender.index] + offset]);
            }
            if from
                .first()
                .is_some_and(|&leg| pass.script.vias[leg as usize] == Via::Fold)
            {
                let sent = operands.split_off(operands.len() - from.len());
                operands.push(values.fold_unordered(&sent));
            }
            if let Some(source) = source.filter(|_| !resumes) {
                // Only the input is read without having been written.
                let input = Value::Input(case.row(rank, chunk, chunks));
                let local = contents[index(source)].map_or(input, |(value, _)| value);
                let place = pass.script.senders(step).position(|peer| peer > rank);
                operands.insert(place.unwrap_or(usize::MAX).min(operands.len()), local);
            }
            if let Some(target) = target.filter(|_| step.primitive.folds_target()) {
                operands.extend(contents[index(target)].map(|(value, _)| value));
            }
            if suspends {
                accumulators[rank] = std::mem::take(&mut operands);
                continue;
            }
            let value = match operands[..] {
                [only] if !resumes => only,
                _ if case.program.pairwise => values.fold_pairwise(&operands),
                _ => values.fold(&operands, wide || resumes),
            };
            if let Some(target) = target {
                contents[index(target)] = Some((value, step.site));
            }
            results.push(value);
        }
    }
    contents
}

/// Where a rank first receives a chunk, if it never reads that chunk of its input: a reduce belongs there.
fn passed_over(pass: &Pass<'_>, order: &[Event], rank: usize, chunk: usize) -> Option<Site> {
    let mut steps = order
        .iter()
        .filter(|&&event| pass.rank(event) == rank)
        .map(|&event| pass.step(event))
        .filter(|step| {
            step.chunks()
                .each(pass.script.chunks)
                .any(|own| own == chunk)
        });
    if (steps.clone()).any(|step| step.primitive.source == Some(Buffer::Input)) {
        return None;
    }
    steps
        .find(|step| pass.script.senders(step).len() > 0)
        .map(|step| step.site)
}

/// What is wrong with a chunk that should hold each of these rows once, and with which row.
fn flaw(
    mut counts: BTreeMap<usize, usize>,
    rows: &[usize],
    name: impl Fn(usize) -> String,
) -> Option<(usize, String)> {
    for &row in rows {
        counts.entry(row).or_insert(0);
    }
    counts.into_iter().find_map(|(row, count)| {
        let flaw = match (count, rows.binary_search(&row).is_ok()) {
            (1, true) => return None,
            (0, _) => format!("lacks {}", name(row)),
            (_, false) => format!("holds {}, which does not belong there", name(row)),
            (2, true) => format!("holds {} twice", name(row)),
            (_, true) => format!("holds {} more than twice", name(row)),
        };
        Some((row, flaw))
    })
}

//! Runs a pass: once for its accesses to memory, and once for its values.

use super::memory::{Address, Memory, Placement};
use super::value::{Value, Values};
use crate::error::{Fault, fault};
use crate::ir::{Buffer, Inbound, Outbound, Primitive, Shape, Site};
use crate::pass::{Event, Pass};
use crate::trace::Case;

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
        let primitive = step.primitive;
        // The connection back carries the receiver's own sends, which can run at the same time.
        if case.program.shape == Shape::Pair && rank == 1 && !step.to.is_empty() {
            fault!(step.site, "the receiver of a `Pair` cannot send");
        }
        for offset in 0..step.chunks.count {
            let chunk = (step.chunks.first + offset) % pass.trace.chunks;
            let at = |rank, buffer| Address {
                rank,
                buffer,
                chunk,
            };
            if let Some(Inbound::Read) = primitive.inbound {
                for (place, &peer) in step.from.iter().enumerate() {
                    if let Some(offered) = pass.step(pass.sender(event, place)).primitive.source {
                        memory.read_offered(at(peer, offered), event)?;
                    }
                }
            }
            if let Some(source) = primitive.source {
                memory.read(at(rank, source), event)?;
                if let Some(Outbound::Offer) = primitive.outbound {
                    memory.offer(at(rank, source), step.to.len());
                }
            }
            match (primitive.inbound, primitive.target) {
                (Some(Inbound::Written), _) => {
                    memory.receive_direct(at(rank, Buffer::Output), event)?
                }
                (_, Some(target)) => memory.write(at(rank, target), event)?,
                (_, None) => {}
            }
            if let Some(Outbound::Write) = primitive.outbound {
                for &peer in &step.to {
                    memory.send_direct(at(peer, Buffer::Output), event)?;
                }
            }
        }
    }
    Ok(())
}

/// Shows that, out of place, every output ends as promised, and gives the result in each chunk.
pub(super) fn results(
    case: Case<'_>,
    pass: &Pass<'_>,
    order: &[Event],
    values: &mut Values,
) -> Result<Vec<Value>, Fault> {
    hazards(case, pass, order, Placement::OutOfPlace)?;
    let contents = compute(case, pass, order, values);
    let (collective, ranks) = (case.program.collective, case.layout.ranks());
    let mut results = Vec::new();
    for chunk in 0..pass.trace.chunks {
        let mut first: Option<(usize, Value)> = None;
        for rank in 0..ranks {
            let buffer = Buffer::Output;
            if collective.lack(buffer, rank, chunk, case.root).is_some() {
                continue;
            }
            let address = Address {
                rank,
                buffer,
                chunk,
            };
            let Some((value, site)) = contents[address.index(pass.trace.chunks)] else {
                fault!(case.program.site, "{address} is never written");
            };
            if first.is_some_and(|(_, first)| values.form(first) == values.form(value)) {
                continue;
            }
            let origin = collective.origin(chunk, case.root);
            if let Some((culprit, flaw)) = flaw(&values.contributions(value, ranks), origin) {
                let site = origin
                    .is_none()
                    .then(|| passed_over(pass, order, culprit, chunk))
                    .flatten()
                    .unwrap_or(site);
                fault!(site, "rank {rank}'s chunk {chunk} {flaw}");
            }
            if let Some((other, _)) = first {
                fault!(
                    site,
                    "ranks {other} and {rank} reduce chunk {chunk} in different orders or precisions, so their bits may differ"
                );
            }
            first = Some((rank, value));
        }
        results.extend(first.map(|(_, value)| value));
    }
    Ok(results)
}

/// What each address holds at the end, and which statement wrote it. The pass must be free of hazards, so
/// that a direct transfer gives what the FIFO would.
fn compute(
    case: Case<'_>,
    pass: &Pass<'_>,
    order: &[Event],
    values: &mut Values,
) -> Vec<Option<(Value, Site)>> {
    let chunks = pass.trace.chunks;
    let mut contents = vec![None; Address::count(case.layout.ranks(), chunks)];
    let mut sent: Vec<Vec<Vec<Value>>> = pass.table(Vec::new());
    let mut operands = Vec::new();
    // By rank: the operands of the wide fold that its accumulator has begun.
    let mut accumulators = vec![Vec::new(); case.layout.ranks()];
    for &event in order {
        let (step, rank) = (pass.step(event), pass.rank(event));
        for offset in 0..step.chunks.count {
            let chunk = (step.chunks.first + offset) % chunks;
            let index = |buffer| {
                Address {
                    rank,
                    buffer,
                    chunk,
                }
                .index(chunks)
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
            for place in 0..step.from.len() {
                let sender = pass.sender(event, place);
                operands.push(sent[sender.strand][sender.index][offset]);
            }
            if let Some(source) = source.filter(|_| !resumes) {
                // Only the input is read without having been written.
                let local = contents[index(source)].map_or(Value::Input(rank), |(value, _)| value);
                let place = step.from.iter().position(|&peer| peer > rank);
                operands.insert(place.unwrap_or(operands.len()), local);
            }
            if suspends {
                accumulators[rank] = std::mem::take(&mut operands);
                continue;
            }
            let value = match operands[..] {
                [only] if !resumes => only,
                _ => values.fold(&operands, wide || resumes),
            };
            if let Some(target) = target {
                contents[index(target)] = Some((value, step.site));
            }
            sent[event.strand][event.index].push(value);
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
            (0..step.chunks.count)
                .any(|offset| (step.chunks.first + offset) % pass.trace.chunks == chunk)
        });
    if (steps.clone()).any(|step| step.primitive.source == Some(Buffer::Input)) {
        return None;
    }
    steps
        .find(|step| !step.from.is_empty())
        .map(|step| step.site)
}

/// What is wrong with a chunk that should hold `origin`'s input, or else every rank's, once; and whose input.
fn flaw(counts: &[usize], origin: Option<usize>) -> Option<(usize, String)> {
    counts.iter().enumerate().find_map(|(rank, &count)| {
        let flaw = match (count, origin.is_none_or(|origin| origin == rank)) {
            (0, false) | (1, true) => return None,
            (0, true) => format!("lacks rank {rank}'s input"),
            (_, false) => format!("holds rank {rank}'s input, which does not belong there"),
            (2, true) => format!("holds rank {rank}'s input twice"),
            (_, true) => format!("holds rank {rank}'s input more than twice"),
        };
        Some((rank, flaw))
    })
}

//! Unrolls a program into the primitives that each role of each rank issues in one pass.

use std::ops::Range;

use roundel_device::schedule::{COPY, RELAY};
use rustc_hash::FxHashMap;

use super::outline::are_turns_alike;
use super::{Chunks, Script, Step, Strand};
use crate::case::Case;
use crate::error::{Fault, fault};
use crate::eval::{Scope, wrap};
use crate::ir::{Expr, MAX_PAIRWISE, MAX_RANGE, Primitive, Site, Statement, Transfer, Via};
use crate::peers::Side;

/// The most loop iterations and primitives, together, in one rank's pass.
const MAX_WORK: usize = 32_768;
/// The most `let`s and `if`s in one rank's pass.
const MAX_VALUES: usize = 262_144;

impl Script {
    /// Unrolls one pass of all ranks, and of the network if they use it.
    pub(crate) fn unroll(case: Case<'_>) -> Result<Self, Fault> {
        Self::unroll_sampling(case, None, 0..case.layout.ranks())
    }

    /// The chunks that all its primitives move.
    pub(crate) fn chunks_moved(&self) -> usize {
        self.steps.iter().map(|step| step.chunks().count).sum()
    }

    /// About [`Self::chunks_moved`], from the lighter of two ranks, since one may be the centre of a star.
    pub(crate) fn estimate(case: Case<'_>) -> Result<usize, Fault> {
        let ranks = case.layout.ranks();
        let moved =
            |rank: usize| Ok(Self::unroll_sampling(case, None, rank..rank + 1)?.chunks_moved());
        Ok(ranks * moved(ranks / 2)?.min(moved(ranks - 1)?))
    }

    pub(super) fn unroll_sampling(
        case: Case<'_>,
        turns: Option<u16>,
        wanted: Range<usize>,
    ) -> Result<Self, Fault> {
        let (program, layout, ranks) = (case.program, case.layout, case.layout.ranks());
        let mut builder = Builder::default();
        (builder.script.ranks, builder.script.sampled_turns) = (ranks, turns);
        if ranks == 1 {
            // The runtime copies for a lone rank, whatever the program.
            let (chunks, nobody) = (
                Chunks {
                    first: 0,
                    count: 1,
                    stride: 1,
                },
                (&[][..], Via::First),
            );
            let copy = builder.step(COPY, chunks, [nobody; 2], program.site, None);
            builder.push_strand(0, 1, vec![copy]);
            builder.script.chunks = 1;
            return Ok(builder.script);
        }
        builder.script.chunks = case.chunks()?;
        for rank in wanted {
            builder.rank = rank;
            let mut unroller = Unroller {
                scope: Scope::new(layout, rank, case.root),
                chunks: builder.script.chunks,
                pairwise: program.pairwise,
                work: 0,
                values: 0,
                peers: Default::default(),
                longest_unrolled: turns.map_or(usize::MAX, |turns| 2 * usize::from(turns) + 1),
                roles: Vec::new(),
                builder: &mut builder,
            };
            let mut steps = Vec::new();
            unroller.block(&program.body, &mut steps)?;
            for (share, steps) in unroller.roles.into_iter().chain([(1, steps)]) {
                builder.push_strand(rank, share, steps);
            }
        }
        // The network answers each send of a rail's first rank, with the fold of what all the rail's ranks have sent.
        for (rail, &first) in layout.node_ranks(0).iter().enumerate() {
            let script = &builder.script;
            let steps = (script.strands_of(first).iter()).flat_map(|strand| script.steps(strand));
            let sends = steps.filter(|step| script.receivers(step).next() == Some(ranks + rail));
            let sends = Vec::from_iter(sends.copied());
            let answer = |send: Step| {
                let on_rail = |node| layout.node_ranks(node)[rail];
                let members = Vec::from_iter((0..layout.nodes()).map(on_rail));
                let side = (&members[..], Via::First);
                builder.rank = ranks + rail;
                builder.step(RELAY, send.chunks(), [side; 2], send.site, None)
            };
            let answers = sends.into_iter().map(answer).collect();
            builder.push_strand(ranks + rail, 1, answers);
        }
        Ok(builder.script)
    }
}

#[derive(Default)]
struct Builder {
    script: Script,
    /// The number of each connection, by its ends and its way.
    numbers: FxHashMap<([usize; 2], Via), u32>,
    /// The rank whose steps are being made.
    rank: usize,
}

impl Builder {
    /// Packs a step with its inbound and outbound peers. The limits on chunks and peers keep every number within its field.
    fn step(
        &mut self,
        primitive: Primitive,
        chunks: Chunks,
        [(from, inbound), (to, outbound)]: [(&[usize], Via); 2],
        site: Site,
        previous: Option<&Step>,
    ) -> Step {
        let (first_leg, rank, script) = (self.script.legs.len(), self.rank, &mut self.script);
        let receives = from.iter().map(|&peer| ([peer, rank], inbound));
        for (ends, via) in receives.chain(to.iter().map(|&peer| ([rank, peer], outbound))) {
            let number = self.numbers.entry((ends, via)).or_insert_with(|| {
                script.connections.push(ends);
                script.vias.push(via);
                script.connections.len() as u32 - 1
            });
            script.legs.push(*number);
        }
        let step = Step {
            primitive,
            first: chunks.first as u16,
            count: chunks.count as u16,
            stride: chunks.stride as u16,
            turns: 1,
            body: 0,
            site,
            is_batched: false,
            first_leg: first_leg as u32,
            inbound: from.len() as u16,
            outbound: to.len() as u16,
        };
        let only_peer = |step: &Step| {
            let mut peers = script.senders(step).chain(script.receivers(step));
            (peers.next()).filter(|_| step.inbound + step.outbound == 1 && step.count == 1)
        };
        let previous = previous.filter(|previous| previous.primitive == primitive);
        let peers = previous.and_then(only_peer).zip(only_peer(&step));
        Step {
            is_batched: peers.is_some_and(|(earlier, own)| earlier != own),
            ..step
        }
    }

    fn push_strand(&mut self, rank: usize, share: u32, steps: Vec<Step>) {
        if !steps.is_empty() {
            let first = self.script.steps.len();
            self.script.steps.extend(steps);
            let steps = first..self.script.steps.len();
            self.script.strands.push(Strand { rank, share, steps });
        }
    }
}

/// Evaluates the program for one rank.
struct Unroller<'a, 'b> {
    scope: Scope<'a>,
    chunks: usize,
    pairwise: bool,
    work: usize,
    values: usize,
    /// Room for a step's senders and receivers, which saves two allocations on each.
    peers: [Vec<usize>; 2],
    /// The most turns of a loop that are kept apart, if they are alike.
    longest_unrolled: usize,
    roles: Vec<(u32, Vec<Step>)>,
    builder: &'b mut Builder,
}

impl<'a> Unroller<'a, '_> {
    fn block(&mut self, block: &'a [Statement], steps: &mut Vec<Step>) -> Result<(), Fault> {
        let outer = self.scope.variables.len();
        for statement in block {
            self.statement(statement, steps)?;
        }
        self.scope.variables.truncate(outer);
        Ok(())
    }

    fn statement(&mut self, statement: &'a Statement, steps: &mut Vec<Step>) -> Result<(), Fault> {
        match statement {
            Statement::Let { name, value, site } => {
                let value = self.value(value, *site)?;
                self.scope.variables.push((name, value));
            }
            Statement::For {
                name,
                start,
                end,
                reversed,
                body,
                site,
            } => {
                let mut range = self.scope.value(start, *site)?..self.scope.value(end, *site)?;
                let folded = u16::try_from(range.len()).ok().filter(|&turns| {
                    usize::from(turns) > self.longest_unrolled && are_turns_alike(name, body)
                });
                if let Some(turns) = folded {
                    return self.fold(name, range.start, body, turns, steps);
                }
                while let Some(value) = if *reversed {
                    range.next_back()
                } else {
                    range.next()
                } {
                    self.spend(*site)?;
                    self.scope.variables.push((name, value));
                    self.block(body, steps)?;
                    self.scope.variables.pop();
                }
            }
            Statement::If {
                condition,
                then,
                otherwise,
                site,
            } => {
                let holds = self.value(condition, *site)? != 0;
                self.block(if holds { then } else { otherwise }, steps)?;
            }
            Statement::Concurrently { roles, .. } => {
                for role in roles {
                    let mut steps = Vec::new();
                    self.block(&role.body, &mut steps)?;
                    self.roles.push((role.share, steps));
                }
            }
            Statement::Transfer(transfer) => {
                self.spend(transfer.site)?;
                if let Some(chunks) = self.chunks(transfer)? {
                    steps.push(self.step(transfer, chunks, steps.last())?);
                }
            }
        }
        Ok(())
    }

    /// Keeps two turns of a loop. The second stands for all but the first, which follows other steps.
    fn fold(
        &mut self,
        name: &'a str,
        value: i32,
        body: &'a [Statement],
        turns: u16,
        steps: &mut Vec<Step>,
    ) -> Result<(), Fault> {
        let outer = std::mem::replace(&mut self.longest_unrolled, usize::MAX);
        self.scope.variables.push((name, value));
        self.block(body, steps)?;
        let start = steps.len();
        self.block(body, steps)?;
        self.scope.variables.pop();
        self.longest_unrolled = outer;
        let len = steps.len() - start;
        for (count, step) in (1..).zip(&mut steps[start..]) {
            step.turns = turns - 1;
            step.body = if count == len { len as u16 } else { 0 };
        }
        Ok(())
    }

    fn value(&mut self, expr: &Expr, site: Site) -> Result<i32, Fault> {
        self.values += 1;
        if self.values > MAX_VALUES {
            fault!(
                site,
                "rank {} runs more than {MAX_VALUES} `let`s and `if`s in one pass; move those that do not change out of their loops",
                self.scope.rank
            );
        }
        self.scope.value(expr, site)
    }

    fn spend(&mut self, site: Site) -> Result<(), Fault> {
        self.work += 1;
        if self.work > MAX_WORK {
            fault!(
                site,
                "rank {} runs more than {MAX_WORK} loop iterations and primitives in one pass",
                self.scope.rank
            );
        }
        Ok(())
    }

    fn chunks(&self, transfer: &Transfer) -> Result<Option<Chunks>, Fault> {
        let (rank, site) = (self.scope.rank, transfer.site);
        let wanted = self.scope.chunks(transfer)?;
        let count = wanted.count as usize;
        let stride = if count > 1 { wanted.stride as usize } else { 1 };
        if stride > 1 && (count - 1) * stride >= self.chunks {
            fault!(
                site,
                "rank {rank} moves {count} chunks that are {stride} apart, which go round the {} of a pass",
                self.chunks
            );
        }
        if count > self.chunks {
            fault!(
                site,
                "rank {rank} moves {count} chunks at once, but a pass has only {}",
                self.chunks
            );
        }
        if count > MAX_RANGE {
            fault!(
                site,
                "rank {rank} moves {count} chunks at once; the limit is {MAX_RANGE}"
            );
        }
        let first = wrap(wanted.first, self.chunks);
        Ok((count > 0).then_some(Chunks {
            first,
            count,
            stride,
        }))
    }

    fn step(
        &mut self,
        transfer: &Transfer,
        chunks: Chunks,
        previous: Option<&Step>,
    ) -> Result<Step, Fault> {
        let (rank, primitive, site) = (self.scope.rank, transfer.primitive, transfer.site);
        let side = |inbound| Side {
            scope: &self.scope,
            inbound,
            site,
        };
        let [from, to] = &mut self.peers;
        let inbound = side(true).resolve(&transfer.from, from)?;
        let outbound = side(false).resolve(&transfer.to, to)?;
        if primitive.source.is_none() && from.is_empty() {
            fault!(
                site,
                "rank {rank} receives from nobody here, so it has no data to store or pass on"
            );
        }
        if !primitive.reduces() && from.len() > 1 && inbound != Via::Fold {
            fault!(
                site,
                "rank {rank} receives from {} peers with a primitive that does not reduce",
                from.len()
            );
        }
        if self.pairwise && from.len() >= MAX_PAIRWISE {
            fault!(
                site,
                "rank {rank} folds {} operands at once; the limit of a `pairwise` collective is {MAX_PAIRWISE}, so fold in stages or `require` fewer ranks",
                from.len() + 1
            );
        }
        let sides = [(&from[..], inbound), (&to[..], outbound)];
        Ok(self.builder.step(primitive, chunks, sides, site, previous))
    }
}

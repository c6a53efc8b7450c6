//! What a pass costs, for the planner.

use std::ops::AddAssign;

use super::outline::{Cursor, Cut};
use crate::ir::{Inbound, Outbound, SLOTS, Via};
use crate::script::{Script, Step};

/// About how many hops within a node take as long as one over a network. It only decides which chain is longest.
const FAR_HOP: u32 = 4;

/// The size of one pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// The messages on the longest chain of dependencies: those within a node, and those over a network.
    pub hops: [u32; 2],
    /// The chunks in those messages.
    pub hauls: [u32; 2],
    /// Each strand's work.
    pub loads: Vec<Load>,
    /// The chunks that each connection carries.
    pub carried: Vec<usize>,
}

/// The work of one step, or of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// The primitives.
    pub steps: usize,
    /// Those of them that a GPU can issue together with the one before, under LL or LL128.
    pub batched_steps: usize,
    /// Their sends and receives, counted per peer.
    pub messages: usize,
    /// Those of them that cross a network.
    pub far_messages: usize,
    /// The chunks in the messages.
    pub traffic: usize,
    /// Those of them that cross a network.
    pub far_traffic: usize,
    /// The chunks read and written when everything goes through FIFOs.
    pub touches: usize,
    /// The chunks read and written when every link is direct.
    pub direct_touches: usize,
}

impl Load {
    /// That of so many turns.
    #[must_use]
    pub fn times(self, turns: u16) -> Self {
        let turns = usize::from(turns);
        Self {
            steps: self.steps * turns,
            batched_steps: self.batched_steps * turns,
            messages: self.messages * turns,
            far_messages: self.far_messages * turns,
            traffic: self.traffic * turns,
            far_traffic: self.far_traffic * turns,
            touches: self.touches * turns,
            direct_touches: self.direct_touches * turns,
        }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.steps += other.steps;
        self.batched_steps += other.batched_steps;
        self.messages += other.messages;
        self.far_messages += other.far_messages;
        self.traffic += other.traffic;
        self.far_traffic += other.far_traffic;
        self.touches += other.touches;
        self.direct_touches += other.direct_touches;
    }
}

/// The hops and the hauls of a [`Profile`], up to some step.
#[derive(Clone, Copy, Default)]
struct Chain {
    hops: [u32; 2],
    hauls: [u32; 2],
}

impl Chain {
    fn longer(self, other: Self) -> Self {
        let weigh = |[near, far]: [u32; 2]| u64::from(near) + u64::from(FAR_HOP) * u64::from(far);
        std::cmp::max_by_key(self, other, |chain| (weigh(chain.hops), weigh(chain.hauls)))
    }
}

/// A connection, while a pass is walked.
#[derive(Clone, Default)]
struct Fifo {
    sent: usize,
    received: usize,
    /// By slot: the longest chain that ends in its message.
    chains: [Chain; SLOTS],
    /// The strand at one end, if it waits for the other.
    waiter: Option<usize>,
}

impl Script {
    /// The work of one turn of a step, given whether each connection crosses a network.
    #[inline]
    pub fn load(&self, step: &Step, is_far: impl Fn(u32) -> bool) -> Load {
        let (primitive, count, (from, to)) =
            (step.primitive, usize::from(step.count), self.legs(step));
        // A rank reads or writes the switch once, however many ranks are behind it.
        let ends = |legs: &[u32]| match legs.first().map(|&leg| self.vias[leg as usize]) {
            Some(Via::Fold | Via::Cast) => 1,
            _ => legs.len(),
        };
        let peers = ends(from) + ends(to);
        let far_peers = from.iter().chain(to).filter(|&&leg| is_far(leg)).count();
        let touches = peers
            + usize::from(primitive.source.is_some())
            + usize::from(primitive.folds_target())
            + usize::from(primitive.target.is_some());
        let direct_touches = match (primitive.inbound, primitive.outbound) {
            (_, Some(Outbound::Offer)) => 0,
            (Some(Inbound::Written), _) => usize::from(!to.is_empty()) + to.len(),
            _ => touches,
        };
        Load {
            steps: 1,
            batched_steps: usize::from(step.is_batched && far_peers == 0),
            messages: peers,
            far_messages: far_peers,
            traffic: peers * count,
            far_traffic: far_peers * count,
            touches: touches * count,
            direct_touches: direct_touches * count,
        }
    }

    /// Runs one pass, given whether a sender reaches a receiver over a network. `None` if ranks wait for ever or
    /// a message is left over. In an outline the longest chain is an estimate, and the rest is exact.
    pub fn profile(&self, is_far: impl Fn([usize; 2]) -> bool) -> Option<Profile> {
        let far = Vec::from_iter(self.connections.iter().map(|&ends| is_far(ends)));
        let Chain { hops, hauls } =
            (self.extrapolated_chain(&far)).or_else(|| self.longest_chain(&far, Cut::Whole))?;
        let mut carried = vec![0; far.len()];
        let loads = Vec::from_iter(self.strands().iter().map(|strand| {
            let mut load = Load::default();
            for step in self.steps(strand) {
                load += self.load(step, |leg| far[leg as usize]).times(step.turns);
                for &leg in self.legs(step).1 {
                    carried[leg as usize] += usize::from(step.count) * usize::from(step.turns);
                }
            }
            load
        }));
        Some(Profile {
            hops,
            hauls,
            loads,
            carried,
        })
    }

    /// From how the chain grows between two lengths of the long loops. `None` if there are none, or if cutting them
    /// short unmatches the messages, as it does where their lengths differ between ranks.
    fn extrapolated_chain(&self, far: &[bool]) -> Option<Chain> {
        let [few, more] = self.samples()?;
        let [first, second, all] = [few, more, Cut::Whole].map(|cut| self.turns(cut));
        let (steps, rest) = (second - first, all.checked_sub(second)?);
        let [short, long] = [
            self.longest_chain(far, few)?,
            self.longest_chain(far, more)?,
        ];
        let extend = |short: [u32; 2], long: [u32; 2]| {
            [0, 1].map(|kind| {
                let growth = u64::from(long[kind].saturating_sub(short[kind]));
                let total = u64::from(long[kind]) + growth * rest / steps;
                total.try_into().unwrap_or(u32::MAX)
            })
        };
        Some(Chain {
            hops: extend(short.hops, long.hops),
            hauls: extend(short.hauls, long.hauls),
        })
    }

    fn longest_chain(&self, far: &[bool], cut: Cut) -> Option<Chain> {
        let strands = self.strands();
        let mut fifos = vec![Fifo::default(); far.len()];
        let mut states = vec![(Cursor::default(), Chain::default()); strands.len()];
        let mut runnable = Vec::from_iter(0..strands.len());
        while let Some(strand) = runnable.pop() {
            let (cursor, own) = &mut states[strand];
            while let Some(step) = self.steps(&strands[strand]).get(cursor.index) {
                let (from, to) = self.legs(step);
                let queued = |leg: u32| fifos[leg as usize].sent - fifos[leg as usize].received;
                let empty = from.iter().find(|&&leg| queued(leg) == 0);
                if let Some(&leg) = empty.or(to.iter().find(|&&leg| queued(leg) == SLOTS)) {
                    fifos[leg as usize].waiter = Some(strand);
                    break;
                }
                for &leg in from {
                    let fifo = &mut fifos[leg as usize];
                    let mut chain = fifo.chains[fifo.received % SLOTS];
                    let kind = usize::from(far[leg as usize]);
                    chain.hops[kind] += 1;
                    chain.hauls[kind] = chain.hauls[kind].saturating_add(step.count.into());
                    *own = own.longer(chain);
                    fifo.received += 1;
                    runnable.extend(fifo.waiter.take());
                }
                for &leg in to {
                    let fifo = &mut fifos[leg as usize];
                    fifo.chains[fifo.sent % SLOTS] = *own;
                    fifo.sent += 1;
                    runnable.extend(fifo.waiter.take());
                }
                cursor.pass(step, cut);
            }
        }
        let has_ended = fifos
            .iter()
            .all(|fifo| fifo.waiter.is_none() && fifo.sent == fifo.received);
        let chains = states.into_iter().map(|(_, chain)| chain);
        has_ended.then(|| chains.fold(Chain::default(), Chain::longer))
    }

    /// Whether any step is like this.
    pub fn has(&self, is_wanted: impl Fn(&Step) -> bool) -> bool {
        self.all_steps().any(is_wanted)
    }

    /// The most chunks that one primitive moves.
    pub fn widest_range(&self) -> usize {
        self.all_steps()
            .map(|step| step.count)
            .max()
            .unwrap_or(1)
            .into()
    }

    fn all_steps(&self) -> impl Iterator<Item = &Step> {
        self.strands().iter().flat_map(|strand| self.steps(strand))
    }
}

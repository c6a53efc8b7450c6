//! A script whose long loops are not unrolled, so that a ring's size grows with its ranks and not with their square.

use super::{Script, Step};
use crate::error::CheckError;
use crate::ir::{Expr, Peers, Program, Statement};
use crate::layout::Layout;

const FEWEST_SAMPLED_TURNS: usize = 8;
const MOST_SAMPLED_TURNS: usize = 64;

impl Script {
    /// As [`Self::of`], but where a long loop's turns differ only in their chunks, one of them stands for [many](Step::turns).
    /// So it shows who sends how much to whom, and not which chunks those are.
    pub fn outline(program: &Program, layout: &Layout, root: usize) -> Result<Self, CheckError> {
        // The network answers single steps, and a one-sided pass is short.
        if program.needs().network || program.is_one_sided() {
            return Self::of(program, layout, root);
        }
        // A ring crosses the network once in as many turns as a node has ranks.
        let period = match layout.nodes() {
            1 => 1,
            _ => layout.node_ranks(0).len(),
        };
        let turns = (FEWEST_SAMPLED_TURNS.next_multiple_of(period)).min(MOST_SAMPLED_TURNS) as u16;
        (program.case(layout, root))
            .analyse(|case| Self::unroll_sampling(case, Some(turns), 0..case.layout.ranks()))
    }

    /// The connections that the root, or rank 0, has on a channel. No other rank is unrolled.
    pub fn root_connections(
        program: &Program,
        layout: &Layout,
        root: usize,
    ) -> Result<usize, CheckError> {
        let script = (program.case(layout, root))
            .analyse(|case| Self::unroll_sampling(case, None, root..root + 1))?;
        let is_own = |ends: &&[usize; 2]| ends.contains(&root);
        Ok(script.connections.iter().filter(is_own).count())
    }

    /// The primitives that all ranks issue in the pass.
    pub fn primitives(&self) -> usize {
        self.steps.iter().map(|step| usize::from(step.turns)).sum()
    }

    /// Shortens the long loops to about one sample of their turns, and to about two. `None` if there is no such loop.
    pub(super) fn samples(&self) -> Option<[Cut; 2]> {
        let ends = self.steps.iter().filter(|step| step.body > 0);
        let (shortest, period) = (ends.map(|step| step.turns).min()?, self.sampled_turns?);
        Some([period, 2 * period].map(|least| Cut::To {
            least,
            shortest,
            period,
        }))
    }

    /// The most turns of long loops that one strand takes.
    pub(super) fn turns(&self, cut: Cut) -> u64 {
        let of_strand = |strand| {
            let ends = self.steps(strand).iter().filter(|step| step.body > 0);
            ends.map(|step| u64::from(cut.turns(step))).sum()
        };
        self.strands.iter().map(of_strand).max().unwrap_or(0)
    }
}

/// How many turns of each long loop are run.
#[derive(Clone, Copy)]
pub(super) enum Cut {
    Whole,
    /// The `shortest` has `least`. One that is longer by less than `period` stays so, and so still matches its peers'.
    To {
        least: u16,
        shortest: u16,
        period: u16,
    },
}

impl Cut {
    fn turns(self, step: &Step) -> u16 {
        match self {
            Self::Whole => step.turns,
            Self::To {
                least,
                shortest,
                period,
            } => least + (step.turns - shortest) % period,
        }
    }
}

/// A strand's place among its steps.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub index: usize,
    turn: u16,
}

impl Cursor {
    /// Moves past its step.
    pub(super) fn pass(&mut self, step: &Step, cut: Cut) {
        self.index += 1;
        if step.body > 0 {
            self.turn += 1;
            match self.turn < cut.turns(step) {
                true => self.index -= usize::from(step.body),
                false => self.turn = 0,
            }
        }
    }
}

/// Whether a loop's variable decides nothing but which single chunks its transfers move.
pub(super) fn are_turns_alike(variable: &str, body: &[Statement]) -> bool {
    is_steady(body, &mut vec![variable])
}

/// `varying` names what differs between turns. A name stays there even if it is shadowed, which errs on the safe side.
fn is_steady<'a>(block: &'a [Statement], varying: &mut Vec<&'a str>) -> bool {
    block.iter().all(|statement| match statement {
        Statement::Let { name, value, .. } => {
            if value.uses(varying) {
                varying.push(name);
            }
            true
        }
        Statement::For {
            start, end, body, ..
        } => !start.uses(varying) && !end.uses(varying) && is_steady(body, varying),
        Statement::If {
            condition,
            then,
            otherwise,
            ..
        } => !condition.uses(varying) && is_steady(then, varying) && is_steady(otherwise, varying),
        Statement::Concurrently { .. } => false,
        Statement::Transfer(transfer) => {
            let range_varies = |end: &Expr| end.uses(varying) || transfer.first.uses(varying);
            !transfer
                .end
                .iter()
                .chain(&transfer.stride)
                .any(range_varies)
                && !transfer.from.uses(varying)
                && !transfer.to.uses(varying)
        }
    })
}

impl Expr {
    fn uses(&self, names: &[&str]) -> bool {
        match self {
            Self::Int(_) | Self::Bool(_) | Self::Fact(_) => false,
            Self::Variable(name) => names.contains(&name.as_str()),
            Self::Unary(_, a) => a.uses(names),
            Self::Binary(_, a, b) => a.uses(names) || b.uses(names),
            Self::If(a, b, c) => a.uses(names) || b.uses(names) || c.uses(names),
        }
    }
}

impl Peers {
    fn uses(&self, names: &[&str]) -> bool {
        match self {
            Self::List(list) => list.iter().any(|peer| peer.uses(names)),
            Self::Range(a, b) | Self::OthersIn(a, b) | Self::Local(a, b) | Self::Rail(a, b) => {
                a.uses(names) || b.uses(names)
            }
            Self::Second(peers) => peers.uses(names),
            Self::SwitchOf(local) => local.uses(names),
            Self::Children | Self::Others | Self::Network | Self::Switch => false,
        }
    }
}

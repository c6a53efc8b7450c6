//! One call of a program: its layout and its root.

use crate::error::{CheckError, Fault, counted, fault};
use crate::eval::Scope;
use crate::ir::{Program, Shape};
use crate::layout::{Layout, TreeSide};

/// The most chunks in one pass.
const MAX_CHUNKS: usize = 4096;

/// The most numbers that an error lists.
const MOST_LISTED: usize = 16;

fn abridged(numbers: impl Iterator<Item = usize>) -> String {
    let mut shown = Vec::from_iter(
        numbers
            .take(MOST_LISTED + 1)
            .map(|number| number.to_string()),
    );
    if let Some(further) = shown.get_mut(MOST_LISTED) {
        "..".clone_into(further);
    }
    format!("[{}]", shown.join(", "))
}

/// One call of a program.
#[derive(Clone, Copy)]
pub(crate) struct Case<'a> {
    pub program: &'a Program,
    pub layout: &'a Layout,
    pub root: usize,
}

impl Case<'_> {
    /// Runs `analysis` on a case that comes from outside the crate, and so may make no sense.
    pub(crate) fn analyse<T>(
        self,
        analysis: impl FnOnce(Case<'_>) -> Result<T, Fault>,
    ) -> Result<T, CheckError> {
        let pair = self.program.pair_within(self.layout);
        let layout = pair.as_ref().unwrap_or(self.layout);
        let case = Case { layout, ..self };
        let result = case.validate().and_then(|()| analysis(case));
        result.map_err(|fault| case.error(fault, self.root != 0))
    }

    fn validate(self) -> Result<(), Fault> {
        if self.program.collective.is_rooted() && self.root >= self.layout.ranks() {
            fault!(self.program.site, "the root is not one of the ranks");
        }
        match self.program.refusal(self.layout)? {
            Some(refusal) => fault!(
                refusal.site,
                "the program does not apply: {}",
                refusal.message
            ),
            None => Ok(()),
        }
    }

    /// The chunks in a pass.
    pub(crate) fn chunks(self) -> Result<usize, Fault> {
        let program = self.program;
        match Scope::new(self.layout, 0, self.root).eval(&program.chunks) {
            Ok(chunks) if (1..=MAX_CHUNKS as i32).contains(&chunks) => Ok(chunks as usize),
            Ok(chunks) => fault!(
                program.site,
                "`chunks({})` is {chunks}, but a pass has 1 to {MAX_CHUNKS} chunks",
                program.chunks
            ),
            Err(problem) => fault!(program.site, "{problem}"),
        }
    }

    /// Says where a fault shows, naming only what sets this case apart from the plainest.
    pub(crate) fn error(self, fault: Fault, root_matters: bool) -> CheckError {
        let (program, layout) = (self.program, self.layout);
        let mut message = format!("with {}", counted(layout.ranks(), "rank"));
        if layout.nodes() > 1 {
            let sizes = (0..layout.nodes()).map(|node| layout.node_ranks(node).len());
            message += &match layout.ranks() {
                ..=MOST_LISTED => format!(" on nodes {:?}", layout.node_of()),
                ranks if layout.even_nodes() && layout.is_packed() => {
                    format!(" on {} nodes of {}", layout.nodes(), ranks / layout.nodes())
                }
                _ if layout.is_packed() => format!(" on nodes of sizes {}", abridged(sizes)),
                _ => format!(" on nodes {}", abridged(layout.node_of().iter().copied())),
            };
        }
        if program.shape == Shape::Ring && !layout.ring().is_sorted() {
            message += &format!(" in ring order {}", abridged(layout.ring().iter().copied()));
        }
        if program.shape == Shape::Tree && layout.side() == TreeSide::B {
            message += " in the second tree";
        }
        if program.collective.is_rooted() && root_matters {
            message += &format!(" and root {}", self.root);
        }
        CheckError {
            site: fault.site,
            ranks: layout.ranks(),
            message: format!("{message}, {}", fault.message),
        }
    }
}

//! The checker: runs a program on symbols, and shows that it keeps its collective's promise.

mod clock;
mod codec;
mod coverage;
mod memory;
mod pass;
mod run;
mod value;

pub use codec::Uncodable;
pub use coverage::is_covered;
pub use value::Combination;

use std::collections::BTreeMap;

use crate::case::Case;
use crate::error::{CheckError, Fault, fault};
use crate::ir::{DEEP_CHUNK_SLOTS, Program, SLOTS, Shape, Site};
use crate::layout::Layout;
use crate::script::Script;
use coverage::{ALWAYS_UP_TO, BUDGET, COUNTS_SOUGHT, SAMPLED_UP_TO, SOUGHT_UP_TO};
use memory::Placement;
use pass::Pass;
use run::Outcome;
use value::{Form, Values};

/// The most chunks that the primitives of a pass may move, over all ranks. A ring of 2,048 is just within it.
const MAX_MOVED: usize = 1 << 23;

/// What the checker learnt of a program that is right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// Whether the order of reduction depends on the rank count alone: not on the chunk, layout or root.
    /// A collective that only moves data is always reproducible.
    pub reproducible: bool,
    /// Whether every result is `((x0 + x1) + x2) + ...`, rounded after each operation. All such algorithms give
    /// the same bits.
    pub in_rank_order: bool,
    /// Whether every result is one wide fold of the inputs, in any order.
    pub rounds_once: bool,
    /// A bit for each rank count with which some result is not the balanced tree over the ranks. Counts past those that are
    /// always checked share two bits: one for the powers of two, and one for the rest. [`Self::is_balanced`] reads it.
    pub unbalanced: u32,
    /// Whether it is free of deadlock even when each transfer fills [`DEEP_CHUNK_SLOTS`] slots.
    pub deep_chunks: bool,
    /// Why it cannot carry a codec, if it cannot.
    pub uncodable: Option<Uncodable>,
}

fn bit_of(ranks: usize) -> u32 {
    1 << ranks.min(ALWAYS_UP_TO + 1 + usize::from(ranks.is_power_of_two() && ranks > ALWAYS_UP_TO))
}

impl Report {
    /// Whether every result of so many ranks is the balanced tree over them in order, rounded after each operation.
    ///
    /// A large count is taken to go as the small ones do: all of them, or for a power of two the other powers.
    pub fn is_balanced(self, ranks: usize) -> bool {
        let alike = match ranks {
            ..=ALWAYS_UP_TO => 0,
            _ if ranks.is_power_of_two() => {
                (1..=ALWAYS_UP_TO.ilog2()).map(|log| bit_of(1 << log)).sum()
            }
            _ => u32::MAX,
        };
        self.unbalanced & (alike | bit_of(ranks)) == 0
    }

    /// What both say.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self {
            reproducible: self.reproducible && other.reproducible,
            in_rank_order: self.in_rank_order && other.in_rank_order,
            rounds_once: self.rounds_once && other.rounds_once,
            unbalanced: self.unbalanced | other.unbalanced,
            deep_chunks: self.deep_chunks && other.deep_chunks,
            uncodable: self.uncodable.or(other.uncodable),
        }
    }

    /// Whether both say the same of a job with so many ranks.
    pub fn is_like(self, other: Self, ranks: usize) -> bool {
        let for_job = |report: Self| Self {
            unbalanced: u32::from(!report.is_balanced(ranks)),
            ..report
        };
        for_job(self) == for_job(other)
    }
}

/// What a check has tried.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// The rank counts that it tried with every root and all of its layouts.
    pub thorough: Vec<usize>,
    /// The larger ones, which it tried with some.
    pub sampled: Vec<usize>,
}

/// Checks a program on every covered layout that it admits. An error is for the fewest ranks that fail.
pub fn check(program: &Program) -> Result<Report, CheckError> {
    check_covering(program).map(|(report, _)| report)
}

/// As [`check`], and says what it tried.
pub fn check_covering(program: &Program) -> Result<(Report, Coverage), CheckError> {
    let mut checker = Checker::new();
    let mut tried = Coverage::default();
    let most_ranks = if program.shape == Shape::Pair {
        2
    } else {
        SOUGHT_UP_TO
    };
    for ranks in 2..=most_ranks.min(ALWAYS_UP_TO) {
        if checker.every_layout(program, &coverage::layouts(program, ranks), &tried)? {
            tried.thorough.push(ranks);
        }
    }
    // A communicator checks a larger layout again, so a property that is lost there still serves the smaller ones.
    let report = (!tried.thorough.is_empty()).then_some(checker.report);
    checker.moved = 0;
    for ranks in ALWAYS_UP_TO + 1..=most_ranks {
        let counts = tried.thorough.len() + tried.sampled.len();
        if (counts > 0 && checker.moved > BUDGET)
            || (ranks > SAMPLED_UP_TO && counts >= COUNTS_SOUGHT)
        {
            break;
        }
        if !coverage::may_admit(program, ranks) {
            continue;
        }
        if checker.every_layout(program, &coverage::layouts(program, ranks), &tried)? {
            tried.sampled.push(ranks);
        } else if checker.has_skipped {
            break;
        }
    }
    if tried == Coverage::default() {
        return Err(CheckError {
            site: checker.refused_at.unwrap_or(program.site),
            ranks: most_ranks,
            message: format!(
                "no layout that the checker tries, with up to {most_ranks} ranks, meets the preconditions"
            ),
        });
    }
    Ok((report.unwrap_or(checker.report), tried))
}

/// Checks a program on one layout, with every root. A layout that it does not admit is an error.
pub fn check_layout(program: &Program, layout: &Layout) -> Result<Report, CheckError> {
    check_roots(program, layout, roots(program, layout))
}

/// [`check_layout`] with the roots of a sample, and then with others while it has taken less than the longest pass may.
/// It also says how many roots it left out.
pub fn check_layout_briefly(
    program: &Program,
    layout: &Layout,
) -> Result<(Report, usize), CheckError> {
    let (mut checker, mut left_out) = (Checker::new(), 0);
    let is_sampled = |root: &usize| coverage::tries_root(layout.ranks(), *root);
    let others = roots(program, layout).filter(|root| !is_sampled(root));
    for root in sampled_roots(program, layout).chain(others) {
        if checker.moved > MAX_MOVED && !is_sampled(&root) {
            left_out += 1;
        } else {
            program
                .case(layout, root)
                .analyse(|case| checker.case(case))?;
        }
    }
    Ok((checker.report, left_out))
}

/// The roots that a sample of this layout has.
pub fn sampled_roots(
    program: &Program,
    layout: &Layout,
) -> impl Iterator<Item = usize> + Clone + use<> {
    let ranks = layout.ranks();
    roots(program, layout).filter(move |&root| coverage::tries_root(ranks, root))
}

/// [`check_layout`] with some of the roots.
pub fn check_roots(
    program: &Program,
    layout: &Layout,
    roots: impl IntoIterator<Item = usize>,
) -> Result<Report, CheckError> {
    let mut checker = Checker::new();
    for root in roots {
        (program.case(layout, root)).analyse(|case| checker.case(case))?;
    }
    Ok(checker.report)
}

/// The expression that ends in each chunk of the output: of each rank in turn, if the collective permutes.
/// `root` matters only to a rooted collective.
pub fn combinations(
    program: &Program,
    layout: &Layout,
    root: usize,
) -> Result<Vec<Combination>, CheckError> {
    Case {
        program,
        layout,
        root,
    }
    .analyse(|case| {
        let mut checker = Checker::new();
        let results = checker.case(case)?;
        let nothing = Combination::Fold {
            operands: Vec::new(),
            wide: false,
        };
        let combination = |value| checker.values.combination(value);
        let values = results.into_iter().map(|outcome| outcome.value);
        Ok(values
            .map(|value| value.map_or(nothing.clone(), combination))
            .collect())
    })
}

/// The most times that a value would be encoded, if a program that is right carried a codec.
pub fn encodings(
    program: &Program,
    layout: &Layout,
    root: usize,
) -> Result<Result<u32, Uncodable>, CheckError> {
    program.case(layout, root).analyse(|case| {
        let script = Script::unroll(case)?;
        let pass = Pass::connect(&script, program.collective.permutes())?;
        Ok(codec::encodings(case, &pass, &pass.order(SLOTS)?))
    })
}

/// Whether a large layout is past the budget, or past a limit in a program that also serves small jobs. Such a program
/// still builds, and a job of that size checks it.
fn is_left_to_its_job(program: &Program, layout: &Layout, tried: &Coverage) -> bool {
    if layout.ranks() <= SAMPLED_UP_TO || *tried == Coverage::default() {
        return false;
    }
    let case = Case {
        program,
        layout,
        root: 0,
    };
    Script::estimate(case).is_ok_and(|moved| moved > BUDGET)
        || !tried.thorough.is_empty() && Script::unroll(case).is_err()
}

fn roots(program: &Program, layout: &Layout) -> std::ops::Range<usize> {
    if program.collective.is_rooted() {
        0..layout.ranks()
    } else {
        0..1
    }
}

struct Checker {
    values: Values,
    report: Report,
    /// The first result seen for each set of rows, with the present number of ranks.
    common_forms: BTreeMap<Vec<usize>, Form>,
    /// The chunks that primitives have moved in all cases so far, which is what a check costs.
    moved: usize,
    /// The precondition that was last false.
    refused_at: Option<Site>,
    /// Whether it has left out a layout that the program admits.
    has_skipped: bool,
}

impl Checker {
    fn new() -> Self {
        Self {
            values: Values::default(),
            report: Report {
                reproducible: true,
                in_rank_order: true,
                rounds_once: true,
                unbalanced: 0,
                deep_chunks: true,
                uncodable: None,
            },
            common_forms: BTreeMap::new(),
            moved: 0,
            refused_at: None,
            has_skipped: false,
        }
    }

    /// Checks layouts of one size, and says whether the program admits any.
    fn every_layout(
        &mut self,
        program: &Program,
        layouts: &[Layout],
        tried: &Coverage,
    ) -> Result<bool, CheckError> {
        self.common_forms.clear();
        let mut admitted = false;
        for layout in layouts {
            if admitted && layout.ranks() > ALWAYS_UP_TO && self.moved > BUDGET {
                break;
            }
            match program.refusal(layout) {
                Ok(None) if is_left_to_its_job(program, layout, tried) => self.has_skipped = true,
                Ok(None) => {
                    admitted = true;
                    self.every_root(program, layout)?;
                }
                Ok(Some(refusal)) => self.refused_at = Some(refusal.site),
                Err(fault) => {
                    return Err(Case {
                        program,
                        layout,
                        root: 0,
                    }
                    .error(fault, false));
                }
            }
        }
        Ok(admitted)
    }

    fn every_root(&mut self, program: &Program, layout: &Layout) -> Result<(), CheckError> {
        let case = |root| Case {
            program,
            layout,
            root,
        };
        let roots = sampled_roots(program, layout);
        for root in roots.clone() {
            if let Err(fault) = self.case(case(root)) {
                let root_matters =
                    root > 0 || (roots.skip(1)).any(|other| self.case(case(other)).is_ok());
                return Err(case(root).error(fault, root_matters));
            }
        }
        Ok(())
    }

    /// Checks one case, and gives the result in each chunk.
    fn case(&mut self, case: Case<'_>) -> Result<Vec<Outcome>, Fault> {
        if case.layout.ranks() > SAMPLED_UP_TO
            && Script::estimate(case).is_ok_and(|moved| moved > MAX_MOVED)
        {
            fault!(
                case.program.site,
                "a pass moves over {MAX_MOVED} chunks, which is more than can be checked"
            );
        }
        let script = Script::unroll(case)?;
        self.moved += script.chunks_moved();
        let pass = Pass::connect(&script, case.program.collective.permutes())?;
        let order = pass.order(SLOTS / DEEP_CHUNK_SLOTS).or_else(|_| {
            self.report.deep_chunks = false;
            pass.order(SLOTS)
        })?;
        let results = run::results(case, &pass, &order, &mut self.values)?;
        let collective = case.program.collective;
        if !collective.permutes() && !case.program.out_of_place_only {
            // With no hazard in place, every read sees what it saw out of place, so the results are the same.
            run::hazards(case, &pass, &order, Placement::InPlace).map_err(|fault| Fault {
                message: format!(
                    "in place, {}; if that is meant, mark it `out_of_place_only`",
                    fault.message
                ),
                ..fault
            })?;
        }
        if self.report.uncodable.is_none() {
            self.report.uncodable = codec::encodings(case, &pass, &order).err();
        }
        if collective.reduces() {
            self.judge_order(&results, case.layout.ranks());
            self.report.reproducible &= !case.program.needs().switch;
        }
        if collective.reduces() && case.program.exact_only {
            // The results are those of one rank, and the others' may differ.
            self.report = Report {
                reproducible: false,
                in_rank_order: false,
                rounds_once: false,
                unbalanced: u32::MAX,
                ..self.report
            };
        }
        Ok(results)
    }

    fn judge_order(&mut self, results: &[Outcome], ranks: usize) {
        for alike in results.chunk_by(|a, b| a.rows == b.rows) {
            let rows = &alike[0].rows;
            let (rank_order, balanced) = (self.values.rank_order(rows), self.values.balanced(rows));
            for value in alike.iter().filter_map(|outcome| outcome.value) {
                let form = self.values.form(value);
                self.report.reproducible &=
                    *self.common_forms.entry(rows.clone()).or_insert(form) == form;
                self.report.in_rank_order &= Some(form) == rank_order;
                self.report.unbalanced |= if Some(form) == balanced {
                    0
                } else {
                    bit_of(ranks)
                };
                self.report.rounds_once &= self.values.rounds_once(value);
            }
        }
    }
}

//! What the `collective` attribute makes of a function.

use std::fmt;

use roundel_device::arch::cpu::Role;
use roundel_device::schedule::{self, Schedule};
use roundel_dsl::ir::{self, Collective, Program};
use roundel_dsl::{Needs, Report};

use super::Position;
use crate::{Error, ErrorKind, Ptx, Result, Summation};

// The checker proves its properties for the FIFO and the limits that kernels really have.
const _: () = assert!(
    ir::SLOTS as u64 == roundel_device::wire::SLOTS
        && ir::MAX_FAN == schedule::MAX_FAN
        && ir::MAX_ROLES == schedule::MAX_ROLES
);

/// Filled in by the macro.
#[allow(missing_docs, reason = "hidden from the documentation")]
pub struct Definition {
    pub name: &'static str,
    pub collective: Collective,
    /// The `Program`, in postcard's encoding.
    pub ir: &'static [u8],
    pub hash: u64,
    pub rust: &'static str,
    pub report: Report,
    pub needs: Needs,
    pub on_request: bool,
    /// Without it, the IR is interpreted.
    pub record: Option<fn(&Position<'_>, u32) -> Vec<Role>>,
    pub ptx: Ptx,
}

impl Definition {
    /// Its public face.
    ///
    /// # Safety
    ///
    /// The IR has passed the checker, and every other field was generated from it.
    pub const unsafe fn algorithm(&'static self) -> Algorithm {
        Algorithm(self)
    }
}

/// The CPU's form of a generated schedule.
pub fn record<S: Schedule>(at: &Position<'_>, chunks: u32) -> Vec<Role> {
    Role::record::<S>(at, chunks)
}

/// An algorithm that no macro made. It lives as long as the process.
///
/// # Safety
///
/// The report is the checker's on this program, and the PTX was compiled from it for this release's kernels.
pub unsafe fn interpreted(
    program: &Program,
    report: Report,
    on_request: bool,
    ptx: Ptx,
) -> Result<Algorithm> {
    let ir = postcard::to_stdvec(program)
        .map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?;
    Ok(Algorithm(Box::leak(Box::new(Definition {
        name: program.name.clone().leak(),
        collective: program.collective,
        ir: ir.leak(),
        hash: program.hash(),
        rust: "",
        report,
        needs: program.needs(),
        on_request,
        record: None,
        ptx,
    }))))
}

/// A collective that has passed the checker.
#[derive(Clone, Copy)]
pub struct Algorithm(pub(crate) &'static Definition);

/// A stage on the way from source to PTX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage<'a> {
    /// The IR.
    Ir,
    /// The generated Rust kernels.
    Rust,
    /// The PTX for a target, such as `sm_90`.
    Ptx(&'a str),
}

impl Algorithm {
    /// The name by which a call forces it.
    pub const fn name(self) -> &'static str {
        self.0.name
    }

    /// What it promises.
    pub const fn collective(self) -> Collective {
        self.0.collective
    }

    /// Whether its order of reduction depends on the number of ranks alone.
    pub const fn is_reproducible(self) -> bool {
        self.0.report.reproducible
    }

    /// Whether it combines floats as a summation asks, with any number of ranks. [`Summation::Reproducible`] asks for rank order, which is
    /// more than [`Self::is_reproducible`].
    pub fn serves(self, summation: Summation) -> bool {
        super::summation::unmet_by(summation, self.0.report, None).is_none()
    }

    /// Whether the checker has found that it can carry a [codec](crate::Call::codec).
    pub const fn carries_codecs(self) -> bool {
        self.0.report.uncodable.is_none()
    }

    /// Whether it runs only if it is forced, or if a call's summation needs what it offers.
    pub const fn is_on_request(self) -> bool {
        self.0.on_request
    }

    /// Its kernels.
    pub const fn ptx(self) -> Ptx {
        self.0.ptx
    }

    /// The text of a stage, for a snapshot test. It is the same on every machine with the same compiler.
    pub fn snapshot(self, stage: Stage<'_>) -> Result<String> {
        match stage {
            Stage::Ir => Ok(self.program()?.to_string()),
            Stage::Rust => Ok(self.0.rust.to_owned()),
            Stage::Ptx(target) => self.ptx().text(target),
        }
    }

    /// What a rank does in a pass of so many chunks, on a layout for which it has been checked.
    pub(crate) fn roles(self, at: &Position<'_>, chunks: u32) -> Vec<Role> {
        match self.0.record {
            Some(record) => record(at, chunks),
            None => self.interpret(at, chunks),
        }
    }

    fn interpret(self, at: &Position<'_>, chunks: u32) -> Vec<Role> {
        let program = self.program().expect("registering it has read its IR");
        let (mut roles, mut count) = (Vec::new(), 1);
        while roles.len() < count {
            let place = [at.rank, at.root, roles.len()];
            roles.push(Role::of(at, chunks, |recorder| {
                let issued = program.interpret(at.layout, place, recorder);
                count = issued.expect("the checker has evaluated the same pass");
            }));
        }
        roles
    }

    pub(crate) fn program(self) -> Result<Program> {
        postcard::from_bytes(self.0.ir).map_err(|error| {
            Error::new(
                ErrorKind::Internal,
                format!("the IR of {self} is damaged: {error}"),
            )
        })
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} `{}`", self.collective(), self.name())
    }
}

impl fmt::Debug for Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Algorithm({self})")
    }
}

#[cfg(test)]
mod tests {
    use roundel_dsl::{Layout, Shape, TreeSide};

    use super::*;

    #[test]
    fn the_interpreter_issues_what_generated_code_does() {
        let layouts = [
            Layout::single_node(2, TreeSide::A),
            Layout::single_node(4, TreeSide::A),
            Layout::new(&[0, 0, 0, 1, 1, 1], &[2, 0, 1, 5, 4, 3], TreeSide::B),
        ];
        for algorithm in crate::collectives::every() {
            let program = algorithm.program().unwrap();
            let suits = |layout: &&Layout| {
                program.admits(layout).is_ok()
                    && (program.shape != Shape::Pair || layout.ranks() == 2)
            };
            assert!(layouts.iter().any(|layout| suits(&layout)), "{algorithm}");
            for layout in layouts.iter().filter(suits) {
                for rank in 0..layout.ranks() {
                    let at = Position {
                        layout,
                        rank,
                        root: 1,
                    };
                    let (generated, found) =
                        (algorithm.roles(&at, 12), algorithm.interpret(&at, 12));
                    assert_eq!(
                        format!("{found:?}"),
                        format!("{generated:?}"),
                        "{algorithm}, rank {rank}"
                    );
                }
            }
        }
    }
}

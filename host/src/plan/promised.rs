//! Calls that only the registry can make sense of: custom collectives, an all-to-all that has an algorithm, and an
//! uneven all-gather within a node.

use super::Registry;
use crate::call::element::Reduction;
use crate::call::request::Caller;
use crate::call::{Force, Operation, request};
use crate::{Call, Collective, Error, Result};

impl Registry {
    /// Rewrites one of those, and returns `None` for any other call.
    #[inline(always)]
    pub(crate) fn recast<'a>(
        &self,
        call: &Call<'a>,
        caller: Caller,
    ) -> Result<Option<Vec<Call<'a>>>> {
        match call.operation {
            Operation::Promised {
                collective,
                blocks: None,
            } => self.count_blocks(call, collective, caller).map(Some),
            Operation::AllToAll { counts: None } if self.has_all_to_all(call.force) => {
                let whole = Operation::Promised {
                    collective: Collective::AllToAll,
                    blocks: Some(caller.ranks),
                };
                Ok(Some(vec![
                    call.recast(whole, [call.buffers.input, call.buffers.output]),
                ]))
            }
            // Sends all run at once. Across nodes they would carry each part to a node many times.
            Operation::Uneven {
                collective: collective @ Collective::AllGather,
                counts,
            } if self.topology(collective).layout(0).nodes() == 1
                && call.force.algorithm.is_none()
                && !request::are_equal(counts) =>
            {
                let buffers = [call.buffers.input, call.buffers.output];
                Ok(Some(vec![
                    call.recast(Operation::AllGatherBySends { counts }, buffers),
                ]))
            }
            _ => Ok(None),
        }
    }

    /// Whether an all-to-all of equal parts runs as a collective. By default it is sends and receives, which also
    /// match those of a rank that gives counts.
    pub(crate) fn has_all_to_all(&self, force: Force<'_>) -> bool {
        let collective = Collective::AllToAll;
        match force.algorithm {
            Some(name) => {
                self.position(collective, name).is_some()
                    && self.position(Collective::SendRecv, name).is_none()
            }
            None => self.prefers_all_to_all,
        }
    }

    #[cold]
    fn count_blocks<'a>(
        &self,
        call: &Call<'a>,
        collective: Collective,
        caller: Caller,
    ) -> Result<Vec<Call<'a>>> {
        let index = self.find(collective, call.force.algorithm.unwrap_or_default())?;
        let (program, layout) = (self.program(index), self.topology(collective).layout(0));
        let refusal = |why: &dyn std::fmt::Display| {
            Error::invalid(format!("cannot run {}: {why}", self.algorithm(index)))
        };
        if call.reduction == Reduction::Avg {
            return Err(refusal(
                &"its blocks need not combine equally many inputs, so it has no average",
            ));
        }
        program.admits(layout).map_err(|unmet| refusal(&unmet))?;
        let blocks = program.blocks(layout).map_err(|error| refusal(&error))?;
        let (input, output) = (call.buffers.input, call.buffers.output);
        let with = |blocks, buffers| {
            call.recast(
                Operation::Promised {
                    collective,
                    blocks: Some(blocks),
                },
                buffers,
            )
        };
        let whole = with(blocks, [input, output]);
        if caller.ranks > 1 {
            return Ok(vec![whole]);
        }
        // A lone rank runs no schedule. It copies each block that is promised one.
        request::split(&whole, caller, |_| Ok(()))?;
        let (len, mut copies) = (input.size() / blocks, Vec::new());
        for (block, sources) in program
            .sources(layout, 0)
            .map_err(|error| refusal(&error))?
            .iter()
            .enumerate()
        {
            match sources[..] {
                [] => {}
                [[_, source]] => {
                    let parts = [input.part(source * len, len), output.part(block * len, len)];
                    copies.push(with(1, parts.map(Option::unwrap_or_default)));
                }
                _ => return Err(refusal(&"one rank alone cannot combine its own blocks")),
            }
        }
        Ok(copies)
    }
}

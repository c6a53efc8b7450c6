//! Gives a rank's roles the weights of an average, which only a whole pass of all ranks can show.

use roundel_device::arch::cpu::Role;
use roundel_device::mean::Weight;
use roundel_dsl::script::Script;

use super::{Plan, Registry};
use crate::{Error, ErrorKind, Result};

/// For each of a rank's roles that has a primitive, [how many inputs](roundel_dsl::script::Script::counts) each
/// operand holds.
pub(super) type Counts = Vec<Vec<u16>>;

impl Registry {
    /// Weighs the roles that a rank has on one channel of a plan.
    pub(crate) fn weigh<'a>(
        &mut self,
        plan: &Plan,
        [rank, root]: [usize; 2],
        channel: u32,
        roles: impl Iterator<Item = &'a mut Role>,
    ) -> Result<()> {
        let algorithm = plan.algorithm;
        let key = (algorithm.0.hash, root, self.first_alike(algorithm, channel));
        if !self.counts.contains_key(&key) {
            let script = self.script(algorithm, root, channel, Script::for_counts)?;
            let counts = script.counts(rank).ok_or_else(|| {
                Error::invalid(format!(
                    "{algorithm} cannot average f16, bf16 or fp8, since nodes send the network unequally many inputs"
                ))
            })?;
            self.counts.insert(key, counts);
        }
        let ranks = self.topology(algorithm.collective()).ranks() as u32;
        let rounds_once = (self.with_hash(algorithm.0.hash))
            .is_some_and(|index| self.report(index, root).rounds_once);
        let weight = |count, before| match rounds_once {
            true => Weight::in_wide_sum(before, ranks),
            false => Weight::in_mean(count, before),
        };
        let mut counts = self.counts[&key].iter();
        let weighed = (roles.filter(|role| !role.is_empty()))
            .try_for_each(|role| role.weigh(counts.next()?, weight));
        weighed.filter(|()| counts.next().is_none()).ok_or_else(|| {
            let message = format!("the kernels of {algorithm} do not match its IR");
            Error::new(ErrorKind::Internal, message)
        })
    }
}

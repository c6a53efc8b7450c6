//! What settings ask of the planner, for the calls that force nothing.

use roundel_settings::List;
use roundel_transports::warn_once;

use super::{Problem, Registry};
use crate::{Algorithm, Collective, Error, Protocol, Result};

/// Algorithms that only NCCL has. Clusters' environments name them.
const FOREIGN: [&str; 2] = ["collnet", "pat"];
/// A channel with less only adds latency.
const LEAST_SHARE: u64 = 4 << 10;

impl Registry {
    pub(super) fn prefers(&self, algorithm: Algorithm) -> bool {
        (self.preferred.iter()).any(|own| own.0.hash == algorithm.0.hash)
    }

    /// Whether it is preferred, or in a list that is for its collective alone.
    pub(crate) fn is_named(&self, algorithm: Algorithm) -> bool {
        let list = self
            .options
            .algorithms
            .list_for(algorithm.collective().name());
        self.prefers(algorithm)
            || list.is_some_and(|list| {
                list.collective.is_some() && !list.excludes && list.has(algorithm.name())
            })
    }

    pub(super) fn allows(&self, protocol: Protocol, problem: &Problem) -> bool {
        match problem.protocol {
            Some(forced) => forced == protocol,
            // A codec decides the result, and a list only the speed.
            None if matches!(problem.folding, super::Folding::Coded) => true,
            None => (self.options.protocols.list_for(problem.collective.name()))
                .is_none_or(|list| list.allows(protocol.name())),
        }
    }

    /// The planner's choice of channels, brought within bounds.
    pub(super) fn bound_channels(&self, chosen: u64, problem: &Problem) -> u64 {
        let fewest = match problem.collective {
            Collective::SendRecv => 1,
            _ => (problem.block_len / LEAST_SHARE).min(*self.options.channels.start()),
        };
        chosen.max(fewest).min(*self.options.channels.end())
    }

    /// The selections that bear on a call, for an error.
    pub(super) fn blame(&self, collective: Collective) -> String {
        let selections = [
            ("ROUNDEL_ALGO or NCCL_ALGO", &self.options.algorithms),
            ("ROUNDEL_PROTO or NCCL_PROTO", &self.options.protocols),
        ];
        let bearing = selections
            .iter()
            .filter(|(_, selection)| selection.list_for(collective.name()).is_some());
        bearing
            .map(|(names, _)| format!("; {names} narrows the choice"))
            .collect()
    }

    /// Serving frameworks ask for `tree` alone to get sums that do not depend on the batch within a node. They leave
    /// reduce-scatter free, since NCCL has only a ring for it there.
    pub(super) fn fixes_order(&self, collective: Collective) -> bool {
        let list = |of: Collective| self.options.algorithms.list_for(of.name());
        let is_tree = |list: &List| {
            (self.all()).all(|known| list.allows(known.name()) == (known.name() == "tree"))
        };
        collective == Collective::ReduceScatter
            && list(Collective::AllReduce).is_some_and(is_tree)
            && list(collective).is_none_or(is_tree)
            && self
                .preferred
                .iter()
                .all(|own| own.collective() != collective)
            && self.topology(collective).layout(0).nodes() == 1
    }

    /// The list that narrows a collective's algorithms. Its names are checked only now, since one may be registered late.
    pub(super) fn selected(&self, problem: &Problem) -> Result<Option<List>> {
        let (selection, collective) = (&self.options.algorithms, problem.collective);
        let mut known = Vec::from_iter(self.all().map(Algorithm::name));
        known.sort_unstable();
        known.dedup();
        if let Some(name) = selection.stranger(&[&known[..], &FOREIGN].concat()) {
            return Err(Error::invalid(format!(
                "ROUNDEL_ALGO or NCCL_ALGO names `{name}`, but the algorithms are {}",
                known.join(", ")
            )));
        }
        let Some(list) = selection.list_for(collective.name()) else {
            return Ok(None);
        };
        // Clusters' environments name the algorithms of their switches, for every job and every call.
        let hubs = problem.links.hubs;
        let is_here = |known: &Algorithm| {
            !known.0.needs.hub() || self.usable(hubs).any(|own| own.0.hash == known.0.hash)
        };
        let mut named = Vec::from_iter(
            self.all()
                .filter(|known| list.has(known.name()))
                .filter(is_here),
        );
        if named.is_empty() && !list.excludes {
            warn_once(
                "a list in ROUNDEL_ALGO or NCCL_ALGO names only algorithms that Roundel lacks or this job cannot use, and is ignored",
            );
            return Ok(None);
        }
        named.retain(|known| hubs.lack(known.0.needs, problem.folding).is_none());
        let is_about_others = named.is_empty() && !list.excludes
            || list.collective.is_none()
                && named.iter().all(|known| known.collective() != collective);
        Ok((!is_about_others).then(|| list.clone()))
    }
}

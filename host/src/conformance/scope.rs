//! What of a suite one communicator can run.

use super::{Report, Suite};
use crate::rig::Rig;
use crate::{DataType, Protocol, Transport};

#[derive(Clone, Debug)]
pub(super) struct Scope {
    pub protocols: Vec<Protocol>,
    pub data_types: Vec<DataType>,
    pub most_channels: usize,
    pub is_on_gpus: bool,
}

impl Scope {
    /// Notes in the report what the GPUs rule out, apart from what a forced transport does.
    pub fn new(
        suite: &Suite,
        rig: &Rig<'_>,
        forced: Option<Transport>,
        report: &mut Report,
    ) -> Self {
        let (collective, fleet) = (suite.algorithm.collective(), rig.fleet());
        let mut scope = Self {
            protocols: suite.protocols.clone(),
            data_types: suite.data_types.clone(),
            most_channels: fleet.map_or(usize::MAX, |fleet| {
                fleet.all.most_channels(collective) as usize
            }),
            is_on_gpus: fleet.is_some(),
        };
        let Some(fleet) = fleet else {
            return scope;
        };
        scope
            .protocols
            .retain(|&protocol| fleet.all.allows(protocol));
        if scope.protocols != suite.protocols && forced != Some(Transport::Shm) {
            report.left_out.insert("LL128");
        }
        if collective.reduces() && !fleet.has_fp8 {
            (scope.data_types)
                .retain(|known| !matches!(known, DataType::F8E4M3 | DataType::F8E5M2));
        }
        if scope.data_types != suite.data_types {
            report.left_out.insert("fp8");
        }
        if scope.data_types.is_empty() {
            scope.protocols.clear();
        }
        scope
    }
}

//! New communicators from the ranks of an old one.

use roundel_transports::Notice;

use crate::rig::Rig;
use crate::{AnyCommunicator, Communicator, Error, Op, Result, UniqueId, cuda};

impl Communicator {
    /// Makes a communicator of the ranks that give the same `color`, ordered by `key` and then by their rank here.
    /// A rank with no colour gets none.
    ///
    /// It is a collective, and waits for the others, so each rank needs its own thread. The new communicator has
    /// this one's [`Config`](crate::Config) but not its registered algorithms, and either may outlive the other.
    pub fn split(&self, color: Option<usize>, key: usize) -> Result<Option<Self>> {
        split(self, color, key, |id, rank, ranks| {
            self.config.init_rank(id, rank, ranks)
        })
    }
}

impl cuda::Communicator {
    /// As [`Communicator::split`], in the same context. It waits for the rank's earlier calls.
    pub fn split(&self, color: Option<usize>, key: usize) -> Result<Option<Self>> {
        split(self, color, key, |id, rank, ranks| {
            self.config.init_rank_cuda(self.context(), id, rank, ranks)
        })
    }
}

fn split<C: AnyCommunicator>(
    parent: &C,
    color: Option<usize>,
    key: usize,
    join: impl FnOnce(&UniqueId, usize, usize) -> Result<C>,
) -> Result<Option<C>> {
    let (rig, parent) = (Rig::new(parent)?, parent.either());
    // Each row has one writer and is zero elsewhere, so the maximum gathers them.
    let mut wishes = vec![[0; 3]; rig.ranks];
    wishes[rig.rank] = color.map_or([0; 3], |color| [1, color as u64, key as u64]);
    rig.agree(wishes.as_flattened_mut(), Op::Max)?;

    let mut order = Vec::from_iter((0..rig.ranks).filter(|&rank| wishes[rank][0] == 1));
    order.sort_by_key(|&rank| wishes[rank]);
    let families = Vec::from_iter(order.chunk_by(|&a, &b| wishes[a][1] == wishes[b][1]));
    let place = families.iter().enumerate().find_map(|(index, family)| {
        Some((index, family.iter().position(|&rank| rank == rig.rank)?))
    });

    let (mut notices, mut _directory) = (vec![Notice::default(); families.len()], None);
    if let Some((index, 0)) = place {
        (notices[index], _directory) = parent.with_endpoint(|endpoint| {
            // The others are about to wait for this rank.
            (endpoint.found_child(families[index]))
                .map_err(|fault| Error::from_fault(endpoint.handle().fail(fault)))
        })?;
    }
    rig.agree(notices.as_flattened_mut(), Op::Max)?;
    drop(rig);

    let Some((index, rank)) = place else {
        return Ok(None);
    };
    let id = parent.with_endpoint(|endpoint| endpoint.child_id(&notices[index]));
    join(
        &UniqueId(id.map_err(Error::from_fault)?),
        rank,
        families[index].len(),
    )
    .map(Some)
}

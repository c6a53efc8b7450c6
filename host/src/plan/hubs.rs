//! The network's reducers and the nodes' switches: whether a call can use them, and how they bound its plan.

use roundel_device::element::Fold;
use roundel_dsl::Needs;

use super::Key;
use crate::DataType;
use crate::call::element::Reduction;

/// Every rank has a copy of two FIFOs for each rank of its node on each channel, so both are kept small.
pub(crate) const SWITCH_CHANNELS: u32 = 16;
const SWITCH_SLOT_LEN: u32 = 64 << 10;

/// The slots of the switch, where those of Simple are so long.
pub(crate) fn switch_slot_len(simple: u32) -> u32 {
    simple.min(SWITCH_SLOT_LEN)
}

/// What a communicator has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Hubs {
    pub reducers: usize,
    pub has_switch: bool,
}

/// What a call does with the elements that meet.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Folding {
    Nothing,
    BuiltIn(DataType, Fold),
    Mean,
    /// A sum or an average, through a codec.
    Coded,
    Custom,
}

impl Folding {
    /// Whether its order cannot change the bits.
    pub(crate) fn is_exact(self) -> bool {
        match self {
            Self::Nothing => true,
            Self::BuiltIn(data_type, fold) => {
                !data_type.is_float() || matches!(fold, Fold::Min | Fold::Max)
            }
            Self::Mean | Self::Coded | Self::Custom => false,
        }
    }

    pub(crate) fn of(key: &Key) -> Self {
        match key.reduction {
            Reduction::None => Self::Nothing,
            _ if key.stages.codec.is_some() => Self::Coded,
            Reduction::Custom => Self::Custom,
            Reduction::Avg if key.data_type.is_narrow_float() => Self::Mean,
            _ => Self::BuiltIn(key.data_type, key.arithmetic(1).fold),
        }
    }
}

impl Hubs {
    /// Why an algorithm with these needs cannot run such a call, if it cannot.
    pub(crate) fn lack(self, needs: Needs, folding: Folding) -> Option<&'static str> {
        Some(match folding {
            _ if needs.switch && !self.has_switch => {
                "it needs ROUNDEL_NVLS, and on every node several ranks whose GPUs share a switch"
            }
            _ if needs.network && self.reducers == 0 => "it needs ROUNDEL_REDUCERS",
            _ if needs.exactness && !folding.is_exact() => {
                "it is `exact_only`, and so runs only integers, min and max"
            }
            Folding::Custom if needs.hub() => {
                "the network and the switch cannot run a user's function"
            }
            Folding::Mean if needs.pairwise => {
                "it is `pairwise`, and so cannot keep a running mean of f16, bf16 or fp8"
            }
            Folding::Mean if needs.switch => {
                "the switch can only sum, and f16, bf16 and fp8 cannot hold every sum"
            }
            Folding::BuiltIn(data_type, fold) if needs.switch && !fold.is_in_switch(data_type) => {
                "the switch has no such reduction of this type"
            }
            _ => return None,
        })
    }

    /// The most groups that one reducer serves, when so many rails each use so many channels.
    pub(crate) fn busiest_reducer(self, rails: u32, channels: u32) -> f64 {
        let reducers = self.reducers.max(1) as u32;
        // Channel `c` of rail `r` has reducer `(c + r) % reducers`, so whole rounds of either spread evenly.
        let (odd_rails, odd_channels) = (rails % reducers, channels % reducers);
        let even = (rails * channels - odd_rails * odd_channels) / reducers;
        f64::from(even + odd_rails.min(odd_channels))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_busiest_reducer_is_found_without_counting() {
        for (reducers, rails, channels) in (0..512).map(|n| (1 + n / 64, 1 + n / 8 % 8, 1 + n % 8))
        {
            let groups = |reducer| {
                (0..rails * channels)
                    .filter(|n| (n / rails + n % rails) % reducers == reducer)
                    .count()
            };
            let hubs = Hubs {
                reducers: reducers as usize,
                has_switch: false,
            };
            assert_eq!(
                hubs.busiest_reducer(rails, channels),
                (0..reducers).map(groups).max().unwrap() as f64
            );
        }
    }
}

//! The requests of calls that have run before, so that a repeated call is not validated, split and looked up again.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use roundel_device::arch::cpu::registration::Span;
use rustc_hash::FxHashMap;

use crate::Call;
use crate::call::{Buffers, Force, Operation};

/// All that decides whether a call is valid and how it splits. Only its addresses, factor and stream are left out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CallKey {
    /// The lowest five bytes hold the small fields, and the next two the root or the peer.
    kind: u64,
    input_len: usize,
    output_len: usize,
}

impl CallKey {
    /// Returns `None` for a call with more to it than these words hold, and for a send between `rank` and itself.
    #[inline(always)]
    pub(super) fn of(call: &Call<'_>, rank: usize) -> Option<Self> {
        // The patterns are exhaustive, so that a new field cannot be overlooked.
        let Call {
            operation,
            buffers:
                Buffers {
                    input,
                    output,
                    in_place,
                    data_type,
                },
            reduction,
            summation,
            custom: None,
            attached: None,
            force:
                Force {
                    algorithm: None,
                    protocol: None,
                    channels: None,
                },
            factor: _,
            stream: _,
            borrow: _,
        } = call
        else {
            return None;
        };
        let (operation, root) = match *operation {
            Operation::Send { peer } if peer != rank => (0, peer),
            Operation::Recv { peer } if peer != rank => (1, peer),
            Operation::AllToAll { counts: None } => (2, 0),
            Operation::Gather { root, counts: None } => (3, root),
            Operation::Scatter { root, counts: None } => (4, root),
            Operation::Collective { collective, root } => (5 + collective as u64, root),
            _ => return None,
        };
        let kind = operation
            | (*data_type as u64) << 8
            | (*reduction as u64) << 16
            | summation.map_or(0, |summation| 1 + summation as u64) << 24
            | u64::from(*in_place) << 32
            | u64::from(u16::try_from(root).ok()?) << 40;
        Some(Self {
            kind,
            input_len: input.size(),
            output_len: output.size(),
        })
    }
}

impl Hash for CallKey {
    /// The root goes to the low bits, since the hasher's multiplication carries a bit only upwards.
    #[inline(always)]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.kind.rotate_right(40));
        state.write_usize(self.input_len);
        state.write_usize(self.output_len);
    }
}

/// One request of a call.
#[derive(Clone, Copy)]
pub(super) struct CachedRequest {
    /// Its bound plan, by its index among the engine's.
    pub plan: usize,
    /// The offset and length of its input in the call's, and then of its output.
    places: [(usize, usize); 2],
}

impl CachedRequest {
    /// Returns `None` unless its buffers lie within the call's.
    ///
    /// An own block in place is found in the call's other buffer, which is then the same span.
    pub(super) fn new(plan: usize, [input, output]: [Span; 2], call: &Buffers) -> Option<Self> {
        let place = |part: Span, whole: Span| match part.size() {
            0 => Some((0, 0)),
            len => {
                let offset = part.start().addr().checked_sub(whole.start().addr())?;
                whole.part(offset, len).map(|_| (offset, len))
            }
        };
        let places = [place(input, call.input)?, place(output, call.output)?];
        Some(Self { plan, places })
    }

    /// Its input and output in another call with the same key.
    #[inline(always)]
    pub(super) fn buffers(&self, call: &Buffers) -> [Span; 2] {
        let span = |whole: Span, (offset, len)| match len {
            0 => Span::default(),
            _ => Span::new(whole.start().wrapping_add(offset), len),
        };
        let [input, output] = self.places;
        [span(call.input, input), span(call.output, output)]
    }
}

#[derive(Default)]
pub(super) struct CallCache {
    calls: FxHashMap<CallKey, Range<usize>>,
    requests: Vec<CachedRequest>,
}

impl CallCache {
    #[inline(always)]
    pub(super) fn get(&self, key: CallKey) -> Option<&[CachedRequest]> {
        self.requests.get(self.calls.get(&key)?.clone())
    }

    pub(super) fn insert(&mut self, key: CallKey, requests: &[CachedRequest]) {
        let start = self.requests.len();
        self.requests.extend_from_slice(requests);
        self.calls.insert(key, start..self.requests.len());
    }

    #[inline(always)]
    pub(super) fn request_count(&self) -> usize {
        self.requests.len()
    }
}

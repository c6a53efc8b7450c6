//! What the `codec` attribute makes of a module.

use std::fmt;

use roundel_device::arch::cpu::stage::{MoveCoded, move_coded};
use roundel_device::element::Packing;
use roundel_device::stage::codec::Code;
use roundel_device::stage::float::Float;

use crate::{DataType, Element, Ptx};

/// How a block of values travels, from [`#[codec]`](crate::codec).
#[derive(Clone, Copy)]
pub struct Codec(&'static [CodecVariant; 3]);

impl Codec {
    #[doc(hidden)]
    pub const fn of(variants: &'static [CodecVariant; 3]) -> Self {
        Self(variants)
    }

    /// The module's name.
    pub const fn name(self) -> &'static str {
        self.0[0].name
    }

    /// Its code for GPUs, if it can carry this type.
    pub fn ptx(self, data_type: DataType) -> Option<Ptx> {
        self.variant(data_type).ok().map(|variant| variant.ptx)
    }

    pub(crate) fn variant(self, data_type: DataType) -> Result<&'static CodecVariant, String> {
        super::variant_for(self.0, |variant| variant.data_type, data_type)
            .map_err(|why| format!("{self:?} {why}"))
    }
}

impl fmt::Debug for Codec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0[0].fmt(formatter)
    }
}

/// A codec for one element type. Filled in by the macro.
pub struct CodecVariant {
    pub(crate) name: &'static str,
    pub(crate) hash: u64,
    pub(crate) ptx: Ptx,
    data_type: DataType,
    pub(crate) packing: Packing,
    pub(crate) move_coded: MoveCoded,
    /// The values in a block.
    pub(crate) values: usize,
    /// Replaces a block's values by what its receiver gets, with the bare functions.
    pub(crate) round_trip: fn(&mut [f32]),
}

impl CodecVariant {
    /// That of a module with this hash.
    ///
    /// # Safety
    ///
    /// The PTX was made from `C` and `T`.
    pub const unsafe fn new<C: Code<N>, T: Float + Element, const N: usize>(
        name: &'static str,
        hash: u64,
        ptx: Ptx,
    ) -> Self {
        Self {
            name,
            hash,
            ptx,
            data_type: T::DATA_TYPE,
            packing: Packing {
                shift: size_of::<[T; N]>().ilog2() as u8,
                len: size_of::<C::Block>() as u8,
            },
            move_coded: move_coded::<C, T, N>,
            values: N,
            round_trip: |values| {
                for block in values.as_chunks_mut().0 {
                    *block = C::decode(&C::encode(block));
                }
            },
        }
    }

    /// Tries NaN and each infinity at every place of a block, and says if one arrives as a finite value.
    pub(crate) fn flaw(&self) -> Option<String> {
        let hides = |&(special, place): &(f32, usize)| {
            let mut block = vec![1.0; self.values];
            block[place] = special;
            (self.round_trip)(&mut block);
            block[place].is_finite()
        };
        let mut cases = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY]
            .into_iter()
            .flat_map(|special| (0..self.values).map(move |place| (special, place)));
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| cases.find(hides))) {
            Ok(found) => found.map(|(special, place)| {
                format!("{self:?} would hide an overflow: {special} at place {place} of a block decodes to a finite value")
            }),
            Err(_) => Some(format!("{self:?} panics on a block with NaN or infinity")),
        }
    }
}

impl fmt::Debug for CodecVariant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "codec `{}`", self.name)
    }
}

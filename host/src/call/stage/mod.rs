//! A call's stages: an epilogue that finishes its rows, and a codec for its messages.

pub(crate) mod codec;
pub(crate) mod epilogue;
mod operands;

use self::codec::{Codec, CodecVariant};
use self::epilogue::{Epilogue, EpilogueVariant};
pub use self::operands::Operand;
pub(crate) use self::operands::Operands;
use super::element::Reduction;
use super::{Call, Operation};
use crate::call::untyped::Buffer;
use crate::{Collective, DataType, Element, Error, Result};

/// A GPU numbers columns in 32 bits, and looks a little past a row's end.
const LONGEST_ROW: usize = 1 << 31;

/// What ranks must agree on, and what a plan depends on.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stages {
    pub epilogue: Option<&'static EpilogueVariant>,
    /// The columns in each of its rows.
    pub row_len: usize,
    pub codec: Option<&'static CodecVariant>,
}

impl Stages {
    /// Those for a collective, or why it cannot have them.
    pub(crate) fn with_epilogue(
        self,
        (epilogue, row_len): (Epilogue, usize),
        collective: Option<Collective>,
        data_type: DataType,
    ) -> Result<Self, String> {
        if !matches!(
            collective,
            Some(Collective::AllReduce | Collective::ReduceScatter)
        ) {
            return Err("only an all-reduce or an even reduce-scatter can have an epilogue".into());
        } else if self.epilogue.is_some() {
            return Err("a call can have only one epilogue".into());
        } else if !(1..=LONGEST_ROW).contains(&row_len) {
            return Err(format!(
                "a row has 1 to {LONGEST_ROW} columns, not {row_len}"
            ));
        }
        Ok(Self {
            epilogue: Some(epilogue.variant(data_type)?),
            row_len,
            ..self
        })
    }

    /// The same for a codec.
    pub(crate) fn with_codec(
        self,
        codec: Codec,
        reduction: Reduction,
        collective: Option<Collective>,
        data_type: DataType,
    ) -> Result<Self, String> {
        use Collective::{AllReduce, Reduce, ReduceScatter};
        if !matches!(collective, Some(AllReduce | ReduceScatter | Reduce)) {
            return Err(
                "only an all-reduce, an even reduce-scatter or a reduce can have a codec".into(),
            );
        } else if !matches!(reduction, Reduction::Sum | Reduction::Avg) {
            return Err(format!(
                "a codec carries a sum or an average, not {}",
                reduction.name()
            ));
        }
        Ok(Self {
            codec: Some(codec.variant(data_type)?),
            ..self
        })
    }

    /// A hash of the epilogue with its row's length, and one of the codec. Each is zero for none.
    pub(crate) fn hashes(&self) -> [u64; 2] {
        let with_rows =
            |hash| xxhash_rust::xxh3::xxh3_64_with_seed(&self.row_len.to_le_bytes(), hash);
        [
            self.epilogue.map_or(0, |epilogue| with_rows(epilogue.hash)),
            self.codec.map_or(0, |codec| codec.hash),
        ]
    }

    /// The rows in a result of so many elements, or why those are not whole.
    pub(crate) fn rows_in(&self, count: usize) -> Result<usize, String> {
        match count.is_multiple_of(self.row_len) {
            true => Ok(count / self.row_len),
            false => Err(format!(
                "the result has {count} elements, which is no multiple of a row's {}",
                self.row_len
            )),
        }
    }
}

impl PartialEq for Stages {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let identity = |stages: &Self| {
            let Self {
                epilogue,
                row_len,
                codec,
            } = *stages;
            (
                epilogue.map(std::ptr::from_ref),
                row_len,
                codec.map(std::ptr::from_ref),
            )
        };
        identity(self) == identity(other)
    }
}

impl Eq for Stages {}

fn variant_for<V>(
    variants: &[V],
    type_of: impl Fn(&V) -> DataType,
    data_type: DataType,
) -> Result<&V, String> {
    let found = variants
        .iter()
        .find(|variant| type_of(variant) == data_type);
    found.ok_or_else(|| {
        let known = Vec::from_iter(variants.iter().map(|variant| type_of(variant).name()));
        format!("takes {}, not {}", known.join(" or "), data_type.name())
    })
}

/// What a call has been given. It is boxed, so that other calls stay small.
#[derive(Clone, Debug, Default)]
pub(crate) struct Attached {
    stages: Stages,
    pub operands: Operands,
    /// The first mistake, which is reported when the call runs.
    refusal: Option<String>,
}

impl<'a> Call<'a> {
    /// Has each rank run an epilogue on its result, as rows of `row_len` elements. [`Self::tensor`],
    /// [`Self::tensor_mut`] and [`Self::scalar`] then give its further parameters, and the tensor `output`.
    ///
    /// The call is an all-reduce or a reduce-scatter, whose own output still gets the plain result. All ranks must
    /// give the same epilogue and length.
    pub fn epilogue(self, epilogue: Epilogue, row_len: usize) -> Self {
        let (collective, data_type) = (self.collective(), self.buffers.data_type);
        self.attach(|Attached { stages, .. }| {
            *stages = stages.with_epilogue((epilogue, row_len), collective, data_type)?;
            Ok(())
        })
    }

    /// Gives the epilogue a tensor that it only reads.
    pub fn tensor<T: Element>(self, name: &str, tensor: &'a [T]) -> Self {
        let address = tensor.as_ptr().expose_provenance();
        self.give(name, Operand::of::<T>(address, tensor.len(), false))
    }

    /// Gives the epilogue a tensor that it may write.
    pub fn tensor_mut<T: Element>(self, name: &str, tensor: &'a mut [T]) -> Self {
        let address = tensor.as_mut_ptr().expose_provenance();
        self.give(name, Operand::of::<T>(address, tensor.len(), true))
    }

    /// Gives the epilogue a scalar.
    pub fn scalar(self, name: &str, value: f32) -> Self {
        self.give(name, Operand::Scalar(value))
    }

    /// Has a sum or an average of `f32`, `f16` or `bf16` travel encoded, which loses precision. All ranks must give the same.
    pub fn codec(self, codec: Codec) -> Self {
        let (reduction, collective, data_type) =
            (self.reduction, self.collective(), self.buffers.data_type);
        self.attach(|Attached { stages, .. }| {
            *stages = stages.with_codec(codec, reduction, collective, data_type)?;
            Ok(())
        })
    }

    /// Gives the epilogue an operand, for callers in other languages.
    ///
    /// # Safety
    ///
    /// A tensor meets the terms of [`Self::untyped`] for an output if it is writable, and otherwise for an input.
    #[doc(hidden)]
    pub unsafe fn operand(self, name: &str, operand: Operand) -> Self {
        self.give(name, operand)
    }

    pub(crate) fn give(self, name: &str, operand: Operand) -> Self {
        self.attach(|attached| match attached.stages.epilogue {
            Some(epilogue) => attached.operands.set(epilogue, name, operand),
            None => Err(format!("`{name}` was given before any epilogue")),
        })
    }

    fn collective(&self) -> Option<Collective> {
        match self.operation {
            Operation::Collective { collective, .. } => Some(collective),
            _ => None,
        }
    }

    fn attach(mut self, change: impl FnOnce(&mut Attached) -> Result<(), String>) -> Self {
        let attached = self.attached.get_or_insert_default();
        if attached.refusal.is_none() {
            attached.refusal = change(attached).err();
        }
        self
    }

    /// Its stages, or the mistake in giving them.
    #[inline(always)]
    pub(crate) fn stages(&self) -> Result<Stages> {
        match self.attached.as_deref() {
            None => Ok(Stages::default()),
            Some(Attached {
                refusal: Some(why), ..
            }) => Err(refuse(why)),
            Some(attached) => Ok(attached.stages),
        }
    }
}

#[cold]
pub(crate) fn refuse(why: &str) -> Error {
    Error::invalid(format!("cannot run this call's stages: {why}"))
}

impl Operand {
    pub(crate) fn of<T: Element>(address: usize, count: usize, is_writable: bool) -> Self {
        let len = count * size_of::<T>();
        Self::Tensor {
            buffer: Buffer { address, len },
            data_type: T::DATA_TYPE,
            is_writable,
        }
    }
}

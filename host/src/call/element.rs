//! The types that collectives carry, and the operations that reduce them.

use roundel_device::element::{Arithmetic, DataType, Fold, Packing};

use super::custom::{Custom, to_bits};
use crate::CustomOp;

/// One of NCCL's twelve element types, or a struct that a [`#[reduction]`](crate::reduction) combines.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The type, as a value. A struct travels as a type of its size.
    const DATA_TYPE: DataType;
}

pub(crate) mod sealed {
    /// Only this crate and its macros implement it.
    ///
    /// # Safety
    ///
    /// The type's [`DATA_TYPE`](super::Element::DATA_TYPE) has its size, by which calls measure its buffers.
    pub unsafe trait Sealed {
        /// Whether it is a user's struct, which has no built-in arithmetic.
        const IS_RECORD: bool = false;
    }
}

macro_rules! elements {
    ($($type:ty => $name:ident),*) => {$(
        // SAFETY: each type is paired with its own name.
        unsafe impl sealed::Sealed for $type {}

        impl Element for $type {
            const DATA_TYPE: DataType = DataType::$name;
        }
    )*};
}

elements!(
    i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64, u64 => U64,
    half::f16 => F16, f32 => F32, f64 => F64, half::bf16 => Bf16, float8::F8E4M3 => F8E4M3, float8::F8E5M2 => F8E5M2
);

/// A reduction, with NCCL's arithmetic. Integers wrap, and floats round after every pairwise
/// operation, unless the [`Summation`](crate::Summation) is wide.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Op<T> {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The greatest; NaN only if all are.
    Max,
    /// The least; NaN only if all are.
    Min,
    /// The mean. Integers divide the sum, toward zero; `f32` and `f64` multiply each input by 1/n first;
    /// narrower floats keep a running mean or a wide sum, and stay within the range of the inputs.
    Avg,
    /// The sum, after each rank has multiplied its input by its own factor.
    PreMulSum(T),
    /// A function of the user's. [`#[reduction]`](crate::reduction) defines a constant for it.
    Custom(CustomOp<T>),
}

/// An [`Op`] without its type or factor: the part that ranks must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "most are the `Op` of their name")]
pub enum Reduction {
    /// The collective only moves data.
    None,
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    PreMulSum,
    /// Sets a barrier apart from the all-reduce that carries it.
    Barrier,
    Custom,
    /// A built-in operation on a user's struct, which is refused.
    Undefined,
}

/// A pre-multiplied sum's factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Factor {
    /// An element, in the low bytes.
    Bits(u64),
    /// The address of an element beside the call's buffers, which is read when the call runs.
    At(usize),
}

impl Factor {
    /// That of any other reduction.
    pub const NONE: Self = Self::Bits(0);
}

impl<T: Element> Op<T> {
    /// The reduction, the factor and the user's function.
    #[inline]
    pub(crate) fn erase(self) -> (Reduction, Factor, Option<Custom>) {
        let plain = |reduction| (reduction, Factor::NONE, None);
        match self {
            Self::Custom(op) => (Reduction::Custom, Factor::NONE, Some(op.0)),
            _ if T::IS_RECORD => plain(Reduction::Undefined),
            Self::Sum => plain(Reduction::Sum),
            Self::Prod => plain(Reduction::Prod),
            Self::Max => plain(Reduction::Max),
            Self::Min => plain(Reduction::Min),
            Self::Avg => plain(Reduction::Avg),
            Self::PreMulSum(factor) => (Reduction::PreMulSum, Factor::Bits(to_bits(factor)), None),
        }
    }
}

impl Reduction {
    /// Those that run, by discriminant.
    pub(crate) const ALL: &[Self] = &[
        Self::None,
        Self::Sum,
        Self::Prod,
        Self::Max,
        Self::Min,
        Self::Avg,
        Self::PreMulSum,
        Self::Barrier,
        Self::Custom,
    ];

    pub(crate) const fn name(self) -> &'static str {
        [
            "none",
            "sum",
            "prod",
            "max",
            "min",
            "avg",
            "mulsum",
            "barrier",
            "custom",
            "undefined",
        ][self as usize]
    }

    /// The arithmetic among `ranks` ranks. A pre-multiplied sum's factor is the caller's to fill in.
    pub(crate) fn arithmetic(self, data_type: DataType, ranks: usize) -> Arithmetic {
        let fold = match self {
            Self::Prod => Fold::Prod,
            Self::Max => Fold::Max,
            Self::Min => Fold::Min,
            _ => Fold::Sum,
        };
        let plain = Arithmetic {
            data_type,
            fold,
            scale: 0,
            divisor: 1,
            scaled: self == Self::PreMulSum,
            is_mean: false,
            packing: Packing::PLAIN,
        };
        match self {
            Self::Avg if ranks > 1 && data_type.is_narrow_float() => Arithmetic {
                is_mean: true,
                ..plain
            },
            Self::Avg if ranks > 1 && data_type.is_float() => Arithmetic {
                scale: match data_type {
                    DataType::F64 => (1.0 / ranks as f64).to_bits(),
                    _ => (1.0 / ranks as f32).to_bits().into(),
                },
                scaled: true,
                ..plain
            },
            // The function sees whole words, and nothing else may treat them as floats.
            Self::Custom => Arithmetic {
                data_type: DataType::U64,
                ..plain
            },
            Self::Avg => Arithmetic {
                divisor: ranks as u32,
                ..plain
            },
            _ => plain,
        }
    }
}

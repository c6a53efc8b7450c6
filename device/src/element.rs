//! Element types, and the operations that fold them.

/// An element type, with NCCL's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are the types'")]
pub enum DataType {
    I8 = 0,
    U8 = 1,
    I32 = 2,
    U32 = 3,
    I64 = 4,
    U64 = 5,
    F16 = 6,
    F32 = 7,
    F64 = 8,
    Bf16 = 9,
    F8E4M3 = 10,
    F8E5M2 = 11,
}

impl DataType {
    /// Every type, in NCCL's order.
    pub const ALL: &[Self] = &[
        Self::I8,
        Self::U8,
        Self::I32,
        Self::U32,
        Self::I64,
        Self::U64,
        Self::F16,
        Self::F32,
        Self::F64,
        Self::Bf16,
        Self::F8E4M3,
        Self::F8E5M2,
    ];

    /// The bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        !matches!(
            self,
            Self::I8 | Self::U8 | Self::I32 | Self::U32 | Self::I64 | Self::U64
        )
    }

    /// Whether it is a floating-point type narrower than `f32`, which a wide fold widens.
    pub const fn is_narrow_float(self) -> bool {
        self.is_float() && self.size() < 4
    }

    /// Its name in nccl-tests.
    pub const fn name(self) -> &'static str {
        match self {
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I32 => "int32",
            Self::U32 => "uint32",
            Self::I64 => "int64",
            Self::U64 => "uint64",
            Self::F16 => "half",
            Self::F32 => "float",
            Self::F64 => "double",
            Self::Bf16 => "bfloat16",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
        }
    }
}

/// How two elements combine, with NCCL's number for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
#[allow(missing_docs, reason = "the names are the operations'")]
pub enum Fold {
    Sum = 0,
    Prod = 1,
    Max = 2,
    Min = 3,
}

impl Fold {
    /// Whether a switch has an instruction for it.
    pub const fn is_in_switch(self, data_type: DataType) -> bool {
        use DataType::{Bf16, F16, F32, F64, I32, I64, U32, U64};
        matches!(
            (self, data_type),
            (
                Self::Sum | Self::Min | Self::Max,
                I32 | U32 | I64 | U64 | F16 | Bf16
            ) | (Self::Sum, F32 | F64)
        )
    }
}

/// All the arithmetic of one call.
///
/// A pre-multiplied sum and an average of `f32` or `f64` scale each input as it is read. An integer average divides
/// the channel's share of the output once all its roles have ended, so no schedule can divide twice or not at all.
/// An average of narrower floats [weighs](crate::mean) each operand of each fold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Arithmetic {
    /// The element type.
    pub data_type: DataType,
    /// How two elements combine.
    pub fold: Fold,
    /// The element, in the low bytes, that multiplies this rank's input if `scaled`. If `is_mean`, on a GPU, it
    /// is the address of the [table of weights](crate::mean).
    pub scale: u64,
    /// What divides an integer output, toward zero; 1 for none.
    pub divisor: u32,
    /// Whether `scale` applies.
    pub scaled: bool,
    /// Whether each fold [weighs](crate::mean) its operands.
    pub is_mean: bool,
    /// How elements travel. With a codec, `scale` is an `f32`.
    pub packing: Packing,
}

/// How many bytes of a slot a piece takes. Only Simple has other than [`Packing::PLAIN`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Packing {
    /// A codec's block stands for two to the power of this many bytes of elements.
    pub shift: u8,
    /// The bytes of that block.
    pub len: u8,
}

impl Packing {
    /// With no codec.
    pub const PLAIN: Self = Self { shift: 0, len: 1 };

    /// The bytes that carry so many of elements.
    #[inline(always)]
    pub const fn on_wire(self, len: u32) -> u32 {
        ((len + (1 << self.shift) - 1) >> self.shift) * self.len as u32
    }

    /// The bytes on the wire for each byte of elements.
    pub fn ratio(self) -> f64 {
        f64::from(self.len) / f64::from(1 << self.shift)
    }
}

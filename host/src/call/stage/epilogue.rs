//! What the `epilogue` attribute makes of a function.

use std::fmt;

use roundel_device::arch::cpu::stage::{FinishRows, finish_rows};
use roundel_device::stage::epilogue::{Extent, Rowwise};

use crate::{DataType, Element, Ptx};

/// A function that runs on each finished row of a reduction, from [`#[epilogue]`](crate::epilogue).
#[derive(Clone, Copy)]
pub struct Epilogue(pub(crate) &'static [EpilogueVariant]);

impl Epilogue {
    #[doc(hidden)]
    pub const fn of(variants: &'static [EpilogueVariant]) -> Self {
        assert!(!variants.is_empty());
        Self(variants)
    }

    /// The function's name.
    pub const fn name(self) -> &'static str {
        self.0[0].name
    }

    /// Its code for GPUs, if it takes a reduction of this type.
    pub fn ptx(self, data_type: DataType) -> Option<Ptx> {
        self.variant(data_type).ok().map(|variant| variant.ptx)
    }

    pub(crate) fn variant(self, data_type: DataType) -> Result<&'static EpilogueVariant, String> {
        let type_of = |variant: &EpilogueVariant| variant.parameters[0].data_type;
        super::variant_for(self.0, type_of, data_type).map_err(|why| format!("{self:?} {why}"))
    }
}

impl fmt::Debug for Epilogue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0[0].fmt(formatter)
    }
}

/// An epilogue for one element type. Filled in by the macro.
pub struct EpilogueVariant {
    pub(crate) name: &'static str,
    pub(crate) hash: u64,
    pub(crate) ptx: Ptx,
    /// The first is the collective's result, and the last the output.
    pub(crate) parameters: &'static [Parameter],
    pub(crate) finish_rows: FinishRows,
}

impl EpilogueVariant {
    /// That of a function with this hash.
    ///
    /// # Safety
    ///
    /// The parameters are the operands that `F` loads and stores, and the PTX was made from it.
    pub const unsafe fn new<F: Rowwise>(
        name: &'static str,
        hash: u64,
        ptx: Ptx,
        parameters: &'static [Parameter],
    ) -> Self {
        Self {
            name,
            hash,
            ptx,
            parameters,
            finish_rows: finish_rows::<F>,
        }
    }
}

impl fmt::Debug for EpilogueVariant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "epilogue `{}`", self.name)
    }
}

/// One of an epilogue's tensors or scalars. Filled in by the macro.
#[derive(Clone, Copy, Debug)]
pub struct Parameter {
    pub(crate) name: &'static str,
    pub(crate) data_type: DataType,
    /// `None` for a scalar.
    pub(crate) extent: Option<Extent>,
    pub(crate) is_written: bool,
    /// That of its element, which for a struct may be less than its size.
    pub(crate) alignment: usize,
}

impl Parameter {
    /// A tensor of `E`s.
    pub const fn tensor<E: Element>(name: &'static str, extent: Extent, is_written: bool) -> Self {
        Self {
            name,
            data_type: E::DATA_TYPE,
            extent: Some(extent),
            alignment: align_of::<E>(),
            is_written,
        }
    }

    /// An `f32`.
    pub const fn scalar(name: &'static str) -> Self {
        Self {
            name,
            data_type: DataType::F32,
            extent: None,
            alignment: 1,
            is_written: false,
        }
    }

    /// Its elements in a call with so many rows; none for a scalar.
    pub(crate) fn count(&self, rows: usize, row_len: usize) -> usize {
        self.extent.map_or(0, |extent| match extent {
            Extent::Whole => rows * row_len,
            Extent::PerColumn => row_len,
            Extent::PerRow => rows,
        })
    }
}

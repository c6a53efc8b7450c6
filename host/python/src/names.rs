//! Types, and other choices that Python gives by name.

use pyo3::intern;
use pyo3::prelude::*;
use roundel::DataType::{self, *};

use crate::error::invalid;

/// As NumPy and PyTorch name them.
const TYPES: [(DataType, &str); 12] = [
    (I8, "int8"),
    (U8, "uint8"),
    (I32, "int32"),
    (U32, "uint32"),
    (I64, "int64"),
    (U64, "uint64"),
    (F16, "float16"),
    (Bf16, "bfloat16"),
    (F32, "float32"),
    (F64, "float64"),
    (F8E4M3, "float8_e4m3fn"),
    (F8E5M2, "float8_e5m2"),
];

/// The choice with this name, in any case.
pub fn find<T: Copy>(
    kind: &str,
    name: &str,
    all: &[T],
    name_of: impl Fn(T) -> &'static str,
) -> PyResult<T> {
    let is_it = |&known: &T| name_of(known).eq_ignore_ascii_case(name.trim());
    all.iter().copied().find(is_it).ok_or_else(|| {
        let known = Vec::from_iter(all.iter().map(|&known| name_of(known))).join(", ");
        invalid(format!("there is no {kind} `{name}`; choose from {known}"))
    })
}

/// A type's name, or an object such as `numpy.float32` or `torch.bfloat16`.
pub fn data_type(given: &Bound<'_, PyAny>) -> PyResult<DataType> {
    let class_name = given.getattr_opt(intern!(given.py(), "__name__"))?;
    let text = class_name.as_ref().unwrap_or(given).str()?;
    let name = text.to_str()?.rsplit('.').next().unwrap_or_default();
    Ok(find("dtype", name, &TYPES, |(_, name)| name)?.0)
}

pub fn type_name(data_type: DataType) -> &'static str {
    let found = TYPES.iter().find(|(known, _)| *known == data_type);
    found.map_or(data_type.name(), |(_, name)| name)
}

/// The type of one of NumPy's kinds, with elements of so many bytes.
pub fn type_of_kind(kind: u8, size: usize) -> Option<DataType> {
    let all: &[DataType] = match kind {
        b'i' => &[I8, I32, I64],
        b'u' => &[U8, U32, U64],
        b'f' => &[F16, F32, F64],
        _ => &[],
    };
    all.iter().copied().find(|known| known.size() == size)
}

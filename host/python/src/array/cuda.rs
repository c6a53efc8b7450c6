//! The CUDA array interface.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use roundel::cuda::cudarc::driver::sys;
use roundel::raw::Buffer;
use roundel_foreign::Place;

use super::{Described, layout};
use crate::error::{invalid, raise};
use crate::names::type_of_kind;

pub(super) fn describe(object: &Bound<'_, PyAny>) -> PyResult<Option<Described>> {
    let Some(interface) = object.getattr_opt(intern!(object.py(), "__cuda_array_interface__"))?
    else {
        return Ok(None);
    };
    let interface = interface.cast_into::<PyDict>()?;
    let optional = |key| Ok::<_, PyErr>(interface.get_item(key)?.filter(|value| !value.is_none()));
    let required = |key| optional(key)?.ok_or_else(|| invalid(format!("it has no `{key}`")));
    if optional("mask")?.is_some() {
        return Err(invalid("it has a mask"));
    }
    let name: String = required("typestr")?.extract()?;
    let size = name.get(2..).and_then(|digits| digits.parse::<u32>().ok());
    let size = size.ok_or_else(|| invalid(format!("`{name}` is no typestr")))? as usize;
    let shape: Vec<i64> = required("shape")?.extract()?;
    let strides = optional("strides")?.map(|strides| strides.extract::<Vec<i64>>());
    let (count, is_contiguous) = layout(&shape, strides.transpose()?.as_deref(), size as i64)?;
    let (address, is_read_only): (usize, bool) = required("data")?.extract()?;
    let is_native = !name.starts_with('>') || size == 1;
    Ok(Some(Described {
        buffer: Buffer {
            address,
            len: count.saturating_mul(size),
        },
        data_type: (type_of_kind(name.as_bytes()[1], size).filter(|_| is_native))
            .ok_or_else(|| format!("the type `{name}`")),
        place: (count > 0).then(|| gpu_of(address)).transpose()?.flatten(),
        is_contiguous,
        is_writable: !is_read_only,
        stream: (optional("stream")?.map(|stream| stream.extract())).transpose()?,
    }))
}

/// The interface does not say, so the driver is asked.
fn gpu_of(address: usize) -> PyResult<Option<Place>> {
    use sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL as ORDINAL;
    roundel::cuda::device_count().map_err(raise)?;
    let mut ordinal = -1_i32;
    // SAFETY: it writes one integer.
    let status =
        unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), ORDINAL, address as u64) };
    match status {
        sys::CUresult::CUDA_ERROR_INVALID_VALUE => {
            Err(invalid(format!("CUDA has no memory at {address:#x}")))
        }
        _ => Ok(usize::try_from(ordinal).ok().map(Place::Gpu)),
    }
}

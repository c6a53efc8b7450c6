//! NumPy's plain arrays, read from their headers. Its buffer protocol builds and compares a format at every call.

use std::ffi::c_int;

use numpy::npyffi::{self, NPY_TYPES};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use roundel::DataType;
use roundel::raw::Buffer;

use super::{Array, buffer};
use crate::names::type_of_kind;

/// Another flag may change what the buffer protocol says, as does the private one that deprecates writing.
const PLAIN_FLAGS: c_int = npyffi::NPY_ARRAY_C_CONTIGUOUS
    | npyffi::NPY_ARRAY_F_CONTIGUOUS
    | npyffi::NPY_ARRAY_OWNDATA
    | npyffi::NPY_ARRAY_ALIGNED
    | npyffi::NPY_ARRAY_WRITEABLE;

/// NumPy's class, unless its version has headers that the `numpy` crate would panic at.
fn import_class(python: Python<'_>) -> Option<Py<PyAny>> {
    let numpy = python.import("numpy").ok()?;
    let version: String = numpy.getattr("__version__").ok()?.extract().ok()?;
    let class = numpy.getattr("ndarray").ok()?.unbind();
    version.starts_with("2.").then_some(class)
}

fn is_ndarray(object: &Bound<'_, PyAny>) -> bool {
    static CLASS: PyOnceLock<Option<Py<PyAny>>> = PyOnceLock::new();
    let (python, class) = (object.py(), object.get_type());
    // A program that has no use for NumPy must not import it.
    if CLASS.get(python).is_none()
        && !(buffer::is_offered(object) && class.name().is_ok_and(|name| name == "ndarray"))
    {
        return false;
    }
    let known = CLASS.get_or_init(python, || import_class(python));
    known.as_ref().is_some_and(|known| known.is(&class))
}

/// Returns `None` for all that is left to the buffer protocol. A reference keeps the array from being resized.
#[inline]
pub(super) fn plain(object: &Bound<'_, PyAny>, viewed_as: Option<DataType>) -> Option<Array> {
    if !is_ndarray(object) {
        return None;
    }
    // SAFETY: its class is NumPy's, and it is alive.
    let (array, data, flags) = unsafe {
        let array = object.cast_unchecked::<PyUntypedArray>();
        let header = &*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr());
        (array, header.data, header.flags)
    };
    let dtype = array.dtype();
    let (kind, size) = (dtype.kind(), dtype.itemsize());
    let is_plain = flags & !PLAIN_FLAGS == 0
        && array.is_c_contiguous()
        && dtype.num() < NPY_TYPES::NPY_NTYPES_LEGACY as c_int
        && matches!(kind, b'i' | b'u' | b'f')
        && dtype.is_native_byteorder() != Some(false);
    let data_type = viewed_as
        .or_else(|| type_of_kind(kind, size))
        .filter(|_| is_plain)?;
    Some(Array {
        buffer: Buffer {
            address: data.expose_provenance(),
            len: array.len() * size,
        },
        data_type,
        is_writable: flags & npyffi::NPY_ARRAY_WRITEABLE != 0,
    })
}

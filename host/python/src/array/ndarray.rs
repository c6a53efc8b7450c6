//! NumPy's plain arrays, read from their headers. By the buffer protocol, NumPy builds a format at every call.

use std::ffi::{c_int, c_long};

use numpy::npyffi;
use numpy::npyffi::NPY_TYPES::{self, *};
use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use roundel::DataType;
use roundel::raw::Buffer;

use super::{Array, buffer};
use crate::names::type_of_kind;

/// Another flag may change what the buffer protocol says, as the private `NPY_ARRAY_WARN_ON_WRITE` does.
const PLAIN_FLAGS: c_int = npyffi::NPY_ARRAY_C_CONTIGUOUS
    | npyffi::NPY_ARRAY_F_CONTIGUOUS
    | npyffi::NPY_ARRAY_OWNDATA
    | npyffi::NPY_ARRAY_ALIGNED
    | npyffi::NPY_ARRAY_WRITEABLE;

/// NumPy's numbers for its integers and floats, with their sizes.
///
/// The crate's `itemsize` would run Python code at its first call, and panic if a signal's handler raised there.
const SIZES: [(NPY_TYPES, usize); 13] = [
    (NPY_FLOAT, 4),
    (NPY_DOUBLE, 8),
    (NPY_HALF, 2),
    (NPY_BYTE, 1),
    (NPY_UBYTE, 1),
    (NPY_SHORT, 2),
    (NPY_USHORT, 2),
    (NPY_INT, 4),
    (NPY_UINT, 4),
    (NPY_LONG, size_of::<c_long>()),
    (NPY_ULONG, size_of::<c_long>()),
    (NPY_LONGLONG, 8),
    (NPY_ULONGLONG, 8),
];

/// NumPy's class, if the program has imported version 2. Another version may lay out its headers otherwise.
fn find_class(python: Python<'_>) -> Option<Py<PyAny>> {
    let modules = python.import("sys").ok()?.getattr("modules").ok()?;
    let numpy = modules.get_item("numpy").ok()?;
    let version: String = numpy.getattr("__version__").ok()?.extract().ok()?;
    let class = numpy.getattr("ndarray").ok()?.unbind();
    version.starts_with("2.").then_some(class)
}

fn is_ndarray(object: &Bound<'_, PyAny>) -> bool {
    static CLASS: PyOnceLock<Option<Py<PyAny>>> = PyOnceLock::new();
    let (python, class) = (object.py(), object.get_type());
    // The answer is kept, so it waits for the first of NumPy's arrays.
    if CLASS.get(python).is_none()
        && !(buffer::is_offered(object) && class.name().is_ok_and(|name| name == "ndarray"))
    {
        return false;
    }
    let known = CLASS.get_or_init(python, || find_class(python));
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
    let &(_, size) = (SIZES.iter()).find(|&&(number, _)| number as c_int == dtype.num())?;
    let is_plain = flags & !PLAIN_FLAGS == 0
        && array.is_c_contiguous()
        && dtype.is_native_byteorder() != Some(false);
    let data_type = viewed_as
        .or_else(|| type_of_kind(dtype.kind(), size))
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

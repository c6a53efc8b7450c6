//! Python's buffer protocol.

use std::ffi::{CStr, c_char};

use pyo3::ffi;
use pyo3::prelude::*;
use roundel::raw::Buffer;
use roundel_foreign::Place;

use super::Described;
use crate::names::type_of_kind;

/// Keeps an array from being resized. PyO3's own refuses those with no shape or strides, such as scalars and ctypes'.
pub struct Export(Box<ffi::Py_buffer>);

// SAFETY: only dropping it touches it, and that takes the GIL.
unsafe impl Send for Export {}
// SAFETY: as above.
unsafe impl Sync for Export {}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: it was filled, and is released once.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}

pub(super) fn is_offered(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive.
    unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
}

pub(super) fn describe(object: &Bound<'_, PyAny>) -> PyResult<(Described, Export)> {
    let mut view = Box::new(ffi::Py_buffer::new());
    // SAFETY: the object is alive, and the view is read only once it has been filled.
    let (format, is_contiguous) = unsafe {
        if ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *view, ffi::PyBUF_RECORDS_RO) != 0 {
            return Err(PyErr::fetch(object.py()));
        }
        let format = (!view.format.is_null()).then(|| CStr::from_ptr(view.format));
        let is_contiguous = ffi::PyBuffer_IsContiguous(&raw const *view, b'C' as c_char) != 0;
        (format.unwrap_or(c"B"), is_contiguous)
    };
    let export = Export(view);
    // Pointers to objects mean nothing to a peer, and overwriting them would crash.
    // The names of a record's fields lie between colons.
    let mut types = format.to_bytes().split(|&byte| byte == b':').step_by(2);
    if types.any(|part| part.contains(&b'O')) {
        return Err(crate::error::invalid("it holds Python objects"));
    }
    let kind = match format.to_bytes() {
        [letter] | [b'@' | b'=' | b'<', letter] => match letter {
            b'b' | b'i' | b'l' | b'q' | b'n' => b'i',
            b'B' | b'c' | b'I' | b'L' | b'Q' | b'N' => b'u',
            b'e' | b'f' | b'd' => b'f',
            _ => 0,
        },
        _ => 0,
    };
    let described = Described {
        buffer: Buffer {
            address: export.0.buf.expose_provenance(),
            len: export.0.len as usize,
        },
        data_type: type_of_kind(kind, export.0.itemsize as usize)
            .ok_or_else(|| format!("the format `{}`", format.to_string_lossy())),
        place: Some(Place::Host),
        is_contiguous,
        is_writable: export.0.readonly == 0,
        stream: None,
    };
    Ok((described, export))
}

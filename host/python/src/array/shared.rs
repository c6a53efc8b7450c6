//! Memory that a node's ranks read and write in place, as an array that other libraries can wrap.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::Mutex;

use pyo3::exceptions::{PyAttributeError, PyBufferError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use roundel::raw::{Buffer, SharedMemory};
use roundel::{DataType, SharedBuffer};
use roundel_foreign::{Place, gpu, lock};

use super::Described;
use crate::blocking::blocking;
use crate::error::{invalid, raise};
use crate::names::{self, type_name};
use crate::options::{self, natural};

enum Memory {
    Host(#[expect(dead_code, reason = "it only owns the memory")] SharedBuffer<u8>),
    Gpu(SharedMemory),
}

#[pyclass(frozen, module = "roundel")]
pub struct SharedArray {
    memory: Mutex<Option<Memory>>,
    buffer: Buffer,
    data_type: DataType,
    place: Place,
    /// The count and the element's size, for a view's shape and stride to point at.
    shape: [ffi::Py_ssize_t; 2],
}

impl SharedArray {
    pub(super) fn describe(&self) -> Described {
        Described {
            buffer: self.buffer,
            data_type: Ok(self.data_type),
            place: Some(self.place),
            is_contiguous: true,
            is_writable: true,
            stream: None,
        }
    }

    /// Its buffer format and NumPy's kind. Those have no bf16 or fp8, which pass as unsigned integers.
    fn format(&self) -> (&'static CStr, char) {
        match self.data_type {
            DataType::I8 => (c"b", 'i'),
            DataType::I32 => (c"i", 'i'),
            DataType::I64 => (c"q", 'i'),
            DataType::U32 => (c"I", 'u'),
            DataType::U64 => (c"Q", 'u'),
            DataType::F16 => (c"e", 'f'),
            DataType::F32 => (c"f", 'f'),
            DataType::F64 => (c"d", 'f'),
            DataType::Bf16 => (c"H", 'u'),
            _ => (c"B", 'u'),
        }
    }
}

#[pymethods]
impl SharedArray {
    #[new]
    #[pyo3(signature = (count, dtype, *, device = None))]
    fn new(
        #[pyo3(from_py_with = natural)] count: usize,
        dtype: &Bound<'_, PyAny>,
        device: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let data_type = names::data_type(dtype)?;
        let place = options::place(device, gpu::current)?;
        let len = (count.checked_mul(data_type.size()))
            .filter(|&len| isize::try_from(len).is_ok())
            .ok_or_else(|| invalid(format!("{count} elements are more than memory can hold")))?;
        let allocate = || match place {
            Place::Host => SharedBuffer::zeroed(len)
                .map(|mut bytes| (Buffer::of(&mut bytes).address, Memory::Host(bytes))),
            Place::Gpu(ordinal) => SharedMemory::new(&gpu::context(ordinal)?, len)
                .map(|memory| (memory.address() as usize, Memory::Gpu(memory))),
        };
        let (address, memory) = blocking(dtype.py(), allocate)?.map_err(raise)?;
        Ok(Self {
            memory: Mutex::new(Some(memory)),
            buffer: Buffer { address, len },
            data_type,
            place,
            shape: [count as isize, data_type.size() as isize],
        })
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        type_name(self.data_type)
    }

    #[getter]
    fn device(&self) -> String {
        options::place_name(self.place)
    }

    fn __len__(&self) -> usize {
        self.shape[0] as usize
    }

    #[getter]
    fn __cuda_array_interface__<'py>(&self, python: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        if self.place == Place::Host {
            return Err(PyAttributeError::new_err("the array is on the CPU"));
        }
        let (interface, [count, size]) = (PyDict::new(python), self.shape);
        let address = if count == 0 { 0 } else { self.buffer.address };
        interface.set_item("version", 3)?;
        interface.set_item("shape", (count,))?;
        interface.set_item("typestr", format!("<{}{size}", self.format().1))?;
        interface.set_item("data", (address, false))?;
        Ok(interface)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let array = this.get();
        if array.place != Place::Host {
            return Err(PyBufferError::new_err("the array is on a GPU"));
        }
        let wants = |flag| flags & flag == flag;
        let shape = |flag, index: usize| match wants(flag) {
            true => (&raw const array.shape[index]).cast_mut(),
            false => null_mut(),
        };
        let (start, len) = (array.buffer.bytes().cast(), array.buffer.len as isize);
        // SAFETY: Python gives a view to fill. That holds the array, and so all that it points at.
        unsafe {
            if ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) != 0 {
                return Err(PyErr::fetch(this.py()));
            }
            (*view).itemsize = array.shape[1];
            (*view).shape = shape(ffi::PyBUF_ND, 0);
            (*view).strides = shape(ffi::PyBUF_STRIDES, 1);
            if wants(ffi::PyBUF_FORMAT) {
                (*view).format = array.format().0.as_ptr().cast_mut();
            }
        }
        Ok(())
    }
}

impl Drop for SharedArray {
    fn drop(&mut self) {
        // Other libraries' kernels may still be using it, and may be waiting for a thread that needs the GIL.
        if let Some(Memory::Gpu(memory)) = lock(&self.memory).take() {
            Python::try_attach(|python| python.detach(|| memory.free()));
        }
    }
}

//! DLPack 1: its table of C functions, which PyTorch offers, and its capsules.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use pyo3::{ffi, intern};
use roundel::DataType;
use roundel::raw::Buffer;
use roundel_foreign::Place;

use super::{Described, layout};
use crate::error::invalid;
use crate::names::type_of_kind;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device: i32,
    axes: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Managed {
    version: [u32; 2],
    manager: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

/// `DLPackExchangeAPI`.
#[repr(C)]
struct Exchange {
    version: [u32; 2],
    older: *const Self,
    allocate: *const c_void,
    export: unsafe extern "C" fn(*mut ffi::PyObject, *mut *mut Managed) -> c_int,
    import: *const c_void,
    view: *const c_void,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

impl Tensor {
    /// # Safety
    ///
    /// It is as DLPack says.
    unsafe fn describe(&self, is_writable: bool) -> PyResult<Described> {
        let axes = |start: *const i64| {
            // SAFETY: the caller's promise.
            (self.axes > 0 && !start.is_null())
                .then(|| unsafe { std::slice::from_raw_parts(start, self.axes as usize) })
        };
        let shape = axes(self.shape).unwrap_or_default();
        let (count, is_contiguous) = layout(shape, axes(self.strides), 1)?;
        // FSDP frees the storage under its parameters, and a wrapper such as DTensor has none.
        if count > 0 && self.data.is_null() {
            return Err(invalid("it has no memory of its own"));
        }
        let bits = usize::from(self.bits) * usize::from(self.lanes);
        let data_type = match (self.code, self.bits, self.lanes) {
            (code @ 0..=2, bits, 1) if bits % 8 == 0 => {
                type_of_kind(b"iuf"[usize::from(code)], usize::from(bits / 8))
            }
            (4, 16, 1) => Some(DataType::Bf16),
            (10, 8, 1) => Some(DataType::F8E4M3),
            (12, 8, 1) => Some(DataType::F8E5M2),
            _ => None,
        };
        let kinds = [
            "int", "uint", "float", "handle", "bfloat", "complex", "bool",
        ];
        let kind = kinds.get(usize::from(self.code));
        Ok(Described {
            buffer: Buffer {
                address: (self.data.expose_provenance()).wrapping_add(self.byte_offset as usize),
                len: count.saturating_mul(bits).div_ceil(8),
            },
            data_type: data_type
                .ok_or_else(|| format!("{}s of {bits} bits", kind.unwrap_or(&"float"))),
            place: match self.device_type {
                CPU | CUDA_HOST => Some(Place::Host),
                CUDA => Some(Place::Gpu(self.device as usize)),
                CUDA_MANAGED => None,
                other => return Err(invalid(format!("it is on DLPack's device type {other}"))),
            },
            is_contiguous,
            is_writable,
            stream: None,
        })
    }
}

/// If PyTorch has freed a storage, its views still lie at their offsets from null.
fn check_storage(object: &Bound<'_, PyAny>, buffer: Buffer) -> PyResult<()> {
    let python = object.py();
    if buffer.len == 0 {
        return Ok(());
    }
    let Some(offset) = object.getattr_opt(intern!(python, "storage_offset"))? else {
        return Ok(());
    };
    if offset.call0()?.is_truthy()? {
        let storage = object.call_method0(intern!(python, "untyped_storage"))?;
        if !(storage.call_method0(intern!(python, "nbytes"))?).is_truthy()? {
            return Err(invalid("it has no memory of its own"));
        }
    }
    Ok(())
}

/// Asks by the table, if the array's class has one. The memory is the array's own.
pub(super) fn exchange(object: &Bound<'_, PyAny>) -> PyResult<Option<Described>> {
    let python = object.py();
    let table = (object.get_type()).getattr_opt(intern!(python, "__dlpack_c_exchange_api__"))?;
    let Some(table) = table.and_then(|table| table.cast_into::<PyCapsule>().ok()) else {
        return Ok(None);
    };
    let table = table.pointer_checked(Some(c"dlpack_exchange_api"))?;
    // PyTorch negates some views by a flag, which the table drops.
    if let Some(is_negated) = object.getattr_opt(intern!(python, "is_neg"))?
        && is_negated.call0()?.is_truthy()?
    {
        return Err(invalid("it is negated only by a flag; use `resolve_neg`"));
    }
    let succeeded = |status| match status {
        0 => Ok(()),
        _ => Err(PyErr::fetch(python)),
    };
    // SAFETY: the capsule's name and the version that starts the table promise its layout and its functions' terms.
    unsafe {
        if table.cast::<u32>().read() != 1 {
            return Ok(None);
        }
        let (table, mut managed) = (table.cast::<Exchange>().as_ref(), null_mut());
        succeeded((table.export)(object.as_ptr(), &raw mut managed))?;
        let flags = (*managed).flags;
        let found = (*managed).tensor.describe(flags & READ_ONLY == 0);
        if let Some(deleter) = (*managed).deleter {
            deleter(managed);
        }
        let mut found = found?;
        check_storage(object, found.buffer)?;
        if let Some(Place::Gpu(ordinal)) = found.place {
            let mut stream = null_mut();
            succeeded((table.current_stream)(
                CUDA,
                ordinal as i32,
                &raw mut stream,
            ))?;
            found.stream = Some(stream.expose_provenance());
        }
        Ok((flags & IS_COPIED == 0).then_some(found))
    }
}

/// Asks by `__dlpack__`, which readies the array for the call's stream and so settles that. The capsule owns the memory.
pub(super) fn export(
    object: &Bound<'_, PyAny>,
    stream: &mut Option<usize>,
) -> PyResult<Option<(Described, Py<PyAny>)>> {
    let python = object.py();
    let Some(method) = object.getattr_opt(intern!(python, "__dlpack__"))? else {
        return Ok(None);
    };
    let device = object.call_method0(intern!(python, "__dlpack_device__"))?;
    let keywords = PyDict::new(python);
    if let (CUDA | CUDA_MANAGED, _) = device.extract::<(i32, i32)>()? {
        // DLPack calls the default stream 1.
        keywords.set_item("stream", (*stream.get_or_insert(0)).max(1))?;
    }
    let newer = keywords.copy()?;
    newer.set_item("max_version", (1, 0))?;
    let capsule = match method.call((), Some(&newer)) {
        Err(error) if error.is_instance_of::<PyTypeError>(python) => {
            method.call((), Some(&keywords))
        }
        other => other,
    };
    let capsule = capsule?.cast_into::<PyCapsule>()?;
    // SAFETY: its name and version promise its layout. It is never renamed, so it frees the tensor when it goes.
    let found = unsafe {
        if capsule.is_valid_checked(Some(c"dltensor")) {
            // That form cannot say whether the array may be written.
            let tensor = capsule.pointer_checked(Some(c"dltensor"))?;
            tensor.cast::<Tensor>().as_ref().describe(false)?
        } else {
            let managed = capsule.pointer_checked(Some(c"dltensor_versioned"))?;
            if managed.cast::<u32>().read() != 1 {
                return Err(invalid("its major version of DLPack is not 1"));
            }
            let Managed { flags, tensor, .. } = managed.cast::<Managed>().as_ref();
            tensor.describe(flags & (READ_ONLY | IS_COPIED) == 0)?
        }
    };
    Ok(Some((found, capsule.into_any().unbind())))
}

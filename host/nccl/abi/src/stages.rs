//! What Roundel's own calls take beside NCCL's arguments: a summation, a codec and an epilogue.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_void};

use roundel::raw::{Buffer, Operand};
use roundel::{Call, Codec, Epilogue, Summation, codecs, epilogues};

use crate::operators;
use crate::status::{Result, invalid, required};

/// `ROUNDEL_SCALAR`'s type.
const SCALAR: c_int = -1;

/// `roundelOperand_t`.
#[repr(C)]
struct GivenOperand {
    name: *const c_char,
    tensor: *mut c_void,
    count: usize,
    data_type: c_int,
    scalar: f32,
}

/// `roundelStages_t`.
#[repr(C)]
pub(crate) struct Stages {
    size: usize,
    summation: *const c_char,
    codec: *const c_char,
    epilogue: *const c_char,
    row_len: usize,
    operands: *const GivenOperand,
    operand_count: usize,
}

/// # Safety
///
/// The pointer is null, or the text ends in a nul and outlives the result.
unsafe fn text<'a>(pointer: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy())
}

/// The first with this name, in any case.
fn find<T: Copy>(
    kind: &str,
    name: &str,
    all: &[&[T]],
    name_of: fn(T) -> &'static str,
) -> Result<T> {
    let all = || all.iter().copied().flatten().copied();
    all()
        .find(|&known| name_of(known).eq_ignore_ascii_case(name))
        .ok_or_else(|| {
            let known = Vec::from_iter(all().map(name_of)).join(", ");
            invalid(format!("there is no {kind} `{name}`; choose from {known}"))
        })
}

/// Gives a call the stages. The library's own hide the built-ins of their names.
///
/// # Safety
///
/// They are as `nccl.h` asks, and so are their tensors.
pub(crate) unsafe fn apply(
    stages: *const Stages,
    mut call: Call<'static>,
) -> Result<Call<'static>> {
    // SAFETY: the caller's promise. The size is read first, and shows that the rest is there.
    unsafe {
        if stages.cast::<usize>().read() != size_of::<Stages>() {
            return Err(invalid(
                "the stages must start as ROUNDEL_STAGES_INITIALIZER",
            ));
        }
        let (stages, (own_epilogues, own_codecs)) = (&*stages, crate::roundel_nccl_stages());
        if let Some(name) = text(stages.summation) {
            call = call.summation(find(
                "summation",
                &name,
                &[Summation::ALL],
                Summation::name,
            )?);
        }
        if let Some(name) = text(stages.codec) {
            call = call.codec(find(
                "codec",
                &name,
                &[own_codecs, codecs::ALL],
                Codec::name,
            )?);
        }
        if let Some(name) = text(stages.epilogue) {
            let epilogue = find(
                "epilogue",
                &name,
                &[own_epilogues, epilogues::ALL],
                Epilogue::name,
            )?;
            call = call.epilogue(epilogue, stages.row_len);
        }
        for index in 0..stages.operand_count {
            required("operands", (!stages.operands.is_null()).then_some(()))?;
            let given = &*stages.operands.add(index);
            let name = required("an operand's name", text(given.name))?;
            call = call.operand(&name, given.operand()?);
        }
    }
    Ok(call)
}

impl GivenOperand {
    fn operand(&self) -> Result<Operand> {
        if self.data_type == SCALAR {
            return Ok(Operand::Scalar(self.scalar));
        }
        let data_type = operators::data_type(self.data_type)?;
        let buffer = Buffer {
            address: self.tensor.expose_provenance(),
            len: self.count.saturating_mul(data_type.size()),
        };
        Ok(Operand::Tensor {
            buffer,
            data_type,
            is_writable: true,
        })
    }
}

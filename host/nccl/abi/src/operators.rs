//! Element types and reductions, by NCCL's numbers.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use roundel::raw::{Custom, Factor, Reduction};
use roundel::{DataType, Plugin};

use crate::comm::{Comm, Handle};
use crate::status::{Code, Result, entry, invalid, required};

const BUILT_IN: [Reduction; 5] = [
    Reduction::Sum,
    Reduction::Prod,
    Reduction::Max,
    Reduction::Min,
    Reduction::Avg,
];
const ON_DEVICE: c_int = 0;
const ON_HOST: c_int = 1;

/// What a `ncclRedOp_t` stands for.
#[derive(Clone, Copy)]
pub(crate) enum Operator {
    BuiltIn(Reduction, Factor),
    Loaded(Custom),
}

#[inline]
pub(crate) fn data_type(number: c_int) -> Result<DataType> {
    use DataType::*;
    let all = [
        I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16, F8E4M3, F8E5M2,
    ];
    let found = usize::try_from(number)
        .ok()
        .and_then(|index| all.get(index).copied());
    found.ok_or_else(|| invalid(format!("{number} is not a ncclDataType_t")))
}

#[inline]
pub(crate) fn built_in(number: c_int) -> Option<Reduction> {
    BUILT_IN.get(usize::try_from(number).ok()?).copied()
}

pub(crate) fn reduction(comm: Handle, number: c_int, data_type: DataType) -> Result<Operator> {
    if let Some(reduction) = built_in(number) {
        return Ok(Operator::BuiltIn(reduction, Factor::NONE));
    }
    match Comm::find(comm)?.state().operators.get(&number) {
        Some(&(own, operator)) if own == data_type => Ok(operator),
        Some((own, _)) => Err(invalid(format!(
            "operator {number} was made for {}, not {}",
            own.name(),
            data_type.name()
        ))),
        None => Err(invalid(format!(
            "{number} is not an operator of this communicator"
        ))),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRedOpCreatePreMulSum(
    op: Option<&mut c_int>,
    scalar: *const u8,
    type_number: c_int,
    residence: c_int,
    handle: Handle,
) -> Code {
    entry("ncclRedOpCreatePreMulSum", || {
        let (op, comm, data_type) = (
            required("op", op)?,
            Comm::find(handle)?,
            data_type(type_number)?,
        );
        required("scalar", (!scalar.is_null()).then_some(()))?;
        let factor = match residence {
            ON_DEVICE => Factor::At(scalar.expose_provenance()),
            ON_HOST => {
                let mut bytes = [0; 8];
                // SAFETY: the C caller's promise: it points to one element.
                unsafe { scalar.copy_to(bytes.as_mut_ptr(), data_type.size()) };
                Factor::Bits(u64::from_le_bytes(bytes))
            }
            _ => {
                return Err(invalid(format!(
                    "{residence} is not a ncclScalarResidence_t"
                )));
            }
        };
        *op = add(
            &comm,
            data_type,
            Operator::BuiltIn(Reduction::PreMulSum, factor),
        );
        Ok(Code::Success)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn roundelRedOpCreate(
    op: Option<&mut c_int>,
    name: *const c_char,
    type_number: c_int,
    handle: Handle,
) -> Code {
    entry("roundelRedOpCreate", || {
        let (op, comm, data_type) = (
            required("op", op)?,
            Comm::find(handle)?,
            data_type(type_number)?,
        );
        required("name", (!name.is_null()).then_some(()))?;
        // SAFETY: the C caller's promise: it ends in a nul.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let has_it = |plugin: &&Plugin| plugin.reductions().any(|known| known == name);
        let plugin = (Plugin::from_environment()?.iter().find(has_it)).ok_or_else(|| {
            invalid(format!(
                "no plugin in ROUNDEL_PLUGINS has a reduction `{name}`"
            ))
        })?;
        *op = add(
            &comm,
            data_type,
            Operator::Loaded(plugin.untyped_reduction(&name, data_type)?),
        );
        Ok(Code::Success)
    })
}

fn add(comm: &Comm, data_type: DataType, operator: Operator) -> c_int {
    // Numbers are the process's, so that one of another communicator is refused.
    static MADE: AtomicU32 = AtomicU32::new(0);
    let first = BUILT_IN.len() as u32;
    let number = (first + MADE.fetch_add(1, Relaxed) % (c_int::MAX as u32 - first)) as c_int;
    comm.state().operators.insert(number, (data_type, operator));
    number
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpDestroy(op: c_int, handle: Handle) -> Code {
    entry("ncclRedOpDestroy", || {
        let removed = Comm::find(handle)?.state().operators.remove(&op);
        removed.map(|_| Code::Success).ok_or_else(|| {
            invalid(format!(
                "{op} is not an operator that was made on this communicator"
            ))
        })
    })
}

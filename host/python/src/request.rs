//! One call, from its Python arguments to the runtime's.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use roundel::raw::{Buffer, Custom, Factor, Operand, Operation, Reduction};
use roundel::{Call, Codec, Collective, DataType, F8E4M3, F8E5M2, Protocol, Summation};
use roundel::{bf16, codecs, epilogues, f16};

use crate::array::{Array, Loans};
use crate::communicator::Communicator;
use crate::error::invalid;
use crate::names::{find, type_name};
use crate::options::{self, of_keyword};
use crate::streams::{self, Overlap};

/// A call's keywords by name, with the values that were given.
pub type How<'a, 'py> = &'a [(&'static str, Option<&'a Bound<'py, PyAny>>)];

/// An [`Operation`] that owns its counts.
pub enum Kind {
    Plain(Operation<'static>),
    Uneven(Collective, Vec<usize>),
    AllToAll([Vec<usize>; 2]),
    AllToAllRanges([Vec<Range<usize>>; 2]),
    Gather(usize, Option<Vec<usize>>),
    Scatter(usize, Option<Vec<usize>>),
}

impl Kind {
    fn operation(&self) -> Operation<'_> {
        match *self {
            Self::Plain(operation) => operation,
            Self::Uneven(collective, ref counts) => Operation::Uneven { collective, counts },
            Self::AllToAll(ref counts) => Operation::AllToAll {
                counts: Some(counts.each_ref().map(Vec::as_slice)),
            },
            Self::AllToAllRanges(ref ranges) => Operation::AllToAllRanges {
                ranges: ranges.each_ref().map(Vec::as_slice),
            },
            Self::Gather(root, ref counts) => Operation::Gather {
                root,
                counts: counts.as_deref(),
            },
            Self::Scatter(root, ref counts) => Operation::Scatter {
                root,
                counts: counts.as_deref(),
            },
        }
    }
}

/// An epilogue with its operands, which are looked up at each call.
#[pyclass(frozen, module = "roundel")]
pub struct Epilogue {
    epilogue: roundel::Epilogue,
    row_len: usize,
    scalars: Vec<(String, f32)>,
    tensors: Vec<(String, Py<PyAny>)>,
}

#[pymethods]
impl Epilogue {
    #[new]
    #[pyo3(signature = (name, row_len, /, **operands))]
    fn new(name: &str, row_len: usize, operands: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let epilogue = find("epilogue", name, epilogues::ALL, roundel::Epilogue::name)?;
        let (mut scalars, mut tensors) = (Vec::new(), Vec::new());
        for (name, value) in operands.into_iter().flatten() {
            match is_number(&value)? {
                true => scalars.push((name.extract()?, value.extract()?)),
                false => tensors.push((name.extract()?, value.unbind())),
            }
        }
        Ok(Self {
            epilogue,
            row_len,
            scalars,
            tensors,
        })
    }
}

/// NumPy's scalars count, though they have buffers too.
fn is_number(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    static REAL: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
    value.is_instance(REAL.import(value.py(), "numbers", "Real")?)
}

/// What a call's keywords choose. Most calls have none, and are quicker to move without them.
#[derive(Default)]
struct Choices {
    custom: Option<Custom>,
    summation: Option<Summation>,
    codec: Option<Codec>,
    epilogue: Option<(roundel::Epilogue, usize)>,
    operands: Vec<(String, Operand)>,
    algorithm: Option<String>,
    protocol: Option<Protocol>,
    channels: Option<usize>,
}

/// A call's arguments while they are being read.
pub struct Draft<'py> {
    pub loans: Loans,
    choices: Option<Box<Choices>>,
    factor: Option<Bound<'py, PyAny>>,
    epilogue: Option<Bound<'py, Epilogue>>,
    overlap: Option<Py<Overlap>>,
    has_chosen_stream: bool,
}

impl<'py> Draft<'py> {
    #[inline(always)]
    pub fn new(comm: &Bound<'py, Communicator>, how: How<'_, 'py>) -> PyResult<Self> {
        let mut choices = None::<Box<Choices>>;
        let (mut stream, mut factor, mut epilogue) = (None, None, None);
        let mut take = |name: &str, value: &Bound<'py, PyAny>| {
            match name {
                "stream" => stream = Some(comm.get().stream_of(value)?),
                "factor" => factor = Some(value.clone()),
                "summation" => {
                    choices.get_or_insert_default().summation = Some(options::summation(value)?)
                }
                "codec" => {
                    choices.get_or_insert_default().codec =
                        Some(find("codec", value.extract()?, codecs::ALL, Codec::name)?)
                }
                "epilogue" => epilogue = Some(value.cast::<Epilogue>()?.clone()),
                "algorithm" => choices.get_or_insert_default().algorithm = Some(value.extract()?),
                "protocol" => {
                    choices.get_or_insert_default().protocol =
                        Some(options::protocol(value.extract()?)?)
                }
                "channels" => choices.get_or_insert_default().channels = Some(value.extract()?),
                _ => unreachable!("no call has the keyword `{name}`"),
            }
            Ok(())
        };
        for &(name, value) in how {
            if let Some(value) = value {
                take(name, value).map_err(|error| of_keyword(comm.py(), name, error))?;
            }
        }
        let overlap = streams::open_overlap(comm);
        if let Some(overlap) = &overlap {
            if stream.is_some() {
                return Err(invalid("within `overlap`, a call takes no stream"));
            }
            stream = Some(overlap.get().stream());
        }
        Ok(Self {
            loans: Loans::new(comm.get().place, stream),
            choices,
            factor,
            epilogue,
            overlap,
            has_chosen_stream: stream.is_some(),
        })
    }

    pub fn name_algorithm(&mut self, name: String) {
        self.choices.get_or_insert_default().algorithm = Some(name);
    }

    /// Takes the arrays that the rank has, and the name of the op if the call reduces.
    #[inline(always)]
    pub fn finish(
        mut self,
        comm: &Communicator,
        kind: Kind,
        [input, output]: [Option<Array>; 2],
        op: Option<&str>,
    ) -> PyResult<Request> {
        let data_type = input
            .or(output)
            .map_or(DataType::U8, |array| array.data_type);
        if let Some(output) = output.filter(|output| output.data_type != data_type) {
            return Err(invalid(format!(
                "the input holds {}, and the output {}",
                type_name(data_type),
                type_name(output.data_type)
            )));
        }
        let (mut reduction, custom) = match op {
            None => (Reduction::None, None),
            Some(name) => comm.reduction(name, data_type)?,
        };
        let factor = match self.factor.take() {
            None => Factor::NONE,
            Some(given) if reduction == Reduction::Sum && custom.is_none() => {
                reduction = Reduction::PreMulSum;
                self.factor_of(&given, data_type)?
            }
            Some(_) => return Err(invalid("only a sum can have a factor")),
        };
        if custom.is_some() {
            self.choices.get_or_insert_default().custom = custom;
        }
        if let Some(given) = self.epilogue.take() {
            self.take_epilogue(&given)?;
        }
        Ok(Request {
            kind,
            data_type,
            op: (reduction, factor),
            buffers: [input, output].map(|array| array.map(|it| it.buffer).unwrap_or_default()),
            choices: self.choices,
            loans: self.loans,
            overlap: self.overlap,
            has_chosen_stream: self.has_chosen_stream,
        })
    }

    fn factor_of(&mut self, given: &Bound<'_, PyAny>, data_type: DataType) -> PyResult<Factor> {
        if is_number(given)? {
            return bits_of(given, data_type).map(Factor::Bits).map_err(|_| {
                invalid(format!("the factor {given} is no {}", type_name(data_type)))
            });
        }
        let array = self.loans.read("factor", given)?;
        let Buffer { address, len } = array.buffer;
        let is_one = array.data_type == data_type && len == data_type.size();
        match is_one && address != 0 && address.is_multiple_of(len) {
            true => Ok(Factor::At(address)),
            false => Err(invalid(format!(
                "the factor must be a number, or an array of one {}",
                type_name(data_type)
            ))),
        }
    }

    fn take_epilogue(&mut self, given: &Bound<'_, Epilogue>) -> PyResult<()> {
        let (python, given) = (given.py(), given.get());
        let choices = self.choices.get_or_insert_default();
        choices.epilogue = Some((given.epilogue, given.row_len));
        for (name, value) in &given.scalars {
            choices
                .operands
                .push((name.clone(), Operand::Scalar(*value)));
        }
        for (name, tensor) in &given.tensors {
            let array = self.loans.read(name, tensor.bind(python))?;
            let operand = Operand::Tensor {
                buffer: array.buffer,
                data_type: array.data_type,
                is_writable: array.is_writable,
            };
            choices.operands.push((name.clone(), operand));
        }
        Ok(())
    }
}

fn bits_of(number: &Bound<'_, PyAny>, data_type: DataType) -> PyResult<u64> {
    Ok(match data_type {
        DataType::I8 => (number.extract::<i8>()? as u8).into(),
        DataType::U8 => number.extract::<u8>()?.into(),
        DataType::I32 => (number.extract::<i32>()? as u32).into(),
        DataType::U32 => number.extract::<u32>()?.into(),
        DataType::I64 => number.extract::<i64>()? as u64,
        DataType::U64 => number.extract()?,
        DataType::F16 => f16::from_f64(number.extract()?).to_bits().into(),
        DataType::Bf16 => bf16::from_f64(number.extract()?).to_bits().into(),
        DataType::F32 => number.extract::<f32>()?.to_bits().into(),
        DataType::F64 => number.extract::<f64>()?.to_bits(),
        DataType::F8E4M3 => F8E4M3::from_f64(number.extract()?).to_bits().into(),
        DataType::F8E5M2 => F8E5M2::from_f64(number.extract()?).to_bits().into(),
        _ => return Err(invalid("the type takes no factor")),
    })
}

/// A call that is ready to run, with its arrays.
pub struct Request {
    kind: Kind,
    data_type: DataType,
    op: (Reduction, Factor),
    buffers: [Buffer; 2],
    choices: Option<Box<Choices>>,
    pub loans: Loans,
    pub overlap: Option<Py<Overlap>>,
    /// If not, it has that of its first array.
    pub has_chosen_stream: bool,
}

impl Request {
    /// # Safety
    ///
    /// The rank is that of its draft's communicator, and the loans outlive the call.
    #[inline(always)]
    pub unsafe fn call(&self, rank: usize) -> roundel::Result<Call<'_>> {
        let stream = self.loans.stream.unwrap_or(0);
        let (operation, data_type) = (self.kind.operation(), self.data_type);
        // SAFETY: the caller's promise. The arrays lie in the rank's memory.
        let plain =
            || unsafe { Call::untyped(rank, operation, data_type, self.op, self.buffers, stream) };
        let Some(choices) = &self.choices else {
            return plain();
        };
        let mut call = plain()?;
        // SAFETY: the function was found for the type, and the operands lie in the rank's memory.
        unsafe {
            if let Some(custom) = choices.custom {
                call = call.reducing_by(custom);
            }
            if let Some((epilogue, row_len)) = choices.epilogue {
                call = call.epilogue(epilogue, row_len);
            }
            for (name, operand) in &choices.operands {
                call = call.operand(name, *operand);
            }
        }
        call = choices.summation.into_iter().fold(call, Call::summation);
        call = choices.codec.into_iter().fold(call, Call::codec);
        call = choices.protocol.into_iter().fold(call, Call::protocol);
        call = choices.channels.into_iter().fold(call, Call::channels);
        Ok((choices.algorithm.as_deref().into_iter()).fold(call, Call::algorithm))
    }
}

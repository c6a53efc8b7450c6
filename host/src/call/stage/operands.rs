//! The tensors and scalars that a call gives its epilogue, and the checks that they fit.

use roundel_device::arch::cpu::registration::Span;
use roundel_device::geometry::PACK;
use roundel_device::stage::epilogue::{Arguments, Extent, MOST_OPERANDS};

use super::Stages;
use super::epilogue::{EpilogueVariant, Parameter};
use crate::DataType;
use crate::call::request::Request;
use crate::call::untyped::Buffer;

/// A tensor or a scalar.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Operand {
    Tensor {
        buffer: Buffer,
        data_type: DataType,
        is_writable: bool,
    },
    Scalar(f32),
}

/// By parameter. The first is the collective's result, which no caller gives.
#[derive(Clone, Debug, Default)]
pub(crate) struct Operands([Option<Operand>; MOST_OPERANDS]);

impl Operands {
    pub(super) fn set(
        &mut self,
        epilogue: &EpilogueVariant,
        name: &str,
        operand: Operand,
    ) -> Result<(), String> {
        let further = || epilogue.parameters.iter().enumerate().skip(1);
        let Some((index, wanted)) = further().find(|(_, known)| known.name == name) else {
            let known = Vec::from_iter(further().map(|(_, known)| known.name)).join(", ");
            return Err(format!(
                "{epilogue:?} has no parameter `{name}`; it has {known}"
            ));
        };
        let flaw = match (operand, wanted.extent) {
            _ if self.0[index].replace(operand).is_some() => "is given twice".to_owned(),
            (Operand::Scalar(_), None) => return Ok(()),
            (Operand::Scalar(_), Some(_)) => "is a tensor, not a scalar".to_owned(),
            (Operand::Tensor { .. }, None) => "is a scalar, not a tensor".to_owned(),
            (Operand::Tensor { data_type, .. }, _) if data_type != wanted.data_type => {
                format!(
                    "holds {}, not {}",
                    wanted.data_type.name(),
                    data_type.name()
                )
            }
            (
                Operand::Tensor {
                    is_writable: false, ..
                },
                _,
            ) if wanted.is_written => "is written, so give it by `tensor_mut`".to_owned(),
            (Operand::Tensor { buffer, .. }, _) => match buffer.flaw(wanted.alignment, true) {
                Some(flaw) => flaw.to_owned(),
                None => return Ok(()),
            },
        };
        Err(format!("`{name}` of {epilogue:?} {flaw}"))
    }

    /// The memory of each tensor, to move it.
    pub(crate) fn buffers(&mut self) -> impl Iterator<Item = &mut Buffer> {
        self.0.iter_mut().filter_map(|operand| match operand {
            Some(Operand::Tensor { buffer, .. }) => Some(buffer),
            _ => None,
        })
    }

    /// What an epilogue runs on, if all its operands are there and fit the request. A GPU adds which blocks take which rows.
    pub(crate) fn arguments(
        &self,
        epilogue: &EpilogueVariant,
        stages: &Stages,
        request: &Request,
    ) -> Result<Arguments, String> {
        let buffer_of = |span: Span| Buffer {
            address: span.start().expose_provenance(),
            len: span.size(),
        };
        let (parameters, row_len) = (epilogue.parameters, stages.row_len);
        let rows = stages.rows_in(request.output.size() / parameters[0].data_type.size())?;
        let (mut operands, mut buffers) = ([0; MOST_OPERANDS], [Buffer::default(); MOST_OPERANDS]);
        buffers[0] = buffer_of(request.output);
        // A user's struct travels as a type of its size, and may be aligned to less.
        if let Some(flaw) = buffers[0].flaw(parameters[0].alignment, true) {
            return Err(format!("for {epilogue:?}, the result {flaw}"));
        }
        operands[0] = buffers[0].address as u64;
        for (index, parameter) in parameters.iter().enumerate().skip(1) {
            let refuse = |flaw: &str| Err(format!("`{}` of {epilogue:?} {flaw}", parameter.name));
            let buffer = match self.0[index] {
                None => return refuse("was not given"),
                Some(Operand::Tensor { buffer, .. }) => buffer,
                Some(Operand::Scalar(value)) => {
                    operands[index] = value.to_bits().into();
                    continue;
                }
            };
            let (found, wanted) = (
                buffer.len / parameter.data_type.size(),
                parameter.count(rows, row_len),
            );
            if found != wanted {
                return refuse(&format!(
                    "has {found} elements, but {rows} rows of {row_len} need {wanted}"
                ));
            }
            let clashes = |(earlier, other): &(&Parameter, &Buffer)| {
                other.overlaps(buffer) && (earlier.is_written || parameter.is_written)
            };
            if buffer.overlaps(buffers[0])
                || parameter.is_written && buffer.overlaps(buffer_of(request.input))
            {
                return refuse("overlaps a buffer of the collective");
            } else if let Some((other, _)) = parameters.iter().zip(&buffers).find(clashes) {
                return refuse(&format!("overlaps `{}`", other.name));
            }
            (operands[index], buffers[index]) = (buffer.address as u64, buffer);
        }
        let is_aligned = |(parameter, buffer): (&Parameter, &Buffer)| {
            parameter.extent == Some(Extent::PerRow) || buffer.address.is_multiple_of(PACK as usize)
        };
        let is_packed =
            row_len.is_multiple_of(8) && parameters.iter().zip(&buffers).all(is_aligned);
        Ok(Arguments {
            operands,
            row_len: row_len as u64,
            rows: rows as u64,
            is_packed: is_packed.into(),
            ..Arguments::default()
        })
    }
}

//! An epilogue's tensors and scalars, for the tools that make calls with one.

use std::ops::Range;

use roundel_device::stage::epilogue::{Arguments, MOST_OPERANDS};
use roundel_transports::DefaultFloatMode;

use super::oracle::{Random, any_element};
use crate::Call;
use crate::call::stage::Operand;
use crate::call::stage::epilogue::EpilogueVariant;
use crate::call::untyped::Buffer;

/// Every scalar has this value, which suits a norm's epsilon and does no harm to a factor.
const SCALAR: f32 = 1.0 / 64.0;
/// Tensors start on multiples of this, and lie at least so far apart, so that a stray store shows.
const GAP: usize = 64;

/// All the tensors lie in one piece of memory, which a GPU can mirror.
pub(crate) struct Tensors {
    epilogue: &'static EpilogueVariant,
    row_len: usize,
    rows: usize,
    /// Words, so that a copy is aligned to any element too.
    memory: Vec<u64>,
    /// By parameter, in bytes. The first is that of the collective's result, which lies elsewhere.
    places: Vec<Range<usize>>,
}

impl Tensors {
    /// With room for so many rows. `None` if the system has no such memory.
    pub(crate) fn new(
        epilogue: &'static EpilogueVariant,
        row_len: usize,
        most_rows: usize,
    ) -> Option<Self> {
        let lens = (epilogue.parameters.iter().skip(1)).map(|parameter| {
            parameter.count(most_rows, row_len) * parameter.data_type.size() + 3 * GAP
        });
        let (words, mut memory) = (lens.sum::<usize>().div_ceil(8) + GAP, Vec::new());
        memory.try_reserve_exact(words).ok()?;
        memory.resize(words, 0);
        Some(Self {
            epilogue,
            row_len,
            rows: 0,
            memory,
            places: Vec::new(),
        })
    }

    pub(crate) fn memory(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.memory)
    }

    /// The part of it that the present rows use.
    pub(crate) fn used(&mut self) -> &mut [u8] {
        let end = self.places.last().map_or(0, |place| place.end + GAP);
        &mut self.memory()[..end]
    }

    /// Places tensors for a result of so many elements, each `skew` elements past a cache line.
    pub(crate) fn lay_out(&mut self, count: usize, skew: usize) {
        let mut end = self.memory.as_ptr().addr().wrapping_neg() % GAP;
        self.rows = count / self.row_len;
        self.places.clear();
        self.places.push(0..0);
        for parameter in &self.epilogue.parameters[1..] {
            let (size, start) = (parameter.data_type.size(), end + GAP);
            let len = parameter.count(self.rows, self.row_len) * size;
            self.places
                .push(start + skew * size..start + skew * size + len);
            end = start + (skew * size + len).next_multiple_of(GAP);
        }
    }

    /// Fills them with ordinary values.
    pub(crate) fn draw(&mut self, random: &mut Random) {
        for (parameter, place) in self.epilogue.parameters.iter().zip(self.places.clone()) {
            let size = parameter.data_type.size();
            // A prime number of values is repeated, since drawing each would be slow.
            let values =
                Vec::from_iter((0..1021).map(|_| any_element(parameter.data_type, random)));
            for (element, bits) in self.memory()[place]
                .chunks_mut(size)
                .zip(values.iter().cycle())
            {
                element.copy_from_slice(&bits.to_le_bytes()[..size]);
            }
        }
    }

    /// Gives them to a call that has the epilogue.
    pub(crate) fn give<'a>(&'a mut self, mut call: Call<'a>) -> Call<'a> {
        let start = self.memory.as_mut_ptr().expose_provenance();
        for (parameter, place) in self.epilogue.parameters.iter().zip(&self.places).skip(1) {
            let operand = parameter
                .extent
                .map_or(Operand::Scalar(SCALAR), |_| Operand::Tensor {
                    buffer: Buffer {
                        address: start + place.start,
                        len: place.len(),
                    },
                    data_type: parameter.data_type,
                    is_writable: true,
                });
            call = call.give(parameter.name, operand);
        }
        call
    }

    /// What [`Self::check`] compares with.
    pub(crate) fn save(&mut self) -> Vec<u64> {
        let words = self.used().len().div_ceil(8);
        self.memory[..words].to_vec()
    }

    /// Runs the epilogue apart from any collective, on the tensors as they were saved, and compares every byte.
    pub(crate) fn check(&mut self, mut saved: Vec<u64>, result: &[u8]) -> Result<(), String> {
        let (mut operands, start) = ([0; MOST_OPERANDS], saved.as_mut_ptr().expose_provenance());
        for (index, parameter) in self.epilogue.parameters.iter().enumerate() {
            operands[index] = match parameter.extent {
                _ if index == 0 => result.as_ptr().expose_provenance() as u64,
                Some(_) => (start + self.places[index].start) as u64,
                None => SCALAR.to_bits().into(),
            };
        }
        let arguments = Arguments {
            operands,
            row_len: self.row_len as u64,
            rows: self.rows as u64,
            ..Arguments::default()
        };
        let element_size = self.epilogue.parameters[0].data_type.size();
        assert!(
            result.len() == self.rows * self.row_len * element_size
                && 8 * saved.len() >= self.used().len()
        );
        let _mode = DefaultFloatMode::enter();
        // SAFETY: the result has these rows, and the copy has each tensor at its place.
        unsafe { (self.epilogue.finish_rows)(&arguments, 0..arguments.rows) };

        let expected: &[u8] = bytemuck::cast_slice(&saved);
        let Some(at) = self.used().iter().zip(expected).position(|(a, b)| a != b) else {
            return Ok(());
        };
        let mut tensors = self.epilogue.parameters.iter().zip(&self.places);
        Err(match tensors.find(|(_, place)| place.contains(&at)) {
            Some((parameter, place)) => format!(
                "element {} of `{}` is not what the epilogue gives by itself on the CPU",
                (at - place.start) / parameter.data_type.size(),
                parameter.name
            ),
            None => "a byte between the epilogue's tensors was overwritten".to_owned(),
        })
    }
}

//! Finds the memory of an array from any library.

mod buffer;
mod cuda;
mod dlpack;
mod ndarray;
pub mod shared;

use pyo3::prelude::*;
use roundel::DataType;
use roundel::raw::Buffer;
use roundel_foreign::Place;
use smallvec::SmallVec;

use self::buffer::Export;
use self::shared::SharedArray;
use crate::error::invalid;
use crate::names::{self, type_name};
use crate::options::place_name;

/// What an array's library says of it.
struct Described {
    buffer: Buffer,
    /// The error is a name for a type that Roundel lacks.
    data_type: Result<DataType, String>,
    /// `None` for memory that any GPU can use.
    place: Option<Place>,
    is_contiguous: bool,
    is_writable: bool,
    /// The stream on which its library uses it.
    stream: Option<usize>,
}

/// Elements that lie in order in a rank's memory.
#[derive(Clone, Copy)]
pub struct Array {
    pub buffer: Buffer,
    pub data_type: DataType,
    pub is_writable: bool,
}

/// A call's arrays, which stay valid for as long as this lives.
pub struct Loans {
    place: Place,
    /// The call's stream, if it has been settled.
    pub stream: Option<usize>,
    /// The arrays' own streams, without repeats.
    pub producers: Vec<usize>,
    pub owners: SmallVec<[Py<PyAny>; 2]>,
    exports: Vec<Export>,
}

impl Loans {
    pub fn new(place: Place, stream: Option<usize>) -> Self {
        Self {
            place,
            stream,
            producers: Vec::new(),
            owners: SmallVec::new(),
            exports: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn read(&mut self, role: &str, object: &Bound<'_, PyAny>) -> PyResult<Array> {
        let (source, viewed_as) = match object.cast_exact::<View>().map(Bound::get) {
            Ok(view) => (view.source.bind(object.py()), Some(view.data_type)),
            Err(_) => (object, None),
        };
        if self.place == Place::Host
            && let Some(array) = ndarray::plain(source, viewed_as)
        {
            self.owners.push(source.clone().unbind());
            return Ok(array);
        }
        self.read_by_protocol(role, source, viewed_as)
    }

    fn read_by_protocol(
        &mut self,
        role: &str,
        object: &Bound<'_, PyAny>,
        viewed_as: Option<DataType>,
    ) -> PyResult<Array> {
        let refuse = |flaw: &str| Err(invalid(format!("the {role} {flaw}")));
        let found = match self.describe(object) {
            Ok(Some(found)) => found,
            Ok(None) => {
                return refuse(&format!(
                    "is a {}, which has no buffer, DLPack or CUDA array interface",
                    object.get_type().name()?
                ));
            }
            Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(object.py()) => {
                // PyTorch adds a backtrace of its C++.
                let why = error.value(object.py()).to_string();
                let why = why.lines().next().unwrap_or_default();
                return refuse(&format!("cannot be used: {why}"));
            }
            Err(error) => return Err(error),
        };
        if found
            .place
            .map_or(self.place == Place::Host, |own| own != self.place)
        {
            return refuse(&format!(
                "is on {}, but the communicator is on {}",
                found.place.map_or("a GPU".into(), place_name),
                place_name(self.place)
            ));
        } else if !found.is_contiguous {
            return refuse("is not contiguous, in C's order");
        }
        let data_type = match viewed_as.map_or(found.data_type, Ok) {
            Ok(data_type) => data_type,
            Err(name) => {
                return refuse(&format!(
                    "holds {name}, which Roundel lacks; `roundel.View(array, \"uint8\")` gives its bytes"
                ));
            }
        };
        if let Some(stream) = found.stream.map(crate::streams::usual_name) {
            self.stream.get_or_insert(stream);
            if !self.producers.contains(&stream) {
                self.producers.push(stream);
            }
        }
        Ok(Array {
            buffer: found.buffer,
            data_type,
            is_writable: found.is_writable,
        })
    }

    #[inline(always)]
    pub fn write(&mut self, role: &str, object: &Bound<'_, PyAny>) -> PyResult<Array> {
        let array = self.read(role, object)?;
        match array.is_writable {
            true => Ok(array),
            false => Err(invalid(format!("the {role} is read-only"))),
        }
    }

    fn describe(&mut self, object: &Bound<'_, PyAny>) -> PyResult<Option<Described>> {
        if let Ok(shared) = object.cast_exact::<SharedArray>() {
            self.owners.push(object.clone().unbind());
            return Ok(Some(shared.get().describe()));
        }
        let has_buffer = buffer::is_offered(object);
        // On the host, an export keeps its array alive.
        if !(has_buffer && self.place == Place::Host) {
            self.owners.push(object.clone().unbind());
            if let Some(found) = dlpack::exchange(object)? {
                return Ok(Some(found));
            } else if let Some(found) = cuda::describe(object)? {
                return Ok(Some(found));
            } else if let Some((found, capsule)) = dlpack::export(object, &mut self.stream)? {
                self.owners.push(capsule);
                return Ok(Some(found));
            } else if !has_buffer {
                return Ok(None);
            }
        }
        let (found, export) = buffer::describe(object)?;
        self.exports.push(export);
        Ok(Some(found))
    }
}

/// The elements of an array with this shape, and whether strides that count `unit` for each element lay them out in order.
fn layout(shape: &[i64], strides: Option<&[i64]>, unit: i64) -> PyResult<(usize, bool)> {
    let (mut count, mut is_contiguous) = (1_i64, true);
    for (axis, &len) in shape.iter().enumerate().rev() {
        let stride = strides.map(|strides| strides.get(axis).copied());
        is_contiguous &= len == 1 || stride.is_none_or(|stride| stride == count.checked_mul(unit));
        count = (count.checked_mul(len).filter(|_| len >= 0))
            .ok_or_else(|| invalid(format!("no array has the shape {shape:?}")))?;
    }
    Ok((count as usize, is_contiguous || count == 0))
}

/// An array's bytes as elements of another type.
#[pyclass(frozen, module = "roundel")]
pub struct View {
    source: Py<PyAny>,
    data_type: DataType,
}

#[pymethods]
impl View {
    #[new]
    fn new(array: &Bound<'_, PyAny>, dtype: &Bound<'_, PyAny>) -> PyResult<Self> {
        let source = match array.cast_exact::<Self>() {
            Ok(view) => view.get().source.clone_ref(array.py()),
            Err(_) => array.clone().unbind(),
        };
        let data_type = names::data_type(dtype)?;
        Ok(Self { source, data_type })
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        type_name(self.data_type)
    }
}

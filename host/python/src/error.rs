//! Roundel's errors as the package's exceptions.

use pyo3::PyErr;
use roundel::ErrorKind;

pyo3::import_exception!(roundel._error, Error);
pyo3::import_exception!(roundel._error, ArgumentError);

/// What each exception's constructor takes.
pub fn arguments(error: &roundel::Error) -> (String, String, Option<usize>) {
    let kind = format!("{:?}", error.kind());
    (error.to_string(), kind, error.culprit())
}

pub fn raise(error: roundel::Error) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidArgument => ArgumentError::new_err(arguments(&error)),
        _ => Error::new_err(arguments(&error)),
    }
}

pub fn invalid(message: impl Into<String>) -> PyErr {
    raise(roundel::Error::invalid(message))
}

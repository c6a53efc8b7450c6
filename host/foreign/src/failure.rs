//! An error that a front end can make too.

use roundel::ErrorKind;
use roundel::cuda::cudarc::driver::DriverError;

/// As [`roundel::Error`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    /// Its kind.
    pub kind: ErrorKind,
    /// Its cause, and the ranks involved.
    pub message: String,
    /// The one rank that caused it, if there is one.
    pub culprit: Option<usize>,
}

impl Failure {
    /// One that blames no rank.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            culprit: None,
        }
    }

    /// A wrong argument.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// What a panic said.
    pub fn of_panic(payload: &(dyn std::any::Any + Send)) -> Self {
        let text = (payload.downcast_ref::<String>().map(String::as_str))
            .or_else(|| payload.downcast_ref::<&str>().copied());
        Self::new(
            ErrorKind::Internal,
            format!("Roundel panicked: {}", text.unwrap_or("it gave no reason")),
        )
    }
}

impl From<roundel::Error> for Failure {
    fn from(error: roundel::Error) -> Self {
        Self {
            kind: error.kind(),
            message: error.to_string(),
            culprit: error.culprit(),
        }
    }
}

impl From<DriverError> for Failure {
    fn from(error: DriverError) -> Self {
        Self::new(
            ErrorKind::System,
            format!("the CUDA driver failed: {:?}", error.0),
        )
    }
}

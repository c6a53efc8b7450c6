//! Carries a group's ids from rank 0 to another rank, past whoever reads PyTorch's store.
//!
//! It is Noise's `NNpsk0` handshake: a request and a response, each with a fresh X25519 key. The ids are the response's
//! payload. The pre-shared key comes from `ROUNDEL_SECRET`. Without that it is public, and proves nothing.

use pyo3::prelude::*;
use roundel::Error;
use roundel::ErrorKind;
use roundel_settings::Variables;
use sha2::{Digest, Sha256};
use snow::{Builder, HandshakeState};

use super::raise;

const PROTOCOL: &str = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
/// What a message adds to its payload: a public key and an authentication tag.
const OVERHEAD: usize = 32 + 16;

/// Both ends must give the same `context`.
fn start(context: &[u8], is_initiator: bool) -> Result<HandshakeState, snow::Error> {
    let secret = Variables::REAL.text("ROUNDEL_SECRET").unwrap_or_default();
    let key: [u8; 32] = Sha256::new_with_prefix("roundel_torch rendezvous\0")
        .chain_update(secret)
        .finalize()
        .into();
    let builder = Builder::new(PROTOCOL.parse()?)
        .psk(0, &key)?
        .prologue(context)?;
    if is_initiator {
        builder.build_initiator()
    } else {
        builder.build_responder()
    }
}

fn write(state: &mut HandshakeState, payload: &[u8]) -> PyResult<Vec<u8>> {
    let mut message = vec![0; payload.len() + OVERHEAD];
    let len = state.write_message(payload, &mut message).map_err(failed)?;
    message.truncate(len);
    Ok(message)
}

/// Returns `None` if the message is damaged, or was made with another secret or context.
fn read(state: &mut HandshakeState, message: &[u8]) -> Option<Vec<u8>> {
    let mut payload = vec![0; message.len()];
    let len = state.read_message(message, &mut payload).ok()?;
    payload.truncate(len);
    Some(payload)
}

fn failed(error: snow::Error) -> PyErr {
    let message = format!("the key agreement with rank 0 failed: {error}");
    raise(Error::new(ErrorKind::System, message))
}

/// The end of a rank that asks for the ids.
#[pyclass]
pub struct Handshake {
    state: HandshakeState,
    #[pyo3(get)]
    request: Vec<u8>,
}

#[pymethods]
impl Handshake {
    #[new]
    fn new(context: &[u8]) -> PyResult<Self> {
        let mut state = start(context, true).map_err(failed)?;
        let request = write(&mut state, &[])?;
        Ok(Self { state, request })
    }

    /// Returns the payload, or `None` if this is no response to the request.
    fn open(&mut self, response: &[u8]) -> Option<Vec<u8>> {
        read(&mut self.state, response)
    }
}

/// Seals the payload for the request's maker. Returns `None` if that has another secret or context.
#[pyfunction]
pub fn respond(context: &[u8], request: &[u8], payload: &[u8]) -> PyResult<Option<Vec<u8>>> {
    let mut state = start(context, false).map_err(failed)?;
    read(&mut state, request)
        .map(|_| write(&mut state, payload))
        .transpose()
}

//! The id that the ranks of one communicator share.

use std::fmt;
use std::net::SocketAddr;

use hmac::{Hmac, Mac};
use roundel_device::wire;
use roundel_settings::value;
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::Sha256;

use crate::fault::{ErrorKind, Fault};

pub(crate) const MAGIC: &[u8; 8] = b"ROUNDEL\0";

/// Names a job's control sockets, and holds the secret that they ask for.
///
/// Its 128 bytes are the magic, the wire version, the name, the secret and the directory; the rest is zero.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct JobId {
    /// Anyone on the machine can list socket names, so this is no secret.
    pub(crate) name: u128,
    pub(crate) secret: u128,
    /// `None` if every rank is on this machine.
    pub(crate) directory: Option<SocketAddr>,
}

pub(crate) type Tag = [u8; 32];

fn mac(secret: u128, parts: &[&[u8]]) -> Hmac<Sha256> {
    let mut key = [0; 64];
    key[..16].copy_from_slice(&secret.to_le_bytes());
    parts.iter().fold(Hmac::new(&key.into()), Mac::chain_update)
}

/// Proves that its maker holds the secret.
pub(crate) fn tag(secret: u128, parts: &[&[u8]]) -> Tag {
    mac(secret, parts).finalize().into_bytes().into()
}

/// It takes the same time however wrong the tag is.
pub(crate) fn is_genuine(secret: u128, parts: &[&[u8]], tag: &Tag) -> bool {
    mac(secret, parts).verify_slice(tag).is_ok()
}

/// A number that tells nothing of the key.
pub(crate) fn derived(key: u128, material: &[u8]) -> u128 {
    u128::from_le_bytes(tag(key, &[material]).as_chunks().0[0])
}

pub(crate) fn random() -> Result<u128, Fault> {
    let mut bytes = [0; 16];
    // The kernel never cuts short a request this small.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|error| Fault::system("get random bytes", error))?;
    Ok(u128::from_le_bytes(bytes))
}

impl JobId {
    /// The length of its bytes, which is that of NCCL's id.
    pub const LEN: usize = 128;

    /// A fresh id for ranks of one machine.
    pub fn local() -> Result<Self, Fault> {
        Ok(Self {
            name: random()?,
            secret: random()?,
            directory: None,
        })
    }

    /// The id that ranks work out alike from what a launcher tells them. One of them must host the directory.
    pub fn derive(name: &[u8], secret: &[u8], directory: Option<SocketAddr>) -> Self {
        let name = derived(0, name);
        Self {
            name,
            secret: derived(name, secret),
            directory,
        }
    }

    /// Whether it was [derived](Self::derive) from this name.
    pub fn is_named(&self, name: &[u8]) -> bool {
        self.name == derived(0, name)
    }

    /// Where ranks ask for their rank 0, unless all are on one machine.
    pub fn directory(&self) -> Option<SocketAddr> {
        self.directory
    }

    /// Whether ranks on other machines can use it.
    pub fn spans_machines(&self) -> bool {
        self.directory.is_some()
    }

    /// Its bytes.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let parts = [
            &MAGIC[..],
            &wire::VERSION.to_le_bytes(),
            &self.name.to_le_bytes(),
            &self.secret.to_le_bytes(),
            &postcard::to_stdvec(&self.directory).unwrap_or_default(),
        ];
        let mut bytes = [0; Self::LEN];
        bytes
            .iter_mut()
            .zip(parts.concat())
            .for_each(|(into, byte)| *into = byte);
        bytes
    }

    /// The id that gave these bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Fault> {
        let invalid = |why: String| {
            Fault::new(
                ErrorKind::InvalidArgument,
                format!("not a unique id: {why}"),
            )
        };
        if bytes.len() != Self::LEN {
            return Err(invalid(format!(
                "it has {} bytes, not {}",
                bytes.len(),
                Self::LEN
            )));
        }
        let number = |at: usize, len: usize| {
            bytes[at..at + len]
                .iter()
                .rev()
                .fold(0, |sum, &byte| sum << 8 | u128::from(byte))
        };
        if !bytes.starts_with(MAGIC) {
            return Err(invalid("Roundel did not make it".into()));
        }
        let version = number(8, 4);
        if version != u128::from(wire::VERSION) {
            return Err(invalid(format!(
                "it is for wire version {version}, and this build speaks {}",
                wire::VERSION
            )));
        }
        Ok(Self {
            name: number(12, 16),
            secret: number(28, 16),
            directory: postcard::from_bytes(&bytes[44..])
                .map_err(|_| invalid("its address is damaged".into()))?,
        })
    }

    /// Its bytes in hexadecimal.
    pub fn to_text(self) -> String {
        hex::encode(self.to_bytes())
    }

    /// The id that gave this text, which may have spaces, quotes or a byte order mark around it.
    pub fn from_text(text: &str) -> Result<Self, Fault> {
        let bytes = hex::decode(value::tidy(text)).map_err(|error| {
            Fault::new(
                ErrorKind::InvalidArgument,
                format!("not a unique id: {error}"),
            )
        })?;
        Self::from_bytes(&bytes)
    }
}

/// Leaves out the secret, which would otherwise end up in logs.
impl fmt::Debug for JobId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> [JobId; 3] {
        [None, Some("192.0.2.1:20000"), Some("[2001:db8::1]:65535")].map(|address| {
            JobId::derive(b"job", b"secret", address.map(|text| text.parse().unwrap()))
        })
    }

    #[test]
    fn text_may_come_from_a_windows_editor() {
        for id in samples() {
            let saved = format!("\u{feff}\"{}\"\r\n", id.to_text().to_uppercase());
            assert_eq!(JobId::from_text(&saved), Ok(id));
        }
    }

    #[test]
    fn fuzz_bytes() {
        fuzz::bytes(2000, &samples().map(JobId::to_bytes), |bytes| {
            assert!(bytes.len() == JobId::LEN || JobId::from_bytes(bytes).is_err());
            let mut whole = bytes.to_vec();
            whole.resize(JobId::LEN, 0);
            if let Ok(id) = JobId::from_bytes(&whole) {
                assert_eq!(id.to_bytes()[..44], whole[..44]);
                assert_eq!(JobId::from_bytes(&id.to_bytes()), Ok(id));
            }
        });
    }

    #[test]
    fn fuzz_text() {
        fuzz::text(500, &samples().map(JobId::to_text), |text| {
            if let Ok(id) = JobId::from_text(text) {
                assert!(text.to_lowercase().contains(&id.to_text()[..88]));
            }
        });
    }
}

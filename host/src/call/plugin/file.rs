//! A plugin's file: a line with its version, a checksum of the rest, and then [`Contents`] in postcard's encoding.
//!
//! The source is what the file means. All else was compiled from it, and can be again.

use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// How every version starts.
pub const MAGIC: &[u8] = b"Roundel plugin, format_version ";
const VERSION: &str = "1";
/// So that a wrong path, such as a device's, is an error and no endless read.
pub const MOST_BYTES: u64 = 256 << 20;

/// Stands for the code of this release's kernels, and so for what they and the host agree on.
pub const DEVICE_HASH: u64 = include!(concat!(env!("OUT_DIR"), "/device_hash.rs"));

/// What `roundel build` makes of a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    /// The Rust file.
    pub source: String,
    /// The [`DEVICE_HASH`] of the release that compiled the PTX.
    pub device_hash: u64,
    /// The hash of an algorithm or a reduction, a target, and its PTX under zlib.
    pub ptx: Vec<(u64, String, Vec<u8>)>,
    /// The processor that the libraries are for, such as `x86_64`.
    pub architecture: String,
    /// Each reduction's name and hash, and its shared library under zlib.
    pub reductions: Vec<(String, u64, Vec<u8>)>,
}

impl Contents {
    /// The file's bytes.
    pub fn encode(&self) -> Vec<u8> {
        let body =
            postcard::to_stdvec(self).expect("strings, numbers and lists all have an encoding");
        [
            MAGIC,
            VERSION.as_bytes(),
            b"\n",
            &xxh3_64(&body).to_le_bytes(),
            &body,
        ]
        .concat()
    }

    /// The reverse. The error starts with "it".
    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        const DAMAGED: &str = "it is damaged or cut short; copy it again, as a binary file";
        let Some(rest) = bytes.strip_prefix(MAGIC) else {
            return Err("it is not a plugin; `roundel build` makes one of a Rust file".into());
        };
        let (version, rest) =
            rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
        let rest = rest.strip_prefix(b"\n").ok_or(DAMAGED)?;
        if version != VERSION.as_bytes() {
            let found = version.escape_ascii();
            return Err(format!(
                "its format_version is {found}, and this build reads {VERSION}"
            ));
        }
        let (checksum, body) = rest.split_first_chunk().ok_or(DAMAGED)?;
        let is_whole = u64::from_le_bytes(*checksum) == xxh3_64(body);
        (is_whole.then(|| postcard::from_bytes(body).ok()).flatten()).ok_or(DAMAGED.into())
    }
}

pub(super) fn read(path: &Path) -> Result<Vec<u8>, String> {
    let bytes = roundel_settings::text::read_at_most(path, MOST_BYTES)?;
    match bytes.len() as u64 > MOST_BYTES {
        true => Err(format!("it is larger than {} MiB", MOST_BYTES >> 20)),
        false => Ok(bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_damage_never_gives_other_contents() {
        let contents = Contents {
            source: "fn\n".into(),
            device_hash: 7,
            ptx: vec![(1, "sm_90".into(), vec![2, 3])],
            architecture: "x86_64".into(),
            reductions: vec![("or".into(), 4, vec![5])],
        };
        assert_eq!(Contents::decode(&contents.encode()).as_ref(), Ok(&contents));
        fuzz::bytes(2000, &[contents.encode()], |bytes| {
            match Contents::decode(bytes) {
                Ok(found) => assert_eq!(found, contents),
                Err(why) => assert!(why.starts_with("it")),
            }
        });
    }

    #[test]
    fn a_later_version_is_named() {
        let why = Contents::decode(&[MAGIC, b"2\nanything"].concat()).unwrap_err();
        assert_eq!(why, "its format_version is 2, and this build reads 1");
    }
}

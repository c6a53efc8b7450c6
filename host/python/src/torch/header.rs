//! What goes before each message's bytes.

use std::fmt;

/// PyTorch's name for a type, padded with zeros. Its longest has 22 bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TypeName([u8; 32]);

impl TypeName {
    pub fn new(name: &str) -> Self {
        Self(std::array::from_fn(|index| {
            name.as_bytes().get(index).copied().unwrap_or(0)
        }))
    }
}

impl fmt::Display for TypeName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(String::from_utf8_lossy(&self.0).trim_end_matches('\0'))
    }
}

/// A message's tag, its length in bytes, and the type of its elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub tag: i64,
    pub len: usize,
    pub data_type: TypeName,
}

/// A header's bytes. They are a vector so that they stay in place while the transfer runs.
pub type Encoded = Vec<[u8; 8]>;

impl Header {
    /// Zeros, as many as a header has bytes.
    pub fn room() -> Encoded {
        vec![[0; 8]; 6]
    }

    pub fn encode(&self) -> Encoded {
        let mut words = Self::room();
        words[0] = self.tag.to_le_bytes();
        words[1] = (self.len as u64).to_le_bytes();
        words[2..]
            .as_flattened_mut()
            .copy_from_slice(&self.data_type.0);
        words
    }

    pub fn decode(words: &[[u8; 8]]) -> Self {
        let name = words[2..].as_flattened();
        Self {
            tag: i64::from_le_bytes(words[0]),
            len: u64::from_le_bytes(words[1]) as usize,
            data_type: TypeName(std::array::from_fn(|index| name[index])),
        }
    }
}

//! Records of real runs.
//!
//! Each rank writes a file of JSON lines: a [`Header`], and then an [`Entry`] as each request ends.

mod recorder;

use std::borrow::Cow;

use roundel_transports::Lane;
use serde::{Deserialize, Serialize};

pub(crate) use self::recorder::Recorder;
use crate::call::element::Reduction;
use crate::plan::Key;
use crate::plan::stored::by_name;
use crate::{Collective, DataType, Protocol, Summation};

/// Rises with any change that an older build would refuse or misread.
pub(crate) const FORMAT_VERSION: u64 = 1;
/// Of one rank's file.
pub(crate) const MOST_BYTES: u64 = 1 << 30;
pub(crate) const EXTENSION: &str = "jsonl";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    pub format_version: u64,
    /// The same for all ranks of one communicator.
    pub job: String,
    pub rank: usize,
    pub ranks: usize,
    /// When the rank's times start, since 1970.
    #[serde(default)]
    pub origin_ns: u64,
}

/// A collective, a send or a receive.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// That of its group.
    pub start_ns: u64,
    pub end_ns: u64,
    #[serde(with = "by_name")]
    pub collective: Collective,
    /// The elements of one block.
    pub count: u64,
    #[serde(rename = "type", with = "by_name")]
    pub data_type: DataType,
    #[serde(default = "no_reduction", with = "by_name")]
    pub op: Reduction,
    #[serde(default)]
    pub root: usize,
    #[serde(default, with = "by_name")]
    pub summation: Summation,
    /// The sender and the receiver.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pair: Option<[usize; 2]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plan: Option<Ran>,
    /// What writing the last entry took, which is no part of the program's own time.
    #[serde(default)]
    pub writing_ns: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub slices: Vec<Slice>,
}

fn no_reduction() -> Reduction {
    Reduction::None
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ran {
    pub algorithm: Cow<'static, str>,
    #[serde(with = "by_name")]
    pub protocol: Protocol,
    pub channels: u32,
}

/// Its channel, its role if there are several, its primitive, and its start and end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Slice(
    pub u32,
    pub Option<u8>,
    pub Cow<'static, str>,
    pub u64,
    pub u64,
);

impl Entry {
    pub(crate) fn key(&self) -> Key {
        Key {
            block_len: (self.count as usize).saturating_mul(self.data_type.size()),
            lane: self.pair.map_or(Lane::COLLECTIVES, |[sender, receiver]| {
                Lane::between(sender, receiver)
            }),
            root: self.root,
            collective: self.collective,
            data_type: self.data_type,
            reduction: self.op,
            summation: self.summation,
            custom: None,
            stages: Default::default(),
            force: None,
        }
    }
}

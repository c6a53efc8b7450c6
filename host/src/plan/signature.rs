//! What ranks must agree on for a call, and how to say where they do not.

use std::collections::BTreeMap;
use std::sync::Mutex;

use roundel_transports::{CallFormatter, Lane, Record, lock};
use xxhash_rust::xxh3::xxh3_64;

use super::{Key, MOST_RANKS, Plan};
use crate::call::Operation;
use crate::call::element::Reduction;
use crate::call::stage::Stages;
use crate::{Algorithm, Collective, DataType, Protocol, Summation};

/// The calls that are made of sends and receives, by their number in a signature, less one.
const EXCHANGES: [&str; 4] = ["all_to_all", "gather", "scatter", "uneven all_gather"];
const COUNT_MASK: u64 = (1 << 48) - 1;
const ROOT_MASK: u64 = 0xfff;
const _: () = assert!(MOST_RANKS as u64 <= ROOT_MASK + 1);

/// A call's signature, without its sequence number, as it travels.
///
/// Word 0 holds the collective, type, reduction and summation in a byte each, and the root in the next 12 bits.
/// In an exchange, the upper half of its first byte has the kind, and its last 20 bits have the number. With a
/// user's reduction, those bits are from its hash.
/// Word 1 is the count, with a mark of the epilogue and one of the codec in its last two bytes. Word 2 is the hash of the algorithm's IR. Word 3 holds the protocol, the direct flags and the channels
/// in a byte each, and the chunk length in its upper half.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Signature(pub [u64; 4]);

/// Marks the sends of a gather, scatter or all-to-all, so that they match only those of the same call.
///
/// The default marks nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct Exchange {
    /// Its bits of a signature's first word.
    bits: u64,
    /// What it flips in a signature's hash.
    pub hash: u64,
}

impl Exchange {
    /// That of an operation, if it is an exchange and has this number among the rank's.
    #[inline(always)]
    pub(crate) fn of(operation: Operation<'_>, number: u32) -> Option<Self> {
        let (kind, root) = match operation {
            Operation::AllToAll { .. } | Operation::AllToAllRanges { .. } => (1, 0),
            Operation::Gather { root, .. } => (2, root),
            Operation::Scatter { root, .. } => (3, root),
            Operation::AllGatherBySends { .. } => (4, 0),
            _ => return None,
        };
        let bits = kind << 4 | (root as u64 & ROOT_MASK) << 32 | u64::from(number) << 44;
        let hash = xxh3_64(&bits.to_le_bytes());
        Some(Self { bits, hash })
    }
}

impl Signature {
    pub(crate) fn new(key: &Key, plan: Option<&Plan>) -> Self {
        let pack =
            |bytes: [u64; 3], upper: u64| bytes[0] | bytes[1] << 8 | bytes[2] << 16 | upper << 32;
        let what = pack(
            [
                key.collective as u64,
                key.data_type as u64,
                key.reduction as u64,
            ],
            key.root as u64,
        ) | (key.summation() as u64) << 24
            | key.custom.map_or(0, |custom| custom.0.hash << 44);
        let (algorithm, how) = plan.map_or((0, 0), |plan| {
            let how = pack(
                [
                    plan.protocol as u64,
                    u64::from(plan.direct)
                        | u64::from(plan.has_rendezvous) << 1
                        | u64::from(plan.multicasts) << 2,
                    plan.channels.into(),
                ],
                plan.geometry.chunk_len.into(),
            );
            (plan.algorithm.0.hash, how)
        });
        let [epilogue, codec] = (key.stages.hashes()).map(|hash| hash.min(1 + hash % 255));
        Self([
            what,
            (key.block_len / key.data_type.size()) as u64 | epilogue << 48 | codec << 56,
            algorithm,
            how,
        ])
    }

    #[inline(always)]
    pub(crate) fn within(mut self, exchange: Exchange) -> Self {
        self.0[0] |= exchange.bits;
        self
    }

    /// The kind of exchange that it is part of.
    fn exchange(&self) -> Option<&'static str> {
        EXCHANGES
            .get(usize::from(self.0[0] as u8 >> 4).checked_sub(1)?)
            .copied()
    }

    /// The key of one of this rank's own calls, without what it forced.
    pub(crate) fn key(&self, lane: Lane) -> Option<Key> {
        let [what, count, ..] = self.0;
        let byte = |index: usize| usize::from(what.to_le_bytes()[index]);
        let collective = *Collective::KNOWN
            .iter()
            .find(|&&known| known as usize == byte(0) & 0xf)?;
        let data_type = *DataType::ALL.get(byte(1))?;
        Some(Key {
            block_len: (count & COUNT_MASK) as usize * data_type.size(),
            lane,
            root: if collective.is_rooted() {
                (what >> 32 & ROOT_MASK) as usize
            } else {
                0
            },
            collective,
            data_type,
            reduction: *Reduction::ALL.get(byte(2))?,
            summation: *Summation::ALL.get(byte(3))?,
            custom: None,
            stages: Stages::default(),
            force: None,
        })
    }

    /// The hash of its algorithm, its protocol and its channels, if it had a plan.
    pub(crate) fn plan(&self) -> Option<(u64, Protocol, u32)> {
        let [protocol, _, channels @ (1..), ..] = self.0[3].to_le_bytes() else {
            return None;
        };
        Some((
            self.0[2],
            *Protocol::ALL.get(usize::from(protocol))?,
            channels.into(),
        ))
    }

    /// What its call's digests start from, which tells users' reductions and stages apart by their whole hashes.
    pub(crate) fn hash_with(&self, key: &Key) -> u64 {
        let [epilogue, codec] = key.stages.hashes();
        xxh3_64(bytemuck::bytes_of(&self.0))
            ^ key.custom.map_or(0, |custom| custom.0.hash)
            ^ epilogue
            ^ codec
    }

    pub(crate) fn has_stages(&self) -> bool {
        self.0[1] > COUNT_MASK
    }

    /// Causes come before their effects: a different count may well give a different plan.
    fn fields(
        &self,
        algorithm_name: &dyn Fn(u64) -> Option<&'static str>,
    ) -> [(&'static str, String); 13] {
        let [what, count, algorithm, how] = self.0;
        let byte = |word: u64, index: u32| usize::from((word >> (8 * index)) as u8);
        let known = |name: Option<&str>| name.unwrap_or("an unknown one").to_owned();
        let stage = |index| match byte(count, index) {
            0 => "none".to_owned(),
            mark => format!("one with hash {mark:02x}"),
        };
        let collective = if byte(what, 2) == Reduction::Barrier as usize {
            Some("barrier")
        } else {
            Collective::KNOWN
                .iter()
                .find(|&&known| known as usize == byte(what, 0))
                .map(|known| known.name())
        };
        [
            ("collective", known(self.exchange().or(collective))),
            (
                "type",
                known(DataType::ALL.get(byte(what, 1)).map(|known| known.name())),
            ),
            ("count", (count & COUNT_MASK).to_string()),
            (
                "op",
                match Reduction::ALL.get(byte(what, 2)) {
                    Some(Reduction::Custom) => {
                        format!("a user's function with hash {:05x}", what >> 44)
                    }
                    other => known(other.map(|known| known.name())),
                },
            ),
            ("root", (what >> 32 & ROOT_MASK).to_string()),
            (
                "place among gathers, scatters and all-to-alls",
                (what >> 44).to_string(),
            ),
            (
                "summation",
                known(Summation::ALL.get(byte(what, 3)).map(|known| known.name())),
            ),
            ("epilogue or its row length", stage(6)),
            ("codec", stage(7)),
            (
                "algorithm",
                algorithm_name(algorithm)
                    .map_or_else(|| format!("one with hash {algorithm:016x}"), str::to_owned),
            ),
            (
                "protocol",
                known(Protocol::ALL.get(byte(how, 0)).map(|known| known.name())),
            ),
            ("channels", byte(how, 2).to_string()),
            ("plan", format!("{how:#x}")),
        ]
    }
}

/// A call in words, such as "collective 3 (all_reduce, float, count 100)". Calls count from 1.
pub(crate) fn describe(call: &Record) -> String {
    let [(_, collective), (_, data_type), (_, count), ..] =
        Signature(call.signature).fields(&|_| None);
    let (number, is_exchange) = (
        call.sequence + 1,
        Signature(call.signature).exchange().is_some(),
    );
    match call.lane.pair() {
        None if is_exchange => format!("collective {number} ({collective})"),
        Some([sender, receiver]) if is_exchange => format!(
            "send {number} from rank {sender} to rank {receiver} ({collective}, {data_type}, count {count})"
        ),
        None => {
            format!("collective {number} ({collective}, {data_type}, count {count})")
        }
        Some([sender, receiver]) => format!(
            "send {number} from rank {sender} to rank {receiver} ({data_type}, count {count})"
        ),
    }
}

/// Says how two ranks' calls at one place differ, if they do.
fn disagreement(
    mut calls: [(usize, Record); 2],
    algorithm_name: &dyn Fn(u64) -> Option<&'static str>,
) -> Option<String> {
    calls.sort_by_key(|&(rank, _)| rank);
    let [(low, call), (high, _)] = calls;
    let [first, second] = calls.map(|(_, call)| Signature(call.signature).fields(algorithm_name));
    let ((field, first), (_, second)) = first
        .into_iter()
        .zip(second)
        .find(|(first, second)| first != second)?;
    Some(format!(
        "ranks disagree on the {field} of {}: rank {low} has {first}, and rank {high} has {second}",
        describe(&call)
    ))
}

/// The names of the algorithms that this process has registered, by hash.
static NAMES: Mutex<BTreeMap<u64, &str>> = Mutex::new(BTreeMap::new());

/// Reads signatures for the threads that compare them.
#[derive(Debug)]
pub(crate) struct SignatureFormatter;

impl SignatureFormatter {
    pub(crate) fn learn(algorithm: Algorithm) {
        lock(&NAMES).insert(algorithm.0.hash, algorithm.name());
    }
}

impl CallFormatter for SignatureFormatter {
    fn describe(&self, call: &Record) -> String {
        describe(call)
    }

    fn disagreement(&self, calls: [(usize, Record); 2]) -> Option<String> {
        disagreement(calls, &|hash| lock(&NAMES).get(&hash).copied())
    }

    fn needs_all(&self, call: &Record) -> bool {
        let [what, count, ..] = call.signature;
        let whole = [
            Collective::AllReduce,
            Collective::AllGather,
            Collective::ReduceScatter,
            Collective::AllToAll,
        ];
        count & COUNT_MASK > 0
            && whole
                .iter()
                .any(|&collective| collective as u8 == what as u8)
    }
}

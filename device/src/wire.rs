//! The bytes of a connection, the same on the GPU and the CPU. Words are little-endian.
//!
//! A connection goes one way and speaks one protocol. It has [`SLOTS`] slots and a 64-bit step counter at each
//! end that persists across calls; step `s` uses slot `s % SLOTS`. The sender may fill it once
//! `head + SLOTS > s`, and the receiver sets `head` to `s + 1` when it has read it. Every slot opens with a
//! header that holds the digest of the call's signature, which the receiver checks before the call can succeed.

/// Changes whenever ranks of two builds could not work together.
pub const VERSION: u32 = 12;

/// The slots of a FIFO.
pub const SLOTS: u64 = 8;

/// Where the receiver publishes the steps that it has read. Each word that one end polls has 128 bytes to
/// itself, as CPUs fetch cache lines in pairs.
pub const HEAD: usize = 0;
/// Where the sender publishes the steps that it has written: under Simple on a GPU, and to or from a relay.
pub const TAIL: usize = 128;
/// The [`registration`] by which the sender lets the receiver read its buffers.
pub const SENDER_REGISTRATION: usize = 256;
/// The [`registration`] by which the receiver lets the sender write its output.
pub const RECEIVER_REGISTRATION: usize = 384;
/// Where the first slot starts.
pub const FIRST_SLOT: usize = 512;

/// Where a sender tells a relay how many bytes of a step's slot to carry, before it publishes the tail.
#[inline(always)]
pub const fn length_of(step: u64) -> usize {
    TAIL + 64 + (step % SLOTS) as usize * 8
}

/// What a call's headers carry: the hash of its signature, and its place in the order of calls.
///
/// Two calls with one signature never share a digest, since the factor is odd.
#[inline(always)]
pub const fn digest(signature_hash: u64, sequence: u64) -> u64 {
    signature_hash.wrapping_add(sequence.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// How data and its readiness travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
#[cfg_attr(
    not(target_arch = "nvptx64"),
    derive(serde::Serialize, serde::Deserialize)
)]
pub enum Protocol {
    /// Raw payload, then one release for all of it: full bandwidth.
    Simple = 0,
    /// A flag beside every 4 bytes, and no fence: the lowest latency, at half the bandwidth.
    Ll = 1,
    /// A flag after every 120 bytes.
    Ll128 = 2,
}

impl Protocol {
    /// Every protocol.
    pub const ALL: &[Self] = &[Self::Simple, Self::Ll, Self::Ll128];

    /// Its name in NCCL.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Simple => "Simple",
            Self::Ll => "LL",
            Self::Ll128 => "LL128",
        }
    }
}

/// The sizes that make up one protocol's slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    /// The bytes before a slot's first line.
    pub header: u32,
    /// The bytes of a line.
    pub line: u32,
    /// The payload in a line.
    pub payload: u32,
}

impl Format {
    /// The format of a protocol.
    #[inline(always)]
    pub const fn of(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Simple => Self {
                header: 128,
                line: 16,
                payload: 16,
            },
            Protocol::Ll => Self {
                header: 16,
                line: 16,
                payload: 8,
            },
            Protocol::Ll128 => Self {
                header: 128,
                line: 128,
                payload: 120,
            },
        }
    }

    /// The whole lines that carry `len` bytes of payload.
    #[inline(always)]
    pub const fn lines(self, len: u32) -> u32 {
        len.div_ceil(self.payload)
    }

    /// The distance between slots that hold `slot_len` bytes of lines, a multiple of 128.
    #[inline(always)]
    pub const fn stride(slot_len: u32) -> u32 {
        slot_len + 128
    }

    /// The bytes of a connection with such slots.
    pub const fn connection_len(slot_len: u32) -> usize {
        FIRST_SLOT + SLOTS as usize * Self::stride(slot_len) as usize
    }
}

/// Simple: a header, then raw payload. The sender releases [`TAIL`] and the receiver acquires it. CPUs that share the
/// memory use a flag in the header instead, which saves the receiver a cache miss.
///
/// A direct transfer takes a step like any other, but its slot holds only the header.
pub mod simple {
    use crate::element::{DataType, Fold};
    use crate::schedule::Buffer;

    /// Where the header holds the digest.
    pub const DIGEST: usize = 0;
    /// Where the header of a direct offer holds its [`offer_word`].
    pub const OFFERED: usize = 8;
    /// What that word holds, between CPU processes, if a direct transfer has gone through the slot after all.
    pub const STAGED: u64 = u64::MAX;
    /// Where the header of a slice for a reducer holds its [`fold_word`].
    pub const FOLD: usize = 16;
    /// Where the header holds its [`flag`], between CPUs that share the memory.
    pub const FLAG: usize = 24;
    /// Over a stream between CPUs, a payload may start less than this far ahead of its place, in the header's unused
    /// end. The receiving relay says how far, in the word of [`length_of`](super::length_of).
    pub const LEADS: usize = 64;
    /// What that word holds if the payload is in the rank's own buffer already.
    pub const LANDED: u64 = LEADS as u64;

    /// The flag of a step. Zeroed memory matches none.
    #[inline(always)]
    pub const fn flag(step: u64) -> u64 {
        step.wrapping_add(1)
    }

    /// Tells the reader of an offer which buffer to read, and from which chunk.
    #[inline(always)]
    pub const fn offer_word(buffer: Buffer, chunk: u32) -> u64 {
        (chunk as u64) << 32 | buffer as u64
    }

    /// The buffer and the chunk of an [`offer_word`].
    #[inline(always)]
    pub const fn offered(word: u64) -> (Buffer, u32) {
        let is_input = word as u32 == Buffer::Input as u32;
        (
            if is_input {
                Buffer::Input
            } else {
                Buffer::Output
            },
            (word >> 32) as u32,
        )
    }

    /// Tells a reducer how to fold a payload of `len` bytes. In a [mean](crate::mean), all its members weigh the same.
    #[inline(always)]
    pub const fn fold_word(len: u32, data_type: DataType, fold: Fold, is_mean: bool) -> u64 {
        len as u64 | (data_type as u64) << 32 | (fold as u64) << 40 | (is_mean as u64) << 48
    }
}

/// LL: a line is two 64-bit words, each with 4 bytes of payload below a 32-bit flag.
///
/// The header is one such line, whose payload is the digest. A last line travels whole.
pub mod ll {
    /// The flag of a step.
    #[inline(always)]
    pub const fn flag(step: u64) -> u32 {
        step.wrapping_add(1) as u32
    }

    /// The two words that carry 8 bytes of payload.
    #[inline(always)]
    pub const fn encode(payload: u64, flag: u32) -> [u64; 2] {
        let flag = (flag as u64) << 32;
        [(payload & 0xffff_ffff) | flag, (payload >> 32) | flag]
    }

    /// Whether both words of a line bear the flag.
    #[inline(always)]
    pub const fn has_arrived(line: [u64; 2], flag: u32) -> bool {
        ((line[0] >> 32) as u32 == flag) & ((line[1] >> 32) as u32 == flag)
    }

    /// The payload of a line.
    #[inline(always)]
    pub const fn decode(line: [u64; 2]) -> u64 {
        (line[0] & 0xffff_ffff) | (line[1] << 32)
    }

    /// Whether the sender must stamp every line of this step's slot, used or not.
    ///
    /// Flags repeat every 2^32 steps. Renewing all eight slots every 2^31 leaves no flag old enough to match.
    #[inline(always)]
    pub const fn must_stamp_all(step: u64) -> bool {
        step & 0x7fff_fff8 == 0x7fff_fff8
    }
}

/// LL128: a line is 120 consecutive bytes of payload, then a 64-bit flag.
///
/// The header is one such line, with the digest in the word before the flag. A last line travels whole.
///
/// Between GPUs, two lines carry 15 packs of 16 bytes: seven each, and half of the middle one before each flag.
pub mod ll128 {
    /// Where a line holds its flag.
    pub const FLAG: usize = 120;
    /// Where the header holds the digest.
    pub const DIGEST: usize = 112;

    /// The flag of a step.
    #[inline(always)]
    pub const fn flag(step: u64) -> u64 {
        step + 1
    }
}

/// A registration lets a peer touch a rank's buffers, for one call.
///
/// The owner writes the addresses and lengths, then releases the state as [`open`](registration::open). Before any
/// access the peer acquires that state and checks the lengths. The owner's call ends only once every slot
/// that it offered has been read, every write has been received, and the state is [`CLOSED`](registration::CLOSED).
pub mod registration {
    /// Where a registration holds its state.
    pub const STATE: usize = 0;
    /// Where a registration holds the input's address and length, then the output's.
    pub const BUFFERS: usize = 8;
    /// The state in which nothing may be touched.
    pub const CLOSED: u64 = 0;

    /// The state that admits the call with this digest.
    #[inline(always)]
    pub const fn open(digest: u64) -> u64 {
        digest << 2 | 1
    }

    /// The state while a peer is touching the buffers, where an owner can revoke a registration on abort.
    #[inline(always)]
    pub const fn in_use(digest: u64) -> u64 {
        digest << 2 | 2
    }
}

/// What one GPU's block tells a peer's in a [rendezvous](crate::launch::rendezvous). It lies in that peer's memory.
///
/// It holds four [`ll`] lines, whose flag is the number of the rendezvous, and a state that only grows.
pub mod mailbox {
    /// Its bytes.
    pub const LEN: usize = 128;
    /// The line with the call's digest.
    pub const DIGEST: u64 = 0;
    /// The line with the [`Lent`](crate::launch::rendezvous::Lent) input.
    pub const INPUT: u64 = 16;
    /// The same for the output.
    pub const OUTPUT: u64 = 32;
    /// The line with the factor by which the input is to be scaled, repeated to fill a word.
    pub const FACTOR: u64 = 48;
    /// Where it holds [`finished`] or [`withdrawn`].
    pub const STATE: u64 = 64;

    /// The block has done all that it had to in the peer's buffers.
    #[inline(always)]
    pub const fn finished(number: u64) -> u64 {
        2 * number
    }

    /// It has failed without touching them, and takes its own back.
    #[inline(always)]
    pub const fn withdrawn(number: u64) -> u64 {
        2 * number + 1
    }
}

/// A FIFO through a switch, under Simple. Each rank of the node has a copy of its memory, at a multicast address.
///
/// One rank, its owner, reads the fold of all copies or writes them all. The others touch only their own. What they
/// publish there, counters and digests, bears their rank, so that the least or the greatest names one of them.
pub mod switch {
    /// The bits that hold the rank.
    const TAG: u32 = 16;

    /// A counter as a rank publishes it.
    #[inline(always)]
    pub const fn counter(step: u64, rank: u32) -> u64 {
        step << TAG | rank as u64
    }

    /// The step of such a counter.
    #[inline(always)]
    pub const fn step(counter: u64) -> u64 {
        counter >> TAG
    }

    /// A digest as a rank publishes it.
    #[inline(always)]
    pub const fn digest(digest: u64, rank: u32) -> u64 {
        counter(step(digest), rank)
    }

    /// The rank that published a word.
    #[inline(always)]
    pub const fn rank(word: u64) -> u32 {
        word as u16 as u32
    }
}

//! The parts of a primitive. The language's IR and both machines use these types.

/// Every primitive folds what it receives with a local operand, stores the result and sends it, each part
/// being optional.
///
/// The fold goes from left to right through the peers as listed, with the local operand before the first
/// peer of a higher rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    not(target_arch = "nvptx64"),
    derive(serde::Serialize, serde::Deserialize)
)]
pub struct Primitive {
    /// How data arrives.
    pub inbound: Option<Inbound>,
    /// Where the local operand is read.
    pub source: Option<Buffer>,
    /// Where the result is stored.
    pub target: Option<Buffer>,
    /// How the result leaves.
    pub outbound: Option<Outbound>,
    /// Whether floats narrower than `f32` are folded in `f32` and rounded once.
    pub wide: bool,
}

/// A rank's memory. A chunk has the same index in each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    not(target_arch = "nvptx64"),
    derive(serde::Serialize, serde::Deserialize)
)]
#[repr(u32)]
pub enum Buffer {
    /// The caller's input. Reading it applies the rank's scale factor.
    Input = 0,
    /// The caller's output.
    Output = 1,
    /// Room for one pass, reused by the next.
    Scratch = 2,
    /// Room for one chunk at a time, which holds floats narrower than `f32` unrounded, as `f32`.
    ///
    /// A primitive that uses it moves one chunk and folds wide, with it as the first operand. One that writes it
    /// sends nothing.
    Accumulator = 3,
}

/// How data arrives. The direct forms fall back to the FIFO on links without direct access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    not(target_arch = "nvptx64"),
    derive(serde::Serialize, serde::Deserialize)
)]
pub enum Inbound {
    /// Through the FIFO.
    Fifo,
    /// The one peer writes this rank's output, which is the target. There is no source.
    Written,
    /// This rank reads the buffer that each peer offers.
    Read,
    /// From no peer: what the target holds stands in for a message. Nothing is sent, and neither buffer is the accumulator.
    Held,
}

/// How data leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(
    not(target_arch = "nvptx64"),
    derive(serde::Serialize, serde::Deserialize)
)]
pub enum Outbound {
    /// Through the FIFO.
    Fifo,
    /// Straight into each peer's output.
    Write,
    /// Each peer reads the source, which is the input or the output. There is no inbound part or target.
    Offer,
}

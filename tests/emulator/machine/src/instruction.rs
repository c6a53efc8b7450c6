//! Decoded instructions.

use arrayvec::ArrayVec;

use crate::alu::Lanewise;
use crate::alu::reduce::Reduce;

pub(crate) type Register = u32;

#[derive(Clone, Copy)]
pub(crate) enum Operand {
    Register(Register),
    /// An index into the kernel's constants, of which the first is zero.
    Constant(u32),
}

impl Operand {
    pub(crate) const ZERO: Self = Self::Constant(0);
}

#[derive(Clone, Copy)]
pub(crate) struct Guard {
    pub predicate: Register,
    pub is_negated: bool,
}

pub(crate) struct Instruction {
    pub op: Op,
    pub guard: Option<Guard>,
    pub outputs: ArrayVec<Register, 8>,
    pub inputs: ArrayVec<Operand, 9>,
    pub line: u32,
    /// How many machine instructions the assembler is taken to make of it.
    pub issues: u8,
}

/// An atomic's new value, from its old one and its operands, all cut to its width.
pub(crate) type Update = fn(u64, u64, u64) -> u64;

pub(crate) enum Op {
    Compute(Lanewise),
    /// Splits its input into outputs of so many bits, the lowest first.
    Unpack(u32),
    Special(Special),
    /// The first input of an access is its address.
    Load(Access),
    Store(Access),
    Atomic(Access, Update),
    Fence(Order),
    /// Passes a call's argument or result.
    CopyFrame {
        from: u32,
        to: u32,
        len: u32,
    },
    Branch {
        target: u32,
        is_uniform: bool,
    },
    BranchByIndex(Box<[u32]>),
    /// `link` holds each lane's return address.
    Call {
        target: u32,
        link: Register,
    },
    Return {
        link: Register,
    },
    Exit,
    Trap,
    /// `griddepcontrol.wait`, which has nothing to wait for, since no kernel here starts early.
    AwaitEarlierWork,
    Nothing,
    /// Its inputs are the barrier's number, the thread count or zero for all, and a reduction's predicate.
    Barrier {
        kind: BarrierKind,
        is_aligned: bool,
    },
    /// Its last input is the mask of members.
    Meet(Meeting),
}

#[derive(Clone, Copy)]
pub(crate) enum Special {
    Thread(usize),
    Threads(usize),
    Block(usize),
    Blocks(usize),
    Lane,
    ActiveLanes,
}

/// Where shared memory, local memory and the tables appear among generic addresses.
pub(crate) const SHARED_WINDOW: u64 = 0xffff_0000_0000_0000;
pub(crate) const FRAME_WINDOW: u64 = 0xfffe_0000_0000_0000;
pub(crate) const TABLE_WINDOW: u64 = 0xfffd_0000_0000_0000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Shared,
    Frame,
    Parameters,
    /// The module's global variables. Only an address can tell them from other global memory.
    Tables,
}

/// The copies of memory that an access is for. Only a multicast address has several.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    One,
    /// `multimem.st`
    All,
    /// `multimem.ld_reduce`
    Reduced(Reduce),
}

#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub space: Space,
    pub reach: Reach,
    pub offset: u64,
    /// The bits of the address, which a 32-bit register narrows.
    pub address_mask: u64,
    pub element_len: u32,
    /// The bytes of all its elements.
    pub len: u32,
    pub is_signed: bool,
    /// The threads that may access the same bytes without a race; nothing for a weak access.
    pub scope: Option<Scope>,
    pub order: Order,
}

/// The scopes at which an instruction releases and acquires.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub release: Option<Scope>,
    pub acquire: Option<Scope>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Cta,
    Gpu,
    Sys,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BarrierKind {
    Sync,
    Arrive,
    Count,
    All,
    Any,
}

/// What the members of a warp's meeting do together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Meeting {
    Sync,
    All,
    Any,
    Uniform,
    Ballot,
    /// `redux.sync.or`
    Union,
    Shuffle(Shuffle),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

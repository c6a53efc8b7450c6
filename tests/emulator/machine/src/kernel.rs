//! An entry, linked with the functions that it calls.

use std::sync::Arc;

use crate::instruction::{Instruction, Op, Space};
use crate::lanes::Row;

/// Where one of a kernel's parameters lies in [`Launch::parameters`](crate::Launch::parameters).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Its first byte.
    pub offset: usize,
    /// Its bytes.
    pub size: usize,
}

/// An entry.
pub struct Kernel {
    pub(crate) name: String,
    pub(crate) parameters: Vec<Parameter>,
    pub(crate) shared_len: u32,
    pub(crate) max_threads: u32,
    pub(crate) text: Arc<str>,
    /// Callees come before their callers.
    pub(crate) code: Vec<Instruction>,
    pub(crate) start: u32,
    pub(crate) constants: Vec<Row>,
    /// The bytes of the module's global variables that it uses.
    pub(crate) tables: Vec<u8>,
    pub(crate) registers: u32,
    /// Each thread's bytes of local variables and of calls' parameters.
    pub(crate) frame_len: u32,
}

impl Kernel {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its parameters, in order.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The bytes of its static shared memory.
    pub fn shared_len(&self) -> u32 {
        self.shared_len
    }

    /// The most threads in a block: its `.maxntid` or `.reqntid`, or else 1,024.
    pub fn max_threads(&self) -> u32 {
        self.max_threads
    }

    /// Whether every thread waits for the work before its launch, before it can have touched any memory.
    pub fn awaits_earlier_work(&self) -> bool {
        let is_harmless = |instruction: &&Instruction| match instruction.op {
            Op::Load(access) => access.space == Space::Parameters,
            Op::AwaitEarlierWork => instruction.guard.is_some(),
            Op::Compute(_) | Op::Unpack(_) | Op::Special(_) => true,
            _ => false,
        };
        let first = self.code[self.start as usize..]
            .iter()
            .find(|own| !is_harmless(own));
        first.is_some_and(|first| matches!(first.op, Op::AwaitEarlierWork))
    }

    pub(crate) fn follows_a_read(&self, pc: u32) -> bool {
        let before = self.code[..pc as usize].last();
        before.is_some_and(|before| matches!(before.op, Op::Load(_) | Op::Atomic(..)))
    }

    /// The number and text of an instruction's line.
    pub(crate) fn cite(&self, pc: u32) -> String {
        let line = self.code[pc as usize].line;
        let text = self.text.lines().nth(line as usize - 1).unwrap_or_default();
        let words: Vec<&str> = text.split_whitespace().collect();
        format!("PTX line {line} `{}`", words.join(" "))
    }
}

//! Links an entry and its callees into one [`Kernel`].
//!
//! Recursion is refused, so each function has fixed registers and a fixed frame, above those of its callees.

mod access;
mod allocate;
mod body;
mod decode;
mod issues;
mod multimem;
mod operand;
mod scope;
mod synchronise;
mod tables;

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::instruction::{Instruction, Operand, Register};
use crate::lanes::{Row, WARP};
use crate::module::{Function, Variable};
use crate::tokens::{Parsed, Tokens};
use crate::{Kernel, Module, Parameter};

/// The most local memory that a thread may have.
const MAX_FRAME: u32 = 512 << 10;

pub(crate) fn kernel(module: &Module, entry: &Function) -> Parsed<Kernel> {
    let mut linker = Linker {
        module,
        code: Vec::new(),
        constants: Vec::new(),
        known_constants: FxHashMap::default(),
        shared: FxHashMap::default(),
        shared_len: 0,
        dynamic_shared: None,
        tables: Vec::new(),
        table_addresses: FxHashMap::default(),
        linked: FxHashMap::default(),
        callers: Vec::new(),
    };
    linker.constant(0);
    let linked = linker.link(entry)?;
    if let Some((constant, align)) = linker.dynamic_shared {
        linker.shared_len = linker
            .shared_len
            .checked_next_multiple_of(align)
            .unwrap_or(u32::MAX);
        linker.constants[constant as usize] = [linker.shared_len.into(); WARP];
    }
    let parameters = linked.parameters.iter().map(|bytes| Parameter {
        offset: bytes.start as usize,
        size: bytes.len(),
    });
    Ok(Kernel {
        name: entry.name.clone(),
        parameters: parameters.collect(),
        shared_len: linker.shared_len,
        max_threads: entry.max_threads,
        text: module.text.clone(),
        code: linker.code,
        start: linked.start,
        constants: linker.constants,
        tables: linker.tables,
        registers: linked.registers_end,
        frame_len: linked.frame_end,
    })
}

struct Linker<'a> {
    module: &'a Module,
    code: Vec<Instruction>,
    constants: Vec<Row>,
    known_constants: FxHashMap<u64, Operand>,
    /// The offsets of the module's shared variables that this kernel uses.
    shared: FxHashMap<&'a str, u32>,
    shared_len: u32,
    /// The constant that will hold the offset of dynamic shared memory, and that offset's alignment.
    dynamic_shared: Option<(u32, u32)>,
    tables: Vec<u8>,
    table_addresses: FxHashMap<&'a str, u64>,
    linked: FxHashMap<&'a str, Linked>,
    callers: Vec<&'a str>,
}

/// A function's place in the kernel.
#[derive(Clone, Default)]
struct Linked {
    start: u32,
    /// Its first register, which holds its return address.
    link: Register,
    registers_end: Register,
    frame_end: u32,
    parameters: Vec<Range<u32>>,
    results: Vec<Range<u32>>,
}

impl<'a> Linker<'a> {
    fn link(&mut self, function: &'a Function) -> Parsed<Linked> {
        if let Some(linked) = self.linked.get(function.name.as_str()) {
            return Ok(linked.clone());
        }
        let tokens = Tokens::new(&self.module.text, function.body);
        if self.callers.contains(&function.name.as_str()) {
            return Err(tokens.error(format_args!("`{}` is recursive", function.name)));
        }
        self.callers.push(&function.name);
        let mut linked = Linked::default();
        for callee in self.callees(tokens.clone())? {
            let callee = self.link(callee)?;
            linked.link = linked.link.max(callee.registers_end);
            linked.frame_end = linked.frame_end.max(callee.frame_end);
        }
        self.callers.pop();

        linked.start = self.code.len() as u32;
        let mut code = body::parse(self, function, &mut linked)?;
        if linked.frame_end > MAX_FRAME {
            return Err(tokens.error("a thread's local memory exceeds 512 KiB"));
        }
        issues::refine(&mut code, linked.start);
        linked.registers_end = allocate::registers(&mut code, linked.start, linked.link + 1);
        self.code.append(&mut code);
        self.linked.insert(&function.name, linked.clone());
        Ok(linked)
    }

    fn callees(&self, mut body: Tokens<'a>) -> Parsed<Vec<&'a Function>> {
        let (mut callees, mut in_call) = (Vec::new(), false);
        body.skip_block(|tokens| match tokens.peek() {
            "call" | "call.uni" => in_call = true,
            ";" => in_call = false,
            name if in_call => {
                callees.extend(self.module.function(name).filter(|callee| !callee.is_entry))
            }
            _ => {}
        })?;
        Ok(callees)
    }

    fn constant(&mut self, value: u64) -> Operand {
        *self.known_constants.entry(value).or_insert_with(|| {
            self.constants.push([value; WARP]);
            Operand::Constant(self.constants.len() as u32 - 1)
        })
    }

    /// The address of one of the module's shared variables.
    fn shared_address(&mut self, variable: &'a Variable) -> Operand {
        if variable.size == 0 {
            let (constant, align) = self.dynamic_shared.get_or_insert_with(|| {
                self.constants.push([0; WARP]);
                (self.constants.len() as u32 - 1, 1)
            });
            *align = variable.align.max(*align);
            return Operand::Constant(*constant);
        }
        let place = || variable.place(&mut self.shared_len);
        let offset = *self.shared.entry(&variable.name).or_insert_with(place);
        self.constant(offset.into())
    }
}

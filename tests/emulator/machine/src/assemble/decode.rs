//! Decodes a statement: computations, moves and control flow here, and the rest in the sibling modules.

use std::ops::Range;

use super::body::{Body, Decoded};
use super::operand::Written;
use super::scope::Symbol;
use crate::alu;
use crate::alu::carry::{self, Chained};
use crate::instruction::{Op, Operand, Register, Space, Special};
use crate::module::{Version, type_len};

pub(super) fn unknown<T>() -> Decoded<T> {
    Err("the interpreter does not know this instruction, or this form of it".into())
}

impl<'a> Body<'a, '_> {
    pub(super) fn decode(&mut self, opcode: &str, operands: &[Written<'a>]) -> Decoded<()> {
        let parts: Vec<&str> = opcode.split('.').collect();
        self.issues = super::issues::of(&parts, operands);
        let decoded = match parts[0] {
            "ld" | "st" | "atom" | "red" => self.access(&parts, operands),
            "multimem" => self.multimem(&parts, operands),
            "fence" | "membar" if operands.is_empty() => self.fence(&parts),
            "bar" | "barrier" | "vote" | "shfl" | "redux" => self.synchronise(&parts, operands),
            "bra" | "brx" | "call" | "ret" | "exit" | "trap" | "nanosleep" | "griddepcontrol" => {
                self.control(&parts, operands)
            }
            "mov" | "activemask" => self.mov(&parts, operands),
            _ if let Some(chained) = carry::find(&parts) => self.chain(chained, &parts, operands),
            _ => self.compute(&parts, operands),
        };
        decoded.map_err(|why| format!("`{opcode}`: {why}"))
    }

    pub(super) fn needs_target(&self, needed: u32) -> Decoded<()> {
        let target = self.linker.module.target();
        if needed > target.max(70) {
            return Err(format!(
                "it needs sm_{needed}, but the target is sm_{target}"
            ));
        }
        Ok(())
    }

    pub(super) fn needs_version(&self, needed: Version) -> Decoded<()> {
        let version = self.linker.module.version;
        if needed > version {
            return Err(format!(
                "it needs PTX {}.{}, but the version is {}.{}",
                needed.0, needed.1, version.0, version.1
            ));
        }
        Ok(())
    }

    fn compute(&mut self, opcode: &[&str], operands: &[Written]) -> Decoded<()> {
        let (function, target) = match (alu::find(opcode), alu::extreme_of_three(opcode)) {
            (_, Some(function)) if operands.len() == 4 => (function, 100),
            (Some(function), _) => (function, alu::first_target(opcode)),
            _ => return unknown(),
        };
        self.needs_target(target)?;
        let (output, inputs) = self.operands(function.arity, opcode, operands)?;
        self.emit(Op::Compute(function.apply), &[output], &inputs);
        Ok(())
    }

    fn chain(&mut self, chained: Chained, opcode: &[&str], operands: &[Written]) -> Decoded<()> {
        let (output, mut inputs) = self.operands(2, opcode, operands)?;
        let (flag, value) = (self.carry(), self.fresh_register());
        inputs.push(match opcode[0] {
            "addc" | "subc" => Operand::Register(flag),
            _ => Operand::ZERO,
        });
        // The destination may be a source, which the carry still needs.
        self.emit(Op::Compute(chained.value.apply), &[value], &inputs);
        self.issues = 0;
        if opcode[1] == "cc" {
            self.emit(Op::Compute(chained.carry.apply), &[flag], &inputs);
        }
        let copy = function!(|a: u64| a);
        self.emit(
            Op::Compute(copy.apply),
            &[output],
            &[Operand::Register(value)],
        );
        Ok(())
    }

    /// The destination and the sources of a computation.
    fn operands(
        &mut self,
        arity: usize,
        opcode: &[&str],
        operands: &[Written],
    ) -> Decoded<(Register, Vec<Operand>)> {
        if operands.len() != 1 + arity {
            return Err(format!(
                "it takes {} operands, not {}",
                1 + arity,
                operands.len()
            ));
        }
        let type_name = opcode[opcode.len() - 1];
        if let (Written::Name(name), Some(needed)) = (&operands[1], type_len(type_name))
            && let Some(Symbol::Register { len, .. }) = self.scopes.find(name)
            && len < needed
        {
            return Err(format!("`{name}` is too narrow for it"));
        }
        let inputs = self.inputs(&operands[1..], type_name)?;
        Ok((self.output(&operands[0])?, inputs))
    }

    fn mov(&mut self, opcode: &[&str], operands: &[Written]) -> Decoded<()> {
        let bits = 8 * opcode.last().and_then(|name| type_len(name)).unwrap_or(0);
        let (op, outputs, inputs): (Op, &[Written], &[Written]) = match (opcode, operands) {
            (["activemask", "b32"], [_]) => (Op::Special(Special::ActiveLanes), operands, &[]),
            (["mov", _], [_, Written::Name(name)]) if let Some(special) = special(name) => {
                (Op::Special(special), &operands[..1], &[])
            }
            (["mov", "b16" | "b32" | "b64"], [Written::Vector(parts), _])
                if matches!(parts.len(), 2 | 4) =>
            {
                (Op::Unpack(bits / parts.len() as u32), parts, &operands[1..])
            }
            (["mov", "b16" | "b32" | "b64"], [_, Written::Vector(parts)]) => {
                let pack = match (bits, parts.len()) {
                    (16, 2) => function!(|a: u8, b: u8| u16::from_le_bytes([a, b])),
                    (32, 2) => function!(|a: u16, b: u32| u32::from(a) | b << 16),
                    (64, 2) => function!(|a: u32, b: u64| u64::from(a) | b << 32),
                    (32, 4) => {
                        function!(|a: u8, b: u8, c: u8, d: u8| u32::from_le_bytes([a, b, c, d]))
                    }
                    (64, 4) => function!(|a: u16, b: u16, c: u16, d: u64| {
                        u64::from(a) | u64::from(b) << 16 | u64::from(c) << 32 | d << 48
                    }),
                    _ => return unknown(),
                };
                (Op::Compute(pack.apply), &operands[..1], parts)
            }
            _ => return self.compute(opcode, operands),
        };
        let (outputs, inputs) = (self.outputs(outputs)?, self.inputs(inputs, opcode[1])?);
        self.emit(op, &outputs, &inputs);
        Ok(())
    }

    fn control(&mut self, opcode: &[&str], operands: &[Written<'a>]) -> Decoded<()> {
        use Written::{Arguments, Name};
        let (opcode, is_uniform) = match opcode {
            [rest @ .., "uni"] => (rest, true),
            _ => (opcode, false),
        };
        match (opcode, operands) {
            (["bra"], [Name(label)]) => self.emit_branch(
                Op::Branch {
                    target: 0,
                    is_uniform,
                },
                &[],
                label,
            ),
            (["brx", "idx"], [index, Name(labels)]) => {
                let index = self.input(index, "u32")?;
                self.emit_branch(Op::BranchByIndex(Box::default()), &[index], labels);
            }
            (["call"], [Name(name)]) => self.call(name, &[], &[])?,
            (["call"], [Name(name), Arguments(arguments)]) => self.call(name, arguments, &[])?,
            (["call"], [Arguments(results), Name(name)]) => self.call(name, &[], results)?,
            (["call"], [Arguments(results), Name(name), Arguments(arguments)]) => {
                self.call(name, arguments, results)?
            }
            (["ret"], []) => self.emit(self.leave(), &[], &[]),
            (["exit"], []) => self.emit(Op::Exit, &[], &[]),
            (["trap"], []) => self.emit(Op::Trap, &[], &[]),
            (["griddepcontrol", "wait"], []) => {
                self.needs_target(90)?;
                self.emit(Op::AwaitEarlierWork, &[], &[]);
            }
            // A sleep may last no time at all.
            (["nanosleep", "u32"], [_]) => self.emit(Op::Nothing, &[], &[]),
            _ => return unknown(),
        }
        Ok(())
    }

    fn call(&mut self, name: &str, arguments: &[&str], results: &[&str]) -> Decoded<()> {
        let callee = self.linker.linked.get(name).cloned();
        let callee = callee.ok_or_else(|| format!("`{name}` has no body in this module"))?;
        let arguments = self.passed(arguments, &callee.parameters)?;
        let results = self.passed(results, &callee.results)?;
        let copy = |from: &Range<u32>, to: &Range<u32>| Op::CopyFrame {
            from: from.start,
            to: to.start,
            len: from.len() as u32,
        };
        for (own, theirs) in arguments.iter().zip(&callee.parameters) {
            self.emit(copy(own, theirs), &[], &[]);
        }
        self.emit(
            Op::Call {
                target: callee.start,
                link: callee.link,
            },
            &[],
            &[],
        );
        for (own, theirs) in results.iter().zip(&callee.results) {
            self.emit(copy(theirs, own), &[], &[]);
        }
        Ok(())
    }

    /// The caller's variables that match a callee's.
    fn passed(&self, names: &[&str], theirs: &[Range<u32>]) -> Decoded<Vec<Range<u32>>> {
        if names.len() != theirs.len() {
            return Err(format!(
                "it passes {} values where the function has {}",
                names.len(),
                theirs.len()
            ));
        }
        let find = |(name, theirs): (&&str, &Range<u32>)| match self.scopes.find(name) {
            Some(Symbol::Variable {
                space: Space::Frame,
                bytes,
            }) if bytes.len() == theirs.len() => Ok(bytes),
            _ => Err(format!(
                "`{name}` is not a `.param` variable of {} bytes",
                theirs.len()
            )),
        };
        names.iter().zip(theirs).map(find).collect()
    }
}

pub(super) fn special(name: &str) -> Option<Special> {
    if name == "%laneid" {
        return Some(Special::Lane);
    }
    let (name, axis) = name.split_once('.')?;
    let axis = ["x", "y", "z"].iter().position(|&known| known == axis)?;
    match name {
        "%tid" => Some(Special::Thread(axis)),
        "%ntid" => Some(Special::Threads(axis)),
        "%ctaid" => Some(Special::Block(axis)),
        "%nctaid" => Some(Special::Blocks(axis)),
        _ => None,
    }
}

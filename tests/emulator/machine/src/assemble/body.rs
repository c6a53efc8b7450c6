//! Reads a function's body: its declarations, labels and statements.

use std::ops::Range;

use super::operand::Written;
use super::scope::{Scopes, Symbol};
use super::{Linked, Linker};
use crate::ParseError;
use crate::instruction::{Guard, Instruction, Op, Operand, Register, Space};
use crate::module::{Function, Variable, type_len};
use crate::tokens::{Parsed, Tokens};

/// What is wrong with a statement, whose line the reader adds.
pub(super) type Decoded<T> = Result<T, String>;

pub(super) struct Body<'a, 'b> {
    pub linker: &'b mut Linker<'a>,
    pub scopes: Scopes<'a>,
    pub is_entry: bool,
    linked: &'b mut Linked,
    code: Vec<Instruction>,
    registers: Register,
    /// The register that stands for the carry flag, which no call preserves.
    carry: Option<Register>,
    /// Each branch's index in the code, its scope and the name of its target.
    branches: Vec<(usize, usize, &'a str)>,
    guard: Option<Guard>,
    line: u32,
    pub issues: u8,
}

/// Gives the code, on virtual registers.
pub(super) fn parse<'a>(
    linker: &mut Linker<'a>,
    function: &'a Function,
    linked: &mut Linked,
) -> Parsed<Vec<Instruction>> {
    let mut tokens = Tokens::new(&linker.module.text, function.body);
    let mut body = Body {
        linker,
        scopes: Scopes::new(),
        is_entry: function.is_entry,
        linked,
        code: Vec::new(),
        registers: 0,
        carry: None,
        branches: Vec::new(),
        guard: None,
        line: function.body.line,
        issues: 1,
    };
    body.signature(function)
        .map_err(|message| tokens.error(message))?;
    while body.statement(&mut tokens)? {}
    body.emit(body.leave(), &[], &[]);
    body.resolve_branches()?;
    Ok(body.code)
}

fn operands<'a>(opcode: &str, tokens: &mut Tokens<'a>) -> Parsed<Vec<Written<'a>>> {
    tokens
        .list(";", Written::parse)
        .map_err(|error| ParseError {
            message: format!("`{opcode}`: {}", error.message),
            ..error
        })
}

impl<'a> Body<'a, '_> {
    fn signature(&mut self, function: &'a Function) -> Decoded<()> {
        let mut parameters_end = 0;
        let (space, end) = match function.is_entry {
            true => (Space::Parameters, &mut parameters_end),
            false => (Space::Frame, &mut self.linked.frame_end),
        };
        let mut define = |variable: &'a Variable| -> Decoded<Range<u32>> {
            let bytes = variable.place(end)..*end;
            self.scopes.define(
                &variable.name,
                Symbol::Variable {
                    space,
                    bytes: bytes.clone(),
                },
            )?;
            Ok(bytes)
        };
        self.linked.parameters = function
            .parameters
            .iter()
            .map(&mut define)
            .collect::<Decoded<_>>()?;
        self.linked.results = function
            .results
            .iter()
            .map(&mut define)
            .collect::<Decoded<_>>()?;
        Ok(())
    }

    /// Tells whether there are more.
    fn statement(&mut self, tokens: &mut Tokens<'a>) -> Parsed<bool> {
        (self.line, self.guard) = (tokens.position().line, None);
        if tokens.skip_remark()? {
            return Ok(true);
        }
        let decoded = match tokens.take() {
            "{" => {
                self.scopes.open();
                Ok(())
            }
            "}" => return Ok(self.scopes.close()),
            ".reg" => self.declare_registers(tokens)?,
            ".param" | ".local" => self.declare_variable(tokens, Space::Frame)?,
            ".shared" => self.declare_variable(tokens, Space::Shared)?,
            "@" => {
                let (is_negated, name) = (tokens.eat("!"), tokens.name()?);
                let opcode = tokens.name()?;
                let operands = operands(opcode, tokens)?;
                self.predicate(name).and_then(|predicate| {
                    self.guard = Some(Guard {
                        predicate,
                        is_negated,
                    });
                    self.decode(opcode, &operands)
                })
            }
            name if tokens.eat(":") => {
                let symbol = match tokens.eat(".branchtargets") {
                    true => Symbol::Labels(tokens.list(";", Tokens::name)?),
                    false => Symbol::Label(self.linked.start + self.code.len() as u32),
                };
                self.scopes.define(name, symbol)
            }
            "" => return Err(tokens.unexpected("`}`")),
            name if name.starts_with('.') => Err(format!("`{name}` is not known")),
            opcode => self.decode(opcode, &operands(opcode, tokens)?),
        };
        decoded.map(|()| true).map_err(|message| ParseError {
            line: self.line,
            message,
        })
    }

    fn declare_registers(&mut self, tokens: &mut Tokens<'a>) -> Parsed<Decoded<()>> {
        let name = tokens.peek().strip_prefix('.').unwrap_or_default();
        let len = type_len(name).or((name == "pred").then_some(0));
        let len = len.ok_or_else(|| tokens.unexpected("a type"))?;
        tokens.take();
        let defined = tokens.list(";", |tokens| {
            let name = tokens.name()?;
            let symbol = if tokens.eat("<") {
                let registers = self.registers..self.registers.saturating_add(tokens.count()?);
                tokens.expect(">")?;
                self.registers = registers.end;
                Symbol::Family { registers, len }
            } else {
                Symbol::Register {
                    register: self.fresh_register(),
                    len,
                }
            };
            Ok(self.scopes.define(name, symbol))
        })?;
        Ok(defined.into_iter().collect())
    }

    fn declare_variable(&mut self, tokens: &mut Tokens<'a>, space: Space) -> Parsed<Decoded<()>> {
        let mut ahead = tokens.clone();
        let variable = Variable::parse(tokens)?;
        tokens.expect(";")?;
        // The scope needs the name as it stands in the text.
        while ahead.peek() != variable.name {
            ahead.take();
        }
        let end = match space {
            Space::Shared => &mut self.linker.shared_len,
            _ => &mut self.linked.frame_end,
        };
        let bytes = variable.place(end)..*end;
        Ok(self
            .scopes
            .define(ahead.peek(), Symbol::Variable { space, bytes }))
    }

    pub(super) fn fresh_register(&mut self) -> Register {
        self.registers = self.registers.saturating_add(1);
        self.registers - 1
    }

    pub(super) fn carry(&mut self) -> Register {
        let carry = self.carry.unwrap_or_else(|| self.fresh_register());
        *self.carry.insert(carry)
    }

    /// Adds an instruction, under the statement's guard.
    pub(super) fn emit(&mut self, op: Op, outputs: &[Register], inputs: &[Operand]) {
        self.code.push(Instruction {
            issues: self.issues,
            op,
            guard: self.guard,
            outputs: outputs.iter().copied().collect(),
            inputs: inputs.iter().copied().collect(),
            line: self.line,
        });
    }

    /// Adds a branch to a label, or by index to one of a list, whose targets are filled in at the end.
    pub(super) fn emit_branch(&mut self, op: Op, inputs: &[Operand], target: &'a str) {
        self.branches
            .push((self.code.len(), self.scopes.current, target));
        self.emit(op, &[], inputs);
    }

    /// What `ret` does here.
    pub(super) fn leave(&self) -> Op {
        if self.is_entry {
            Op::Exit
        } else {
            Op::Return {
                link: self.linked.link,
            }
        }
    }

    fn resolve_branches(&mut self) -> Parsed<()> {
        for &(index, scope, name) in &self.branches {
            let Instruction { op, line, .. } = &mut self.code[index];
            let label = |name: &str| match self.scopes.find_from(scope, name) {
                Some(Symbol::Label(target)) => Ok(target),
                _ => Err(ParseError {
                    line: *line,
                    message: format!("`{name}` is not a label"),
                }),
            };
            match (op, self.scopes.find_from(scope, name)) {
                (Op::BranchByIndex(targets), Some(Symbol::Labels(names))) => {
                    *targets = names.into_iter().map(label).collect::<Parsed<_>>()?;
                }
                (Op::Branch { target, .. }, _) => *target = label(name)?,
                _ => {
                    return Err(ParseError {
                        line: *line,
                        message: format!("`{name}` is not a list of labels"),
                    });
                }
            }
        }
        Ok(())
    }
}

//! Operands as they are written, and what they stand for.

use std::slice;

use super::body::{Body, Decoded};
use super::scope::Symbol;
use crate::instruction::{Op, Operand, Register};
use crate::tokens::{Parsed, Tokens};

pub(super) enum Written<'a> {
    Name(&'a str),
    /// `!p`
    Negated(&'a str),
    /// An integer, or the exact bits of an `f32`.
    Bits(u64),
    /// A literal that takes the format of its instruction.
    Float(f64),
    /// `[base+offset]`
    Address(Option<&'a str>, u64),
    /// `{a, b}` or `a|b`
    Vector(Vec<Written<'a>>),
    /// `(a, b)`
    Arguments(Vec<&'a str>),
}

impl<'a> Written<'a> {
    pub(super) fn parse(tokens: &mut Tokens<'a>) -> Parsed<Self> {
        if tokens.eat("{") {
            return tokens.list("}", Self::scalar).map(Self::Vector);
        }
        if tokens.eat("(") {
            return tokens.list(")", Tokens::name).map(Self::Arguments);
        }
        if tokens.eat("[") {
            let base = tokens.name().ok();
            let has_offset = tokens.eat("+") || tokens.peek() != "]";
            let offset = if has_offset { tokens.integer()? } else { 0 };
            tokens.expect("]")?;
            return Ok(Self::Address(base, offset));
        }
        let first = Self::scalar(tokens)?;
        if tokens.eat("|") {
            return Ok(Self::Vector(vec![first, Self::scalar(tokens)?]));
        }
        Ok(first)
    }

    fn scalar(tokens: &mut Tokens<'a>) -> Parsed<Self> {
        if tokens.eat("!") {
            return tokens.name().map(Self::Negated);
        }
        if !tokens
            .peek()
            .starts_with(|first: char| first == '-' || first.is_ascii_digit())
        {
            return tokens.name().map(Self::Name);
        }
        let mut ahead = tokens.clone();
        let sign = if ahead.eat("-") { -1.0 } else { 1.0 };
        let text = ahead.take();
        let hex = || u64::from_str_radix(&text[2..], 16).ok();
        let literal = match text.as_bytes() {
            [b'0', b'f' | b'F', ..] if sign > 0.0 => hex().map(Self::Bits),
            [b'0', b'd' | b'D', ..] if sign > 0.0 => {
                hex().map(|bits| Self::Float(f64::from_bits(bits)))
            }
            _ if text.contains('.') => text
                .parse()
                .ok()
                .map(|value: f64| Self::Float(sign * value)),
            _ => return tokens.integer().map(Self::Bits),
        };
        let literal = literal.ok_or_else(|| tokens.unexpected("a number"))?;
        *tokens = ahead;
        Ok(literal)
    }

    /// A vector's elements, or a scalar alone.
    pub(super) fn elements(&self) -> &[Self] {
        match self {
            Self::Vector(elements) => elements,
            scalar => slice::from_ref(scalar),
        }
    }
}

impl<'a> Body<'a, '_> {
    pub(super) fn predicate(&self, name: &str) -> Decoded<Register> {
        match self.scopes.find(name) {
            Some(Symbol::Register { register, len: 0 }) => Ok(register),
            _ => Err(format!("`{name}` is not a declared predicate")),
        }
    }

    pub(super) fn output(&mut self, written: &Written) -> Decoded<Register> {
        match written {
            Written::Name("_") => Ok(self.fresh_register()),
            Written::Name(name) => match self.scopes.find(name) {
                Some(Symbol::Register { register, .. }) => Ok(register),
                _ => Err(format!("`{name}` is not a declared register")),
            },
            _ => Err("the destination must be a register".into()),
        }
    }

    pub(super) fn outputs(&mut self, written: &[Written]) -> Decoded<Vec<Register>> {
        written.iter().map(|written| self.output(written)).collect()
    }

    /// `type_name` is the type of the instruction's sources.
    pub(super) fn input(&mut self, written: &Written, type_name: &str) -> Decoded<Operand> {
        match *written {
            Written::Name(name) => self.named(name),
            Written::Negated(name) => {
                let (predicate, negation) = (self.predicate(name)?, self.fresh_register());
                let not = function!(|a: bool| !a);
                self.emit(
                    Op::Compute(not.apply),
                    &[negation],
                    &[Operand::Register(predicate)],
                );
                Ok(Operand::Register(negation))
            }
            Written::Bits(bits) => Ok(self.linker.constant(bits)),
            Written::Float(value) => match type_name {
                "f32" => Ok(self.linker.constant((value as f32).to_bits().into())),
                "f64" | "b64" => Ok(self.linker.constant(value.to_bits())),
                _ => Err(format!("a float is no operand of type `{type_name}`")),
            },
            _ => Err("expected a register or a constant".into()),
        }
    }

    pub(super) fn inputs(&mut self, written: &[Written], type_name: &str) -> Decoded<Vec<Operand>> {
        written
            .iter()
            .map(|written| self.input(written, type_name))
            .collect()
    }

    /// A register, or a variable's address in its own state space.
    pub(super) fn named(&mut self, name: &str) -> Decoded<Operand> {
        match self.scopes.find(name) {
            Some(Symbol::Register { register, .. }) => Ok(Operand::Register(register)),
            Some(Symbol::Variable { bytes, .. }) => Ok(self.linker.constant(bytes.start.into())),
            _ if let Some(table) = self.linker.module.table(name) => {
                let address = self.linker.table_address(table)?;
                Ok(self.linker.constant(address))
            }
            _ => match self
                .linker
                .module
                .shared
                .iter()
                .find(|variable| variable.name == name)
            {
                Some(variable) => Ok(self.linker.shared_address(variable)),
                None => Err(format!(
                    "`{name}` is not a register or a variable that is known here"
                )),
            },
        }
    }
}

//! Decodes loads, stores, atomics and fences.

use super::body::{Body, Decoded};
use super::decode::unknown;
use super::operand::Written;
use super::scope::Symbol;
use crate::instruction::{Access, Op, Operand, Order, Reach, Scope, Space, Update};
use crate::module::type_len;

#[derive(Default)]
pub(super) struct Modifiers<'a> {
    pub semantics: Option<&'a str>,
    pub scope: Option<Scope>,
    pub space: Option<Space>,
    pub count: Option<u32>,
    pub hint: Option<&'a str>,
    pub operation: Option<&'a str>,
}

impl<'a> Modifiers<'a> {
    pub(super) fn parse(parts: &[&'a str]) -> Decoded<Self> {
        let mut found = Self::default();
        for &part in parts {
            let is_repeated = match part {
                "weak" | "volatile" | "relaxed" | "acquire" | "release" | "acq_rel" | "sc" => {
                    found.semantics.replace(part).is_some()
                }
                "cta" => found.scope.replace(Scope::Cta).is_some(),
                "gpu" => found.scope.replace(Scope::Gpu).is_some(),
                "sys" => found.scope.replace(Scope::Sys).is_some(),
                "global" => found.space.replace(Space::Global).is_some(),
                "shared" | "shared::cta" => found.space.replace(Space::Shared).is_some(),
                "local" => found.space.replace(Space::Frame).is_some(),
                "param" => found.space.replace(Space::Parameters).is_some(),
                "v2" => found.count.replace(2).is_some(),
                "v4" => found.count.replace(4).is_some(),
                "v8" => found.count.replace(8).is_some(),
                // Cache operators are hints, and order nothing.
                "nc" | "ca" | "cg" | "cs" | "lu" | "cv" | "wb" | "wt" => {
                    found.hint.replace(part).is_some()
                }
                _ => found.operation.replace(part).is_some(),
            };
            if is_repeated {
                return unknown();
            }
        }
        Ok(found)
    }

    pub(super) fn order(&self, scope: Scope) -> Order {
        Order {
            release: matches!(self.semantics, Some("release" | "acq_rel" | "sc")).then_some(scope),
            acquire: matches!(self.semantics, Some("acquire" | "acq_rel" | "sc")).then_some(scope),
        }
    }

    /// Whether the access is strong, if the manual allows these semantics on it.
    pub(super) fn is_strong(&self, opcode: &str) -> Option<bool> {
        let hints: &[&str] = match (opcode, self.semantics) {
            ("ld", None | Some("weak")) => &["nc", "ca", "cg", "cs", "lu", "cv"],
            ("st", None | Some("weak")) => &["wb", "cg", "cs", "wt"],
            _ => &[],
        };
        match (opcode, self.semantics, self.scope) {
            _ if self.hint.is_some_and(|hint| !hints.contains(&hint)) => None,
            ("ld" | "st", None | Some("weak"), None) => Some(false),
            ("ld" | "st", Some("volatile"), None)
            | ("ld", Some("relaxed" | "acquire"), Some(_))
            | ("st", Some("relaxed" | "release"), Some(_))
            | ("atom" | "red", None | Some("relaxed" | "release"), _)
            | ("atom", Some("acquire" | "acq_rel"), _) => Some(true),
            _ => None,
        }
    }
}

impl Body<'_, '_> {
    pub(super) fn fence(&mut self, opcode: &[&str]) -> Decoded<()> {
        let modifiers = match *opcode {
            // The model knows memory by one address, so its aliases always agree.
            ["fence" | "membar", "proxy", "alias"] => {
                self.needs_version((7, 5))?;
                self.emit(Op::Nothing, &[], &[]);
                return Ok(());
            }
            ["membar", "gl"] => Modifiers::parse(&["sc", "gpu"]),
            ["membar", scope @ ("cta" | "sys")] => Modifiers::parse(&["sc", scope]),
            ["fence", scope] => Modifiers::parse(&["acq_rel", scope]),
            ["fence", "sc" | "acq_rel" | "acquire" | "release", _] => {
                Modifiers::parse(&opcode[1..])
            }
            _ => unknown(),
        }?;
        let Some(scope) = modifiers.scope else {
            return unknown();
        };
        self.emit(Op::Fence(modifiers.order(scope)), &[], &[]);
        Ok(())
    }

    pub(super) fn access(&mut self, opcode: &[&str], operands: &[Written]) -> Decoded<()> {
        let [name, parts @ .., type_name] = opcode else {
            return unknown();
        };
        let modifiers = Modifiers::parse(parts)?;
        let (results, address, values): (&[Written], _, &[Written]) = match (*name, operands) {
            ("ld", [results, address]) => (results.elements(), address, &[]),
            ("st", [address, values]) => (&[], address, values.elements()),
            ("atom", [_, address, values @ ..]) => (&operands[..1], address, values),
            ("red", [address, _]) => (&[], address, &operands[1..]),
            _ => return unknown(),
        };
        let (Some(element_len), Some(is_strong)) = (type_len(type_name), modifiers.is_strong(name))
        else {
            return unknown();
        };
        let count = modifiers.count.unwrap_or(1);
        let scope = match modifiers.semantics {
            Some("volatile") => Scope::Sys,
            _ => modifiers.scope.unwrap_or(Scope::Gpu),
        };
        let mut access = Access {
            space: modifiers.space.unwrap_or(Space::Generic),
            reach: Reach::One,
            offset: 0,
            address_mask: u64::MAX,
            element_len,
            len: element_len * count,
            is_signed: type_name.starts_with('s'),
            scope: is_strong.then_some(scope),
            order: modifiers.order(scope),
        };
        let mut inputs = vec![self.address(address, &mut access)?];
        let is_plain = modifiers.operation.is_none() && count <= 4 && access.len <= 16;
        let is_writable = access.space != Space::Parameters;
        let op = match *name {
            "ld" if is_plain && results.len() == count as usize => Op::Load(access),
            "st" if is_plain && is_writable && values.len() == count as usize => Op::Store(access),
            "atom" | "red" if count == 1 && is_writable && access.space != Space::Frame => {
                Op::Atomic(
                    access,
                    update(modifiers.operation, type_name, values.len())?,
                )
            }
            _ => return unknown(),
        };
        inputs.extend(self.inputs(values, type_name)?);
        let outputs = self.outputs(results)?;
        self.emit(op, &outputs, &inputs);
        Ok(())
    }

    /// Gives the base of an address, and fits the access to it.
    pub(super) fn address(&mut self, written: &Written, access: &mut Access) -> Decoded<Operand> {
        let &Written::Address(base, offset) = written else {
            return Err("expected an address in brackets".into());
        };
        access.offset = offset;
        let Some(base) = base else {
            return Ok(Operand::ZERO);
        };
        let home = match self.scopes.find(base) {
            Some(Symbol::Register { len: 4, .. }) => {
                access.address_mask = u32::MAX.into();
                access.space
            }
            Some(Symbol::Register { .. }) => access.space,
            Some(Symbol::Variable { space, .. }) => space,
            _ if self.linker.module.table(base).is_some() => Space::Global,
            _ => Space::Shared,
        };
        let operand = self.named(base)?;
        match (access.space, home) {
            (Space::Parameters, Space::Parameters) if !self.is_entry => return unknown(),
            (Space::Generic, _) | (Space::Parameters, Space::Frame) => access.space = home,
            (named, home) if named != home => {
                return Err(format!("`{base}` is in another state space"));
            }
            _ => {}
        }
        Ok(operand)
    }
}

fn update(operation: Option<&str>, type_name: &str, operands: usize) -> Decoded<Update> {
    Ok(match (operation.unwrap_or_default(), type_name, operands) {
        ("cas", "b32" | "b64", 2) => |old, expected, new| if old == expected { new } else { old },
        ("exch", "b32" | "b64", 1) => |_, new, _| new,
        ("and", "b32" | "b64", 1) => |old, b, _| old & b,
        ("or", "b32" | "b64", 1) => |old, b, _| old | b,
        ("xor", "b32" | "b64", 1) => |old, b, _| old ^ b,
        ("add", "u32" | "s32" | "u64", 1) => |old, b, _| old.wrapping_add(b),
        ("inc", "u32", 1) => |old, b, _| if old >= b { 0 } else { old + 1 },
        ("dec", "u32", 1) => |old, b, _| if old == 0 || old > b { b } else { old - 1 },
        ("min", "u32" | "u64", 1) => |old, b, _| old.min(b),
        ("max", "u32" | "u64", 1) => |old, b, _| old.max(b),
        ("min", "s32", 1) => |old, b, _| (old as i32).min(b as i32) as u64,
        ("max", "s32", 1) => |old, b, _| (old as i32).max(b as i32) as u64,
        ("min", "s64", 1) => |old, b, _| (old as i64).min(b as i64) as u64,
        ("max", "s64", 1) => |old, b, _| (old as i64).max(b as i64) as u64,
        _ => return unknown(),
    })
}

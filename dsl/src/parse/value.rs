//! What a name can stand for. Tuples and the `let`s of a value's block leave no trace in the IR.

use quote::ToTokens;
use syn::ext::IdentExt;
use syn::{Ident, Stmt};

use super::expression::Type;
use super::items::{self, Kind};
use super::{Parser, as_call, as_ident, bare, unknown};
use crate::ir::{Expr, Peers, Site, Statement};

/// The most operators and operands in a value, with its helpers and their `let`s written out.
const MAX_SIZE: usize = 512;
/// The deepest that expressions nest, through helpers too. The parser's stack has room for this.
const MAX_DEPTH: usize = 256;
const TYPES: &str = "the only types are `i32` and `bool`, and tuples of them";

#[derive(Clone)]
pub(super) enum Value {
    Scalar(Expr, Type),
    Tuple(Vec<Value>),
    /// Only a helper's parameter holds these.
    Peers(Peers),
}

pub(super) const UNKNOWN: Value = Value::Scalar(Expr::Int(0), Type::Unknown);

impl Value {
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Scalar(expr, _) => size(expr),
            Self::Tuple(parts) => 1 + parts.iter().map(Self::size).sum::<usize>(),
            Self::Peers(peers) => peers_size(peers),
        }
    }

    fn kind(&self) -> String {
        match self {
            Self::Scalar(_, Type::Bool) => "a `bool`".to_owned(),
            Self::Scalar(..) => "an integer".to_owned(),
            Self::Tuple(parts) => format!("a tuple of {}", parts.len()),
            Self::Peers(_) => "a list of peers".to_owned(),
        }
    }
}

pub(super) fn size(expr: &Expr) -> usize {
    1 + match expr {
        Expr::Unary(_, value) => size(value),
        Expr::Binary(_, left, right) => size(left) + size(right),
        Expr::If(condition, then, otherwise) => size(condition) + size(then) + size(otherwise),
        Expr::Int(_) | Expr::Bool(_) | Expr::Variable(_) | Expr::Fact(_) => 0,
    }
}

fn peers_size(peers: &Peers) -> usize {
    match peers {
        Peers::List(list) => list.iter().map(size).sum(),
        Peers::Range(a, b) | Peers::OthersIn(a, b) | Peers::Local(a, b) | Peers::Rail(a, b) => {
            size(a) + size(b)
        }
        Peers::Second(peers) => peers_size(peers),
        Peers::SwitchOf(local) => size(local),
        Peers::Children | Peers::Others | Peers::Network | Peers::Switch => 1,
    }
}

impl Parser {
    pub(super) fn value(&mut self, expr: &syn::Expr) -> Value {
        if !self.spend(expr, 1) {
            return UNKNOWN;
        }
        if self.depth == MAX_DEPTH {
            self.error(expr, format!("expressions nest over {MAX_DEPTH} deep here"));
            return UNKNOWN;
        }
        self.depth += 1;
        let value = self.unbounded_value(expr);
        self.depth -= 1;
        if value.size() > MAX_SIZE {
            let message = format!(
                "written out, this value has over {MAX_SIZE} operators and operands; compute parts of it in `let` statements"
            );
            self.error(expr, message);
            return UNKNOWN;
        }
        value
    }

    fn unbounded_value(&mut self, expr: &syn::Expr) -> Value {
        if let Some(name) = as_ident(expr) {
            return self.variable(name);
        }
        if let Some((name, arguments)) = as_call(expr) {
            return self.call_for_value(name, &arguments);
        }
        match bare(expr) {
            syn::Expr::Tuple(tuple) if !tuple.elems.is_empty() => {
                Value::Tuple(tuple.elems.iter().map(|part| self.value(part)).collect())
            }
            syn::Expr::Field(syn::ExprField {
                base,
                member: syn::Member::Unnamed(place),
                ..
            }) => self.part(base, place),
            syn::Expr::If(choice) => self.conditional(choice),
            syn::Expr::Match(choice) => self.by_position(choice),
            syn::Expr::Block(block) if block.label.is_none() => {
                self.block_value(&block.block.stmts, block)
            }
            _ => {
                let (expr, of) = self.operation(expr);
                Value::Scalar(expr, of)
            }
        }
    }

    pub(super) fn expression(&mut self, expr: &syn::Expr) -> (Expr, Type) {
        match self.value(expr) {
            Value::Scalar(value, of) => (value, of),
            other => {
                let found = other.kind();
                self.error(
                    expr,
                    format!("expected an integer or `bool`, found {found}"),
                );
                (Expr::Int(0), Type::Unknown)
            }
        }
    }

    pub(super) fn bound(&self, name: &Ident) -> Option<&Value> {
        let name = name.unraw();
        let found = (self.frame.variables.iter()).rfind(|(known, _)| name == known);
        found.map(|(_, value)| value)
    }

    fn variable(&mut self, ident: &Ident) -> Value {
        if let Some(value) = self.bound(ident).cloned() {
            self.spend(ident, value.size());
            return value;
        }
        let name = ident.unraw().to_string();
        if name == self.frame.place {
            let message =
                format!("`{name}` is not a value; use one of its facts, such as `{name}.rank`");
            self.error(ident, message);
            return UNKNOWN;
        }
        if let Some((item, scopes)) = items::find(&self.frame.scopes, ident)
            && matches!(item.kind, Kind::Constant | Kind::Ambiguous)
        {
            return self.constant(ident, item, scopes);
        }
        let mut known = Vec::from_iter(self.frame.variables.iter().map(|(known, _)| known.clone()));
        known.extend(self.names(|kind| matches!(kind, Kind::Constant)));
        let mut message = unknown("variable", &name, &known);
        if name.len() > 1 && !name.contains(char::is_lowercase) {
            message += "; a constant is defined in the body, or in the same module and file";
        }
        self.error(ident, message);
        UNKNOWN
    }

    fn part(&mut self, tuple: &syn::Expr, place: &syn::Index) -> Value {
        match self.value(tuple) {
            Value::Tuple(mut parts) if (place.index as usize) < parts.len() => {
                return parts.swap_remove(place.index as usize);
            }
            Value::Scalar(_, Type::Unknown) => {}
            other => self.error(
                place,
                format!("{} has no part {}", other.kind(), place.index),
            ),
        }
        UNKNOWN
    }

    fn conditional(&mut self, choice: &syn::ExprIf) -> Value {
        let condition = self.typed(&choice.cond, Type::Bool);
        let then = self.block_value(&choice.then_branch.stmts, &choice.then_branch);
        let Some((_, otherwise)) = &choice.else_branch else {
            self.error(
                choice.if_token,
                "an `if` that gives a value needs an `else`",
            );
            return UNKNOWN;
        };
        let other = self.value(otherwise);
        self.either(&condition, then, other, otherwise)
    }

    fn by_position(&mut self, choice: &syn::ExprMatch) -> Value {
        let arms = self.arms(choice).into_iter();
        let mut arms =
            Vec::from_iter(arms.map(|(condition, body)| (condition, self.value(body), body)));
        let Some((_, mut value, mut later)) = arms.pop() else {
            return UNKNOWN;
        };
        for (condition, then, body) in arms.into_iter().rev() {
            value = self.either(&condition, then, value, later);
            later = body;
        }
        value
    }

    /// One of two values of one type. An error points at the second.
    fn either(
        &mut self,
        condition: &Expr,
        then: Value,
        otherwise: Value,
        second: &syn::Expr,
    ) -> Value {
        match (then, otherwise) {
            (Value::Scalar(_, Type::Unknown), _) | (_, Value::Scalar(_, Type::Unknown)) => UNKNOWN,
            (Value::Scalar(then, of), Value::Scalar(otherwise, found)) if of == found => {
                Value::Scalar(
                    Expr::If(condition.clone().into(), then.into(), otherwise.into()),
                    of,
                )
            }
            (Value::Tuple(then), Value::Tuple(otherwise)) if then.len() == otherwise.len() => {
                let pairs = then.into_iter().zip(otherwise);
                Value::Tuple(
                    pairs
                        .map(|(a, b)| self.either(condition, a, b, second))
                        .collect(),
                )
            }
            (Value::Peers(_), _) => {
                self.error(
                    second,
                    "an `if` cannot choose between lists of peers; put a primitive in each branch",
                );
                UNKNOWN
            }
            (then, otherwise) => {
                self.error(
                    second,
                    format!("expected {}, found {}", then.kind(), otherwise.kind()),
                );
                UNKNOWN
            }
        }
    }

    pub(super) fn block_value(&mut self, statements: &[Stmt], block: impl ToTokens) -> Value {
        let is_let = |statement: &Stmt| matches!(statement, Stmt::Local(_));
        let (lets, last) = match statements {
            [lets @ .., Stmt::Expr(last, None)] if lets.iter().all(is_let) => (lets, last),
            _ => {
                self.error(
                    block,
                    "a block that gives a value holds `let`s, and then one expression with no `;`",
                );
                return UNKNOWN;
            }
        };
        let outer = self.frame.variables.len();
        for statement in lets {
            if let Stmt::Local(local) = statement {
                let (pattern, value) = self.initialiser(local);
                self.destructure(pattern, value, &mut |parser, pattern, value| {
                    parser.name(pattern, value)
                });
            }
        }
        let value = self.value(last);
        self.frame.variables.truncate(outer);
        value
    }

    /// The pattern of a `let`, and its value.
    pub(super) fn initialiser<'a>(&mut self, local: &'a syn::Local) -> (&'a syn::Pat, Value) {
        let value = match local.init.as_ref().filter(|init| init.diverge.is_none()) {
            Some(init) => (self.value(&init.expr), Some(&init.expr)),
            None => {
                self.error(local, "expected `let name = value;`");
                (UNKNOWN, None)
            }
        };
        match (&local.pat, value) {
            (syn::Pat::Type(typed), (value, Some(expr))) => {
                self.conform(&value, &typed.ty, expr);
                (&typed.pat, value)
            }
            (syn::Pat::Type(typed), (value, None)) => (&typed.pat, value),
            (pattern, (value, _)) => (pattern, value),
        }
    }

    /// Reports a value that is not of a stated type.
    pub(super) fn conform(&mut self, value: &Value, stated: &syn::Type, source: &dyn ToTokens) {
        let wanted = match (stated, value) {
            (syn::Type::Path(name), _) if name.path.is_ident("i32") => {
                Value::Scalar(Expr::Int(0), Type::Int)
            }
            (syn::Type::Path(name), _) if name.path.is_ident("bool") => {
                Value::Scalar(Expr::Int(0), Type::Bool)
            }
            (syn::Type::Tuple(types), Value::Tuple(parts)) if types.elems.len() == parts.len() => {
                for (part, stated) in parts.iter().zip(&types.elems) {
                    self.conform(part, stated, source);
                }
                return;
            }
            (syn::Type::Tuple(types), _) => Value::Tuple(vec![UNKNOWN; types.elems.len()]),
            _ => return self.error(stated, TYPES),
        };
        if !matches!(value, Value::Scalar(_, Type::Unknown)) && value.kind() != wanted.kind() {
            self.error(
                source,
                format!("expected {}, found {}", wanted.kind(), value.kind()),
            );
        }
    }

    /// Hands each name of a pattern, with its part of the value, to `bind`.
    pub(super) fn destructure(
        &mut self,
        pattern: &syn::Pat,
        value: Value,
        bind: &mut dyn FnMut(&mut Self, &syn::Pat, Value),
    ) {
        let syn::Pat::Tuple(names) = pattern else {
            return bind(self, pattern, value);
        };
        let parts = match value {
            Value::Tuple(parts) if parts.len() == names.elems.len() => parts,
            other => {
                if !matches!(other, Value::Scalar(_, Type::Unknown)) {
                    let (count, found) = (names.elems.len(), other.kind());
                    self.error(
                        pattern,
                        format!("expected a tuple of {count}, found {found}"),
                    );
                }
                vec![UNKNOWN; names.elems.len()]
            }
        };
        for (name, part) in names.elems.iter().zip(parts) {
            self.destructure(name, part, bind);
        }
    }

    /// Computes a value once, into variables of the IR that are called after `name`.
    pub(super) fn store(
        &mut self,
        name: &str,
        value: Value,
        site: Site,
        lets: &mut Vec<Statement>,
    ) -> Value {
        match value {
            Value::Scalar(value, of) => {
                let name = self.fresh(name);
                lets.push(Statement::Let {
                    name: name.clone(),
                    value,
                    site,
                });
                Value::Scalar(Expr::Variable(name), of)
            }
            Value::Tuple(parts) => {
                let stored = parts
                    .into_iter()
                    .map(|part| self.store(name, part, site, lets));
                Value::Tuple(stored.collect())
            }
            // They are a helper's parameter, whose variables nothing in the helper can hide.
            peers @ Value::Peers(_) => peers,
        }
    }

    /// A name for a variable of the IR that hides no other. It is taken until the present block ends.
    pub(super) fn fresh(&mut self, wanted: &str) -> String {
        if wanted == "_" {
            return wanted.to_owned();
        }
        let mut name = wanted.to_owned();
        let mut number = self.live.len();
        while self.live.contains(&name) {
            name = format!("{wanted}_{number}");
            number += 1;
        }
        self.live.push(name.clone());
        name
    }
}

//! Expressions and their types.

use quote::ToTokens;
use syn::ext::IdentExt;
use syn::{BinOp, Ident, UnOp};

use super::{Parser, as_ident, bare, unknown};
use crate::ir::{BinaryOp, Expr, Fact, Shape, UnaryOp};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Type {
    Int,
    Bool,
    /// That of an expression with an error. It fits anywhere, so that one mistake gives one error.
    Unknown,
}

type Typed = (Expr, Type);

const PLACEHOLDER: Typed = (Expr::Int(0), Type::Unknown);

const NO_NODES: &str = "a collective that runs over a group sees no nodes";

/// The facts that a body may name, with the one shape that has each.
const FACTS: [(Fact, Option<Shape>); 13] = [
    (Fact::Rank, None),
    (Fact::Len, None),
    (Fact::Root, None),
    (Fact::Node, None),
    (Fact::Nodes, None),
    (Fact::LocalRank, None),
    (Fact::LocalLen, None),
    (Fact::EvenNodes, None),
    (Fact::Packed, None),
    (Fact::Index, Some(Shape::Ring)),
    (Fact::Next, Some(Shape::Ring)),
    (Fact::Prev, Some(Shape::Ring)),
    (Fact::Parent, Some(Shape::Tree)),
];

#[derive(Clone, Copy)]
enum Method {
    Unary(UnaryOp),
    Binary(BinaryOp),
}

const INTEGER_METHODS: &[(&str, Method)] = &[
    ("ilog2", Method::Unary(UnaryOp::Ilog2)),
    ("is_power_of_two", Method::Unary(UnaryOp::IsPowerOfTwo)),
    ("next_power_of_two", Method::Unary(UnaryOp::NextPowerOfTwo)),
    ("abs", Method::Unary(UnaryOp::Abs)),
    ("isqrt", Method::Unary(UnaryOp::Isqrt)),
    ("trailing_zeros", Method::Unary(UnaryOp::TrailingZeros)),
    ("count_ones", Method::Unary(UnaryOp::CountOnes)),
    ("pow", Method::Binary(BinaryOp::Pow)),
    ("div_ceil", Method::Binary(BinaryOp::DivCeil)),
    ("reverse_low_bits", Method::Binary(BinaryOp::ReverseLowBits)),
    ("min", Method::Binary(BinaryOp::Min)),
    ("max", Method::Binary(BinaryOp::Max)),
    ("div_euclid", Method::Binary(BinaryOp::Div)),
    ("rem_euclid", Method::Binary(BinaryOp::Rem)),
];

const PLACE_METHODS: &[(&str, Method)] = &[
    ("rank_at", Method::Unary(UnaryOp::RankAt)),
    ("index_of", Method::Unary(UnaryOp::IndexOf)),
    ("rank_of", Method::Binary(BinaryOp::RankOf)),
];

pub(super) fn binary(op: BinaryOp, left: Expr, right: Expr) -> Expr {
    Expr::Binary(op, left.into(), right.into())
}

impl Parser {
    pub(super) fn int(&mut self, expr: &syn::Expr) -> Expr {
        self.typed(expr, Type::Int)
    }

    pub(super) fn typed(&mut self, expr: &syn::Expr, wanted: Type) -> Expr {
        let (value, found) = self.expression(expr);
        self.expect(expr, found, wanted);
        value
    }

    pub(super) fn expect(&mut self, expr: impl ToTokens, found: Type, wanted: Type) {
        match (wanted, found) {
            (Type::Int, Type::Bool) => self.error(expr, "expected an integer, found a `bool`"),
            (Type::Bool, Type::Int) => self.error(expr, "expected a `bool`, found an integer"),
            _ => {}
        }
    }

    /// A range's start, and one past its last value.
    pub(super) fn range(&mut self, range: &syn::ExprRange) -> (Expr, Expr) {
        let (Some(start), Some(end)) = (&range.start, &range.end) else {
            self.error(range, "a range needs both ends");
            return (Expr::Int(0), Expr::Int(0));
        };
        let (start, end) = (self.int(start), self.int(end));
        match range.limits {
            syn::RangeLimits::HalfOpen(_) => (start, end),
            syn::RangeLimits::Closed(_) => (
                start,
                Expr::Binary(BinaryOp::Add, end.into(), Expr::Int(1).into()),
            ),
        }
    }

    /// The `name` of `at.name`.
    pub(super) fn as_fact<'a>(&self, expr: &'a syn::Expr) -> Option<&'a Ident> {
        match bare(expr) {
            syn::Expr::Field(syn::ExprField {
                base,
                member: syn::Member::Named(name),
                ..
            }) if self.is_place(base) => Some(name),
            _ => None,
        }
    }

    pub(super) fn require_shape(&mut self, name: &Ident, shape: Shape) {
        if self.in_promise {
            self.error(
                name,
                format!("a promise cannot depend on `{name}`, which differs between channels"),
            );
        } else if self.shape != shape {
            self.error(
                name,
                format!(
                    "`{name}` belongs to a `{shape:?}`, and this is a `{:?}`",
                    self.shape
                ),
            );
        }
    }

    /// Reports something that differs between ranks or calls, if this is a declaration.
    pub(super) fn require_unshared(&mut self, tokens: impl ToTokens) {
        if self.in_declaration {
            self.error(tokens, "a declaration may use only the facts that all ranks share: `len`, `nodes`, `even_nodes` and `packed`");
        }
    }

    pub(super) fn is_place(&self, expr: &syn::Expr) -> bool {
        as_ident(expr).is_some_and(|name| name.unraw() == self.frame.place)
    }

    fn invalid(&mut self, tokens: impl ToTokens, message: impl std::fmt::Display) -> Typed {
        self.error(tokens, message);
        PLACEHOLDER
    }

    /// A fact, a literal, or an operator or method with its operands.
    pub(super) fn operation(&mut self, expr: &syn::Expr) -> Typed {
        if let Some(name) = self.as_fact(expr) {
            return self.fact(name);
        }
        match bare(expr) {
            syn::Expr::Lit(literal) => self.literal(&literal.lit),
            syn::Expr::Unary(unary) => {
                let (op, of) = match unary.op {
                    UnOp::Neg(_) => (UnaryOp::Neg, Type::Int),
                    UnOp::Not(_) => (UnaryOp::Not, Type::Bool),
                    _ => return self.invalid(unary.op, "the only prefix operators are `-` and `!`"),
                };
                (Expr::Unary(op, self.typed(&unary.expr, of).into()), of)
            }
            syn::Expr::Binary(binary) => self.binary(binary),
            syn::Expr::MethodCall(call) => self.method(call),
            other => self.invalid(other, "expected an integer or `bool` made of literals, variables, facts, operators, helpers, `if` and `match`"),
        }
    }

    fn literal(&mut self, literal: &syn::Lit) -> Typed {
        match literal {
            syn::Lit::Bool(value) => (Expr::Bool(value.value), Type::Bool),
            syn::Lit::Int(value) if matches!(value.suffix(), "" | "i32") => {
                match value.base10_parse() {
                    Ok(value) => (Expr::Int(value), Type::Int),
                    Err(_) => self.invalid(literal, "this does not fit an `i32`"),
                }
            }
            _ => self.invalid(literal, "the only types are `i32` and `bool`"),
        }
    }

    /// A fact, as the innermost collective sees it.
    pub(super) fn seen(&mut self, name: &Ident, fact: Fact) -> Expr {
        let (value, lack) = match &self.group {
            _ if fact == Fact::Root => (
                self.root.clone(),
                "only `Broadcast` and `Reduce` have a root",
            ),
            Some(group) => (group.fact(fact), NO_NODES),
            None => return Expr::Fact(fact),
        };
        value.unwrap_or_else(|| {
            self.error(name, lack);
            Expr::Int(0)
        })
    }

    fn fact(&mut self, name: &Ident) -> Typed {
        let Some(&(fact, shape)) = FACTS.iter().find(|(fact, _)| name == fact.name()) else {
            let here = FACTS
                .iter()
                .filter(|(_, shape)| shape.is_none_or(|shape| shape == self.shape));
            let known: Vec<&str> = here.map(|(fact, _)| fact.name()).collect();
            let message = match name.to_string().as_str() {
                "children" | "others" | "network" | "switch" => format!(
                    "`{name}` is a list of peers, which only `.from(..)` and `.to(..)` take"
                ),
                "position" => "`position` can only be matched".to_owned(),
                other => unknown("fact", other, &known),
            };
            return self.invalid(name, message);
        };
        if let Some(shape) = shape {
            self.require_shape(name, shape);
        }
        if !matches!(
            fact,
            Fact::Len | Fact::Nodes | Fact::EvenNodes | Fact::Packed
        ) {
            self.require_unshared(name);
        }
        (
            self.seen(name, fact),
            if matches!(fact, Fact::EvenNodes | Fact::Packed) {
                Type::Bool
            } else {
                Type::Int
            },
        )
    }

    fn binary(&mut self, binary: &syn::ExprBinary) -> Typed {
        use Type::{Bool, Int, Unknown};
        let (op, operands, result) = match binary.op {
            BinOp::Add(_) => (BinaryOp::Add, Int, Int),
            BinOp::Sub(_) => (BinaryOp::Sub, Int, Int),
            BinOp::Mul(_) => (BinaryOp::Mul, Int, Int),
            BinOp::Div(_) => (BinaryOp::Div, Int, Int),
            BinOp::Rem(_) => (BinaryOp::Rem, Int, Int),
            BinOp::BitAnd(_) => (BinaryOp::BitAnd, Int, Int),
            BinOp::BitOr(_) => (BinaryOp::BitOr, Int, Int),
            BinOp::BitXor(_) => (BinaryOp::BitXor, Int, Int),
            BinOp::Shl(_) => (BinaryOp::Shl, Int, Int),
            BinOp::Shr(_) => (BinaryOp::Shr, Int, Int),
            BinOp::Lt(_) => (BinaryOp::Lt, Int, Bool),
            BinOp::Le(_) => (BinaryOp::Le, Int, Bool),
            BinOp::Gt(_) => (BinaryOp::Gt, Int, Bool),
            BinOp::Ge(_) => (BinaryOp::Ge, Int, Bool),
            BinOp::Eq(_) => (BinaryOp::Eq, Unknown, Bool),
            BinOp::Ne(_) => (BinaryOp::Ne, Unknown, Bool),
            BinOp::And(_) => (BinaryOp::And, Bool, Bool),
            BinOp::Or(_) => (BinaryOp::Or, Bool, Bool),
            _ => return self.invalid(binary.op, "variables cannot be assigned to"),
        };
        let (left, found) = self.expression(&binary.left);
        self.expect(&binary.left, found, operands);
        let right = self.typed(
            &binary.right,
            if operands == Unknown { found } else { operands },
        );
        (Expr::Binary(op, left.into(), right.into()), result)
    }

    fn method(&mut self, call: &syn::ExprMethodCall) -> Typed {
        let name = &call.method;
        let of_place = self.is_place(&call.receiver);
        if of_place && FACTS.iter().any(|(fact, _)| name == fact.name()) {
            return self.invalid(
                name,
                format!("`{name}` is a fact, not a method: drop the parentheses"),
            );
        }
        let methods = if of_place {
            PLACE_METHODS
        } else {
            INTEGER_METHODS
        };
        let Some(&(_, method)) = methods.iter().find(|(known, _)| name == known) else {
            let known: Vec<&str> = methods.iter().map(|(known, _)| *known).collect();
            return self.invalid(name, unknown("method", &name.to_string(), &known));
        };
        if let Some(turbofish) = &call.turbofish {
            self.error(turbofish, "methods take no generic arguments");
        }
        if of_place {
            self.require_unshared(name);
            if matches!(method, Method::Unary(_)) {
                self.require_shape(name, Shape::Ring);
            }
        }
        let receiver = (!of_place).then_some(&*call.receiver);
        let operands: Vec<&syn::Expr> = receiver.into_iter().chain(&call.args).collect();
        match (method, &operands[..]) {
            // A group's ring is in the order of its ranks.
            (Method::Unary(_), [value]) if of_place && self.group.is_some() => {
                let len = self.seen(name, Fact::Len);
                (binary(BinaryOp::Rem, self.int(value), len), Type::Int)
            }
            (Method::Binary(_), _) if of_place && self.group.is_some() => {
                self.invalid(name, NO_NODES)
            }
            (Method::Unary(op), [value]) => {
                let result = if op == UnaryOp::IsPowerOfTwo {
                    Type::Bool
                } else {
                    Type::Int
                };
                (Expr::Unary(op, self.int(value).into()), result)
            }
            (Method::Binary(op), [left, right]) => (
                Expr::Binary(op, self.int(left).into(), self.int(right).into()),
                Type::Int,
            ),
            _ => {
                let wanted =
                    usize::from(of_place) + usize::from(matches!(method, Method::Binary(_)));
                self.invalid(
                    name,
                    format!(
                        "`{name}` takes {}",
                        crate::error::counted(wanted, "argument")
                    ),
                )
            }
        }
    }
}

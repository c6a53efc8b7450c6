//! `match at.position`.

use super::{Parser, unknown};
use crate::ir::{BinaryOp, Expr, Fact, Shape, UnaryOp};

/// A shape's positions, each with the condition for being there.
fn positions(shape: Shape) -> Vec<(&'static str, Expr)> {
    let not = |fact| Expr::Unary(UnaryOp::Not, Box::new(Expr::Fact(fact)));
    let binary = |op, fact, right| Expr::Binary(op, Box::new(Expr::Fact(fact)), Box::new(right));
    match shape {
        Shape::Tree => vec![
            ("Root", not(Fact::HasParent)),
            (
                "Middle",
                binary(
                    BinaryOp::And,
                    Fact::HasParent,
                    Expr::Fact(Fact::HasChildren),
                ),
            ),
            (
                "Leaf",
                binary(BinaryOp::And, Fact::HasParent, not(Fact::HasChildren)),
            ),
        ],
        Shape::Pair => vec![
            ("Sender", binary(BinaryOp::Eq, Fact::Rank, Expr::Int(0))),
            ("Receiver", binary(BinaryOp::Eq, Fact::Rank, Expr::Int(1))),
        ],
        Shape::Ring | Shape::Mesh => Vec::new(),
    }
}

impl Parser {
    /// Each arm's condition and body. Unless an error is reported, exactly one condition holds.
    pub(super) fn arms<'a>(&mut self, choice: &'a syn::ExprMatch) -> Vec<(Expr, &'a syn::Expr)> {
        let mut left = positions(self.shape);
        if left.is_empty()
            || self
                .as_fact(&choice.expr)
                .is_none_or(|name| name != "position")
        {
            let message = format!(
                "only `{}.position` of a `Tree` or a `Pair` can be matched; use `if`",
                self.frame.place
            );
            self.error(&choice.expr, message);
            return Vec::new();
        }
        self.require_unshared(&choice.expr);
        if self.in_promise {
            self.error(
                &choice.expr,
                "a promise cannot depend on `position`, which differs between channels",
            );
        }
        let all: Vec<&str> = left.iter().map(|(name, _)| *name).collect();
        let errors = self.errors.len();
        let mut arms = Vec::new();
        for arm in &choice.arms {
            let named = self.pattern(&arm.pat, &all);
            let condition = left
                .extract_if(.., |(name, _)| named.contains(name))
                .map(|(_, condition)| condition)
                .reduce(|a, b| Expr::Binary(BinaryOp::Or, Box::new(a), Box::new(b)));
            match condition {
                Some(condition) => arms.push((condition, &*arm.body)),
                None if named.is_empty() => {}
                None => self.error(&arm.pat, "earlier arms already cover this one"),
            }
        }
        if !left.is_empty() && self.errors.len() == errors {
            let missing: Vec<&str> = left.iter().map(|(name, _)| *name).collect();
            self.error(
                &choice.expr,
                format!("the match does not cover `{}`", missing.join("` or `")),
            );
        }
        arms
    }

    fn pattern(&mut self, pattern: &syn::Pat, all: &[&'static str]) -> Vec<&'static str> {
        match (pattern, super::statement::binding(pattern)) {
            (syn::Pat::Wild(_), _) => all.to_vec(),
            (syn::Pat::Paren(inner), _) => self.pattern(&inner.pat, all),
            (syn::Pat::Or(any), _) => any
                .cases
                .iter()
                .flat_map(|case| self.pattern(case, all))
                .collect(),
            (_, Some(name)) => {
                let known = all.iter().copied().find(|known| *known == name);
                if known.is_none() {
                    self.error(pattern, unknown("position", &name, all));
                }
                Vec::from_iter(known)
            }
            (_, None) => {
                self.error(
                    pattern,
                    format!("expected `{}` or `_`, with no guard", all.join("`, `")),
                );
                Vec::new()
            }
        }
    }
}

//! What a body declares before its statements.

use syn::Stmt;
use syn::spanned::Spanned;

use super::expression::Type;
use super::{Parser, as_call, bare};
use crate::ir::{Collective, Expr, Fact, Precondition, Program, Promise, Shape};

pub(super) const KEYWORDS: [&str; 3] = ["require", "chunks", "promise"];

impl Parser {
    pub(super) fn program(
        &mut self,
        name: String,
        collective: Collective,
        function: &syn::ItemFn,
    ) -> Program {
        let site = self.site(function.sig.ident.span());
        let by_rank = matches!(
            collective,
            Collective::AllGather | Collective::ReduceScatter | Collective::AllToAll
        );
        let mut preconditions = Vec::new();
        let (mut chunks, mut promise) = (None, None);
        let statements = self.enter(&function.block);
        let mut rest = statements.as_slice();
        self.in_declaration = true;
        while let [Stmt::Expr(expr, _), after @ ..] = rest
            && let Some((keyword, arguments)) = as_call(expr)
            && KEYWORDS.iter().any(|known| keyword == known)
        {
            rest = after;
            let [argument] = arguments[..] else {
                self.error(expr, format!("`{keyword}` takes one argument"));
                continue;
            };
            if keyword == "require" {
                let condition = self.typed(argument, Type::Bool);
                preconditions.push(Precondition {
                    condition,
                    site: self.site(keyword.span()),
                });
            } else if keyword == "promise" {
                if !collective.is_custom() {
                    self.error(
                        keyword,
                        "only `Custom` and `CustomReduce` state a promise of their own",
                    );
                } else if promise.replace(self.promise(argument)).is_some() {
                    self.error(expr, "`promise` is declared twice");
                }
            } else if by_rank {
                self.error(
                    expr,
                    "this collective has one chunk for each rank, so it cannot declare `chunks`",
                );
            } else if chunks.replace(self.int(argument)).is_some() {
                self.error(expr, "`chunks` is declared twice");
            }
        }
        self.in_declaration = false;
        if collective.is_custom() && promise.is_none() {
            let message =
                "a custom collective starts with `promise(|block, from, input| condition);`";
            self.error(&function.sig.ident, message);
        }
        let is_ring_all_reduce = (collective, self.shape) == (Collective::AllReduce, Shape::Ring);
        let default_chunks = if by_rank || is_ring_all_reduce {
            self.seen(&function.sig.ident, Fact::Len)
        } else {
            Expr::Int(1)
        };
        let chunks = chunks.unwrap_or(default_chunks);
        self.chunks = chunks.clone();
        Program {
            name,
            collective,
            shape: self.shape,
            preconditions,
            exact_only: false,
            pairwise: false,
            out_of_place_only: false,
            chunks,
            promise: promise.flatten(),
            body: self.block(rest),
            site,
        }
    }

    fn promise(&mut self, argument: &syn::Expr) -> Option<Promise> {
        let closure = match bare(argument) {
            syn::Expr::Closure(closure) if closure.inputs.len() == 3 => closure,
            other => {
                self.error(other, "expected `|block, from, input| condition`");
                return None;
            }
        };
        let outer = self.live.len();
        let names = [0, 1, 2].map(|place| self.bind(&closure.inputs[place], Type::Int));
        (self.in_declaration, self.in_promise) = (false, true);
        let condition = self.typed(&closure.body, Type::Bool);
        (self.in_declaration, self.in_promise) = (true, false);
        self.frame.variables.clear();
        self.live.truncate(outer);
        Some(Promise {
            names,
            condition,
            site: self.site(closure.span()),
        })
    }
}

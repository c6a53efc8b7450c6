//! Finds and numbers an epilogue's reductions over the row.

use proc_macro2::{Ident, Literal, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use roundel_device::stage::epilogue::MOST_FOLDS;
use syn::visit_mut::{self, VisitMut};
use syn::{Block, Error, Expr, parse_quote};

/// Gives each its `PLACE`, and returns their `RowFold`s in the order that they run.
///
/// A place must stand for one operand of a column. So `row` may only be the receiver of a call that runs at most once.
pub(super) fn number(row: &Ident, body: &mut Block) -> syn::Result<Vec<TokenStream>> {
    let mut folds = Folds {
        row,
        found: Vec::new(),
        receivers: 0,
        repeats: 0,
        error: None,
    };
    let mentioned = mentions(row, body.to_token_stream());
    folds.visit_block_mut(body);
    if let Some(error) = folds.error {
        return Err(error);
    }
    if mentioned > folds.receivers {
        let why = format!(
            "`{row}` can only have its methods called, outside any macro; pass a helper their results"
        );
        return Err(Error::new(row.span(), why));
    }
    Ok(folds.found)
}

fn mentions(row: &Ident, tokens: TokenStream) -> usize {
    let count = |token| match token {
        TokenTree::Group(group) => mentions(row, group.stream()),
        TokenTree::Ident(name) => usize::from(name == *row),
        _ => 0,
    };
    tokens.into_iter().map(count).sum()
}

struct Folds<'a> {
    row: &'a Ident,
    found: Vec<TokenStream>,
    /// The calls of the row's methods so far.
    receivers: usize,
    /// The loops and closures round the present expression.
    repeats: usize,
    error: Option<Error>,
}

impl VisitMut for Folds<'_> {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        let repeats = usize::from(matches!(
            expr,
            Expr::ForLoop(_) | Expr::While(_) | Expr::Loop(_) | Expr::Closure(_) | Expr::Async(_)
        ));
        self.repeats += repeats;
        match expr {
            // Rust evaluates the right side of an assignment first, and everything else from the left.
            Expr::Assign(assignment) => {
                self.visit_expr_mut(&mut assignment.right);
                self.visit_expr_mut(&mut assignment.left);
            }
            _ => visit_mut::visit_expr_mut(self, expr),
        }
        self.repeats -= repeats;

        let Expr::MethodCall(call) = expr else { return };
        if !matches!(&*call.receiver, Expr::Path(path) if path.path.is_ident(self.row)) {
            return;
        }
        let fold = match &*call.method.to_string() {
            "sum" => quote!(Sum),
            "max" | "min" => quote!(Max),
            "len" | "column" => return self.receivers += 1,
            _ => return,
        };
        let why = if self.repeats > 0 {
            "a reduction over the row cannot be in a loop or a closure".to_owned()
        } else if self.found.len() == MOST_FOLDS {
            format!("an epilogue has at most {MOST_FOLDS} reductions over the row")
        } else {
            let place = Literal::usize_unsuffixed(self.found.len());
            call.turbofish = Some(parse_quote!(::<#place>));
            let row = self.row;
            // The rest of the function would see a total that is not known yet. Nothing stores this result.
            *expr = parse_quote!((match #call {
                #[allow(clippy::undocumented_unsafe_blocks)]
                _ if #row.awaits(#place) => return unsafe { ::core::mem::zeroed() },
                total => total,
            }));
            self.receivers += 1;
            return self.found.push(fold);
        };
        (self.error).get_or_insert_with(|| Error::new_spanned(&call.method, why));
    }
}

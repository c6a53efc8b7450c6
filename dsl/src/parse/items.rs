//! The constants, helpers and collectives that a body may name.

use std::rc::Rc;

use proc_macro2::{Delimiter, Span, TokenStream, TokenTree};
use rustc_hash::FxHashMap;
use syn::Ident;
use syn::ext::IdentExt;

use super::tokens::{arguments_of, attribute_body, is_group, is_punct};

const STANDARD: &str = include_str!("standard.txt");

#[derive(Clone)]
pub(super) enum Kind {
    Constant,
    Helper,
    /// With its attribute's arguments.
    Collective(TokenStream),
    /// A function of a module, with neither attribute.
    Unmarked,
    /// A name with several definitions, between which only `cfg` could choose.
    Ambiguous,
}

#[derive(Clone)]
pub(super) struct Item {
    pub kind: Kind,
    /// From its keyword to its end.
    pub tokens: TokenStream,
}

/// The items of one module or one body.
#[derive(Default)]
pub struct Items {
    by_name: FxHashMap<String, Item>,
    /// Whether an error can point into them.
    pub(super) have_spans: bool,
    pub(super) is_module: bool,
}

impl Items {
    pub(super) fn of_module(tokens: &[TokenTree], have_spans: bool) -> Self {
        Self {
            by_name: index(tokens, &Kind::Unmarked),
            have_spans,
            is_module: true,
        }
    }

    pub(super) fn of_body(body: &syn::Block, have_spans: bool) -> Self {
        let items = body.stmts.iter().filter(|statement| is_item(statement));
        let tokens = Vec::from_iter(items.flat_map(quote::ToTokens::to_token_stream));
        Self {
            by_name: index(&tokens, &Kind::Helper),
            have_spans,
            is_module: false,
        }
    }

    /// The collectives that any body may `run`.
    pub(super) fn standard() -> Self {
        let tokens: TokenStream = STANDARD.parse().unwrap_or_default();
        Self::of_module(&Vec::from_iter(tokens), false)
    }

    pub(super) fn names(&self, is_wanted: fn(&Kind) -> bool) -> Vec<String> {
        let wanted = (self.by_name.iter()).filter(|(_, item)| is_wanted(&item.kind));
        let mut names = Vec::from_iter(wanted.map(|(name, _)| name.clone()));
        names.sort();
        names
    }
}

/// An item, and the scopes that it sees, from the outermost to its own.
pub(super) fn find(scopes: &[Rc<Items>], name: &Ident) -> Option<(Item, Vec<Rc<Items>>)> {
    let name = name.unraw().to_string();
    let mut from_innermost = scopes.iter().enumerate().rev();
    from_innermost.find_map(|(depth, scope)| {
        Some((scope.by_name.get(&name)?.clone(), scopes[..=depth].to_vec()))
    })
}

pub(super) fn is_item(statement: &syn::Stmt) -> bool {
    matches!(
        statement,
        syn::Stmt::Item(syn::Item::Const(_) | syn::Item::Fn(_))
    )
}

/// An item that errors cannot point into, and where the collective uses it.
pub(super) struct Origin {
    pub span: Span,
    pub name: String,
}

fn index(tokens: &[TokenTree], unmarked: &Kind) -> FxHashMap<String, Item> {
    let mut by_name = FxHashMap::default();
    let mut marked = None;
    let mut rest = tokens;
    while let [first, after @ ..] = rest {
        if let Some(body) = rest.get(..2).and_then(attribute_body) {
            let collective = arguments_of(body.clone(), "collective");
            let helper = arguments_of(body, "helper").map(|_| Kind::Helper);
            let kind = collective.map(|(_, arguments)| Kind::Collective(arguments));
            marked = marked.or(kind).or(helper);
        }
        let ends_item =
            |token: &TokenTree| is_group(token, Delimiter::Brace) || is_punct(token, ';');
        // A generic parameter or a pointer has a `const` too.
        let previous = tokens[..tokens.len() - rest.len()].last();
        let is_parameter =
            previous.is_some_and(|token| "<,*".chars().any(|mark| is_punct(token, mark)));
        let (name, kind, end) = match rest {
            [TokenTree::Ident(keyword), TokenTree::Ident(name), colon, ..]
                if keyword == "const" && is_punct(colon, ':') && !is_parameter =>
            {
                let end = rest.iter().position(|token| is_punct(token, ';'));
                (name, Kind::Constant, end)
            }
            [TokenTree::Ident(keyword), TokenTree::Ident(name), ..] if keyword == "fn" => {
                let kind = marked.take().unwrap_or_else(|| unmarked.clone());
                (name, kind, rest.iter().position(ends_item))
            }
            _ => {
                marked = marked.filter(|_| !ends_item(first));
                rest = after;
                continue;
            }
        };
        let own;
        (own, rest) = rest.split_at(end.map_or(rest.len(), |last| last + 1));
        let tokens = own.iter().cloned().collect();
        by_name
            .entry(name.unraw().to_string())
            .and_modify(|item: &mut Item| item.kind = Kind::Ambiguous)
            .or_insert(Item { kind, tokens });
    }
    by_name
}

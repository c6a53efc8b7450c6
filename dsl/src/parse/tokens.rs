//! Work on raw tokens. None of it recurses, so it is safe on input that would overflow syn's stack.

use std::rc::Rc;

use proc_macro2::{Delimiter, Span, TokenStream, TokenTree};

use super::Items;

/// The most brackets around any token.
const MAX_NESTING: usize = 32;
/// The most tokens that lead up to any token: in its statement or argument, and in those around it.
const MAX_CHAIN: usize = 256;

/// Refuses tokens whose syntax tree could be too deep to walk.
pub(super) fn bound_depth(stream: &TokenStream) -> syn::Result<()> {
    let mut groups = vec![(stream.clone(), 0, 0)];
    while let Some((stream, nesting, outer_chain)) = groups.pop() {
        let mut chain = outer_chain;
        let mut after_block = false;
        for token in stream {
            let starts_anew = match &token {
                // Each line of the function's documentation is an attribute.
                TokenTree::Punct(punct) if punct.as_char() == '#' => nesting == 0,
                TokenTree::Punct(punct) => matches!(punct.as_char(), ';' | ','),
                TokenTree::Ident(ident) => after_block && ident != "else" && ident != "as",
                _ => false,
            };
            chain = if starts_anew { outer_chain } else { chain + 1 };
            if chain > MAX_CHAIN {
                let message =
                    format!("this statement runs past {MAX_CHAIN} tokens; split it with `let`");
                return Err(syn::Error::new(token.span(), message));
            }
            after_block = is_group(&token, Delimiter::Brace);
            if let TokenTree::Group(group) = token {
                if nesting == MAX_NESTING {
                    let message = format!("brackets are nested more than {MAX_NESTING} deep");
                    return Err(syn::Error::new(group.span_open(), message));
                }
                groups.push((group.stream(), nesting + 1, chain));
            }
        }
    }
    Ok(())
}

/// The `#` of every attribute.
pub(super) fn attribute_marks(stream: TokenStream) -> Vec<Span> {
    let mut marks = Vec::new();
    let mut streams = vec![stream];
    while let Some(stream) = streams.pop() {
        for token in stream {
            match token {
                TokenTree::Group(group) => streams.push(group.stream()),
                _ if is_punct(&token, '#') => marks.push(token.span()),
                _ => {}
            }
        }
    }
    marks
}

/// What the compiler would hand to an attribute macro.
pub struct Marked {
    /// Where the attribute is named.
    pub span: Span,
    /// What is in its parentheses.
    pub arguments: TokenStream,
    /// The item, with its other attributes.
    pub item: TokenStream,
    /// The items beside it.
    pub module: Rc<Items>,
}

/// The items marked with an attribute, in source order.
pub(super) fn marked_items(
    stream: TokenStream,
    name: &str,
    have_spans: bool,
    within_macros: bool,
) -> Vec<Marked> {
    let mut found = Vec::new();
    let mut groups = vec![(Vec::from_iter(stream), 0, None)];
    while let Some((tokens, position, module)) = groups.last_mut() {
        let (before, rest) = tokens.split_at(*position);
        let Some(token) = rest.first() else {
            groups.pop();
            continue;
        };
        let attributes = rest.chunks_exact(2).map_while(attribute_body).count();
        if attributes > 0 {
            let (attributes, after) = rest.split_at(2 * attributes);
            *position += attributes.len();
            let module = || {
                Rc::clone(
                    module.get_or_insert_with(|| Rc::new(Items::of_module(tokens, have_spans))),
                )
            };
            found.extend(marked_item(attributes, after, name, module));
            continue;
        }
        *position += 1;
        if let TokenTree::Group(group) = token
            && (within_macros || !opens_macro(before))
        {
            let inner = Vec::from_iter(group.stream());
            groups.push((inner, 0, None));
        }
    }
    found
}

fn marked_item(
    attributes: &[TokenTree],
    after: &[TokenTree],
    name: &str,
    module: impl FnOnce() -> Rc<Items>,
) -> Option<Marked> {
    let mut arguments = None;
    let mut item = Vec::new();
    for attribute in attributes.chunks_exact(2) {
        match attribute_body(attribute).and_then(|body| arguments_of(body, name)) {
            Some(found) if arguments.is_none() => arguments = Some(found),
            _ => item.extend_from_slice(attribute),
        }
    }
    let (span, arguments) = arguments?;
    let last = after
        .iter()
        .position(|token| is_group(token, Delimiter::Brace) || is_punct(token, ';'));
    item.extend_from_slice(last.map_or(after, |last| &after[..=last]));
    Some(Marked {
        span,
        arguments,
        item: item.into_iter().collect(),
        module: module(),
    })
}

/// What is between the brackets of `#[..]`.
pub(super) fn attribute_body(pair: &[TokenTree]) -> Option<TokenStream> {
    match pair {
        [mark, TokenTree::Group(body)]
            if is_punct(mark, '#') && body.delimiter() == Delimiter::Bracket =>
        {
            Some(body.stream())
        }
        _ => None,
    }
}

/// The place and the arguments of an attribute, if its path ends in this name.
pub(super) fn arguments_of(body: TokenStream, wanted: &str) -> Option<(Span, TokenStream)> {
    let tokens = Vec::from_iter(body);
    let in_path = |token: &&TokenTree| matches!(token, TokenTree::Ident(_)) || is_punct(token, ':');
    let (path, rest) = tokens.split_at(tokens.iter().take_while(in_path).count());
    match (path.last()?, rest) {
        (TokenTree::Ident(name), [TokenTree::Group(group)]) if name == wanted => {
            Some((name.span(), group.stream()))
        }
        (TokenTree::Ident(name), _) if name == wanted => Some((name.span(), TokenStream::new())),
        _ => None,
    }
}

/// Whether the group after these tokens belongs to a macro's call or definition.
fn opens_macro(before: &[TokenTree]) -> bool {
    match before {
        [.., TokenTree::Ident(_), bang] if is_punct(bang, '!') => true,
        [.., TokenTree::Ident(keyword), bang, TokenTree::Ident(_)] => {
            keyword == "macro_rules" && is_punct(bang, '!')
        }
        _ => false,
    }
}

pub(super) fn is_punct(token: &TokenTree, character: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == character)
}

pub(super) fn is_group(token: &TokenTree, delimiter: Delimiter) -> bool {
    matches!(token, TokenTree::Group(group) if group.delimiter() == delimiter)
}

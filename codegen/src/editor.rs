//! What the attributes expand to for rust-analyzer: the user's own tokens, as Rust over `roundel::language`.
//!
//! Nothing here parses a body, since completion is needed when one is half typed.

use std::path::Path;

use proc_macro2::{Delimiter, Group, Ident, Spacing, TokenStream, TokenTree};
use quote::{quote, quote_spanned};

/// Whether this process is rust-analyzer's server of macros, or a compiler that a test asks to stand in for it.
///
/// A `#[cfg(rust_analyzer)]` in the output would not do. It is unset in dependencies, rustc warns of it, and the
/// checker would still run at every keystroke.
pub fn is_asking() -> bool {
    let mut arguments = std::env::args_os();
    let program = arguments.next().unwrap_or_default();
    let name = Path::new(&program).file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b"rust-analyzer")
        || arguments.any(|argument| argument == "--cfg=roundel_editor")
}

/// The two items that a collective becomes, with a copy of its body inside the function.
pub fn collective(item: TokenStream) -> Option<TokenStream> {
    let tokens = Vec::from_iter(item);
    let keyword = (tokens.iter())
        .position(|token| matches!(token, TokenTree::Ident(word) if word == "fn"))?;
    let (head, rest) = tokens.split_at_checked(keyword + 2)?;
    let function: syn::ItemFn = syn::parse2(quote!(#(#head)* () {})).ok()?;
    let (visibility, ptx) = (function.vis, crate::expand::ptx_name(&function.sig.ident));
    let copy = helper(quote!(fn __body #(#rest)*));
    Some(quote! {
        #visibility const #ptx: ::roundel::Ptx = ::roundel::__private::find_ptx(&[], 0);

        #(#head)* () -> ::roundel::Algorithm {
            #copy
            ::core::unreachable!()
        }
    })
}

/// A copy of a function, which the copies of its users call.
pub fn helper(item: TokenStream) -> TokenStream {
    let copy = rewrite(item);
    quote!(#[allow(unused, nonstandard_style)] #copy)
}

fn is_punct(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == mark)
}

/// Makes Rust of the places where the language is not typed as Rust is. The user's tokens keep their spans.
fn rewrite(stream: TokenStream) -> TokenStream {
    use TokenTree::{Ident as Word, Punct};

    let tokens = Vec::from_iter(stream);
    let mut output = TokenStream::new();
    // What opens the body of the function whose parameters came last.
    let mut prologue = None;
    for (place, token) in tokens.iter().enumerate() {
        let (before, after) = (&tokens[..place], &tokens[place + 1..]);
        let TokenTree::Group(group) = token else {
            let ends_range = matches!(before, [.., Punct(dot)] if dot.spacing() == Spacing::Joint);
            if is_punct(token, '.') && !ends_range && matches!(after, [Word(_), ..]) {
                output.extend(quote_spanned!(token.span()=> .__dot()));
            }
            output.extend([token.clone()]);
            continue;
        };
        let inner = rewrite(group.stream());
        let inner = match (group.delimiter(), before) {
            (Delimiter::Parenthesis, [.., Word(keyword), Word(_)]) if keyword == "fn" => {
                parameters(inner, prologue.insert(TokenStream::new()))
            }
            (Delimiter::Parenthesis, [.., dot, Word(name)]) if is_punct(dot, '.') => {
                modifier_arguments(name, inner)
            }
            (Delimiter::Parenthesis, [.., Word(name)]) if name == "concurrently" => {
                quote_spanned!(group.span()=> [#inner])
            }
            (Delimiter::Brace, _) => match prologue.take() {
                Some(lets) => quote!(use ::roundel::language::*; #lets #inner),
                None => inner,
            },
            // An attribute is Rust already.
            (Delimiter::Bracket, [.., mark]) if is_punct(mark, '#') => group.stream(),
            _ => inner,
        };
        let mut copy = Group::new(group.delimiter(), inner);
        copy.set_span(group.span());
        output.extend([TokenTree::Group(copy)]);
    }
    output
}

/// A `Mesh` takes any shape and `Peers` any form of list, so `lets` gains statements that convert them.
fn parameters(list: TokenStream, lets: &mut TokenStream) -> TokenStream {
    let tokens = Vec::from_iter(list);
    let each = tokens.split(|token| is_punct(token, ','));
    let each = each.map(|parameter| match parameter {
        [name, colon, TokenTree::Ident(kind)] if kind == "Mesh" || kind == "Peers" => {
            lets.extend(quote!(let #name: #kind = #name.into();));
            quote!(#name #colon impl ::core::convert::Into<::roundel::language::#kind>)
        }
        [name, colon, TokenTree::Ident(kind)]
            if kind.to_string().starts_with(char::is_uppercase) =>
        {
            quote!(#name #colon ::roundel::language::#kind)
        }
        other => quote!(#(#other)*),
    });
    quote!(#(#each),*)
}

/// Words such as `input` and `node` are keywords only here. Anywhere else they may be variables.
fn modifier_arguments(name: &Ident, arguments: TokenStream) -> TokenStream {
    let is_named = arguments.clone().into_iter().count() <= 1;
    let kind = match name.to_string().as_str() {
        "reading" | "writing" => quote!(Buffer),
        "accumulate" => quote!(Precision),
        "over" if is_named => quote!(Group),
        "over" => return quote!(Group::of(#arguments)),
        _ => return arguments,
    };
    quote!(#kind::#arguments)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names on the lines that follow documentation in a file of `roundel::language`.
    fn documented(file: &str) -> Vec<String> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../host/src/language");
        let text = std::fs::read_to_string(folder.join(file)).unwrap();
        let lines = text.lines().map(str::trim);
        let lines = Vec::from_iter(lines.filter(|line| !line.starts_with("#[")));
        let items = lines
            .windows(2)
            .filter(|pair| pair[0].starts_with("///") && !pair[1].starts_with("///"));
        let heads = items.filter_map(|pair| pair[1].split(['(', ':', ';']).next());
        heads
            .flat_map(|head| head.split([' ', ',']))
            .map(str::to_owned)
            .collect()
    }

    /// The parser lists the names that it knows when it meets one that is like none of them.
    #[test]
    fn every_name_that_the_parser_lists_is_documented() {
        for (file, shape, body) in [
            ("primitives.rs", "Ring", "qqqq(chunk(0))"),
            ("primitives.rs", "Ring", "qq_qq(chunk(0))"),
            ("shapes.rs", "Qqqq", ""),
            ("shapes.rs", "Ring", "let _ = at.qqqq;"),
            ("shapes.rs", "Tree", "let _ = at.qqqq;"),
            ("shapes.rs", "Ring", "let _ = at.qqqq();"),
            ("shapes.rs", "Tree", "match at.position { Qqqq => {} }"),
            ("statements.rs", "Ring", "send(chunk(0)).qqqq(0)"),
            ("statements.rs", "Ring", "run(ring_all_reduce).qqqq(0)"),
            ("values.rs", "Ring", "let _ = at.len.qqqq();"),
        ] {
            let item = format!("fn f(at: {shape}) {{ {body} }}").parse().unwrap();
            let parsed = roundel_dsl::parse::function(quote!(AllReduce), item, Default::default());
            let message = parsed.unwrap_err().to_string();
            let (_, known) = message.split_once("expected one of ").expect(&message);
            let documented = documented(file);
            for name in known.split(", ").map(|name| name.trim_matches('`')) {
                assert!(
                    documented.iter().any(|item| item == name),
                    "{file} lacks `{name}`"
                );
            }
        }
    }

    #[test]
    fn a_half_typed_body_is_copied() {
        let copy = collective(quote!(fn f(at: Ring) { let x = at.; recvRed })).unwrap();
        assert!(
            copy.to_string().contains("let x = at . ; recvRed"),
            "{copy}"
        );
    }
}

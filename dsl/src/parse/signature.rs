//! The attribute's arguments and the function's signature.

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::{Error, Ident, LitStr, Token};

use super::{gather, unknown};
use crate::ir::{Collective, Shape};

pub(super) const NAME_THE_COLLECTIVE: &str =
    "name the collective, as in `#[collective(AllReduce)]`";
pub(super) const SHAPES: [Shape; 4] = [Shape::Ring, Shape::Tree, Shape::Mesh, Shape::Pair];

pub(super) struct Signature {
    pub name: String,
    pub collective: Collective,
    pub shape: Shape,
    /// The parameter's name.
    pub place: String,
    pub cpu_only: bool,
    pub on_request: bool,
    pub exact_only: bool,
    pub out_of_place_only: bool,
    pub pairwise: bool,
    /// Errors that leave the body's meaning clear.
    pub errors: Vec<Error>,
}

struct Options {
    collective: Collective,
    name: Option<LitStr>,
    cpu_only: bool,
    on_request: bool,
    exact_only: bool,
    out_of_place_only: bool,
    pairwise: bool,
}

pub(super) fn parse(attr: TokenStream, function: &syn::ItemFn) -> syn::Result<Signature> {
    let signature = &function.sig;
    let (options, (place, shape)) = match (options.parse2(attr), parameter(signature)) {
        (Ok(options), Ok(parameter)) => (options, parameter),
        (Err(mut first), Err(second)) => {
            first.combine(second);
            return Err(first);
        }
        (Err(error), _) | (_, Err(error)) => return Err(error),
    };
    let mut errors = Vec::new();
    let (name, span) = match &options.name {
        Some(name) => (name.value(), name.span()),
        None => (signature.ident.unraw().to_string(), signature.ident.span()),
    };
    if name.is_empty()
        || !name
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    {
        errors.push(Error::new(
            span,
            "an algorithm's name consists of `a` to `z`, digits and `_`",
        ));
    }
    let qualifiers = [
        signature.constness.to_token_stream(),
        signature.asyncness.to_token_stream(),
        signature.safety.to_token_stream(),
        signature.abi.to_token_stream(),
        signature.generics.to_token_stream(),
        signature.generics.where_clause.to_token_stream(),
        signature.variadic.to_token_stream(),
        signature.output.to_token_stream(),
    ];
    for tokens in qualifiers.iter().filter(|tokens| !tokens.is_empty()) {
        let message = "a collective is a plain `fn`, with no qualifiers, generics or return type";
        errors.push(Error::new_spanned(tokens, message));
    }
    if (shape == Shape::Pair) != (options.collective == Collective::SendRecv) {
        let message = "`SendRecv` takes a `Pair`, and no other collective does";
        errors.push(Error::new_spanned(&signature.inputs, message));
        gather(std::mem::take(&mut errors))?;
    }
    Ok(Signature {
        name,
        collective: options.collective,
        shape,
        place,
        cpu_only: options.cpu_only,
        on_request: options.on_request,
        exact_only: options.exact_only,
        out_of_place_only: options.out_of_place_only,
        pairwise: options.pairwise,
        errors,
    })
}

fn options(input: ParseStream<'_>) -> syn::Result<Options> {
    if input.is_empty() {
        return Err(Error::new(Span::call_site(), NAME_THE_COLLECTIVE));
    }
    let kind: Ident = input
        .parse()
        .map_err(|error| Error::new(error.span(), NAME_THE_COLLECTIVE))?;
    let mut options = Options {
        collective: variant("collective", &kind, Collective::KNOWN)?,
        name: None,
        cpu_only: false,
        on_request: false,
        exact_only: false,
        out_of_place_only: false,
        pairwise: false,
    };
    while !input.is_empty() {
        input.parse::<Token![,]>()?;
        if input.is_empty() {
            break;
        }
        let option: Ident = input.parse()?;
        let repeated = match option.to_string().as_str() {
            "name" => {
                input.parse::<Token![=]>()?;
                options.name.replace(input.parse()?).is_some()
            }
            "cpu_only" => std::mem::replace(&mut options.cpu_only, true),
            "on_request" => std::mem::replace(&mut options.on_request, true),
            "exact_only" => std::mem::replace(&mut options.exact_only, true),
            "out_of_place_only" => std::mem::replace(&mut options.out_of_place_only, true),
            "pairwise" => std::mem::replace(&mut options.pairwise, true),
            other => {
                return Err(Error::new(
                    option.span(),
                    unknown(
                        "option",
                        other,
                        &[
                            "name",
                            "cpu_only",
                            "on_request",
                            "exact_only",
                            "out_of_place_only",
                            "pairwise",
                        ],
                    ),
                ));
            }
        };
        if repeated {
            return Err(Error::new(
                option.span(),
                format!("`{option}` is given twice"),
            ));
        }
    }
    Ok(options)
}

fn parameter(signature: &syn::Signature) -> syn::Result<(String, Shape)> {
    let message = "a collective takes one parameter, such as `at: Ring`";
    let [syn::FnArg::Typed(parameter)] = Vec::from_iter(&signature.inputs)[..] else {
        return Err(Error::new(signature.paren_token.span.join(), message));
    };
    let name = super::statement::binding(&parameter.pat);
    match (name, syn::parse2::<Ident>(parameter.ty.to_token_stream())) {
        (Some(name), Ok(shape)) => Ok((name, variant("shape", &shape, &SHAPES)?)),
        _ => Err(Error::new_spanned(parameter, message)),
    }
}

/// The variant of an enum that an identifier names.
fn variant<T: Copy + std::fmt::Debug>(kind: &str, ident: &Ident, all: &[T]) -> syn::Result<T> {
    let names: Vec<String> = all.iter().map(|variant| format!("{variant:?}")).collect();
    match names.iter().position(|name| ident == name) {
        Some(index) => Ok(all[index]),
        None => Err(Error::new(
            ident.span(),
            unknown(kind, &ident.to_string(), &names),
        )),
    }
}

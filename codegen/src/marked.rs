//! What the attributes on plain Rust share: reductions, epilogues and codecs.

use proc_macro2::{Delimiter, Ident, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Item, ItemFn, ItemStruct, Visibility};

const HALVES: &str = include_str!("reduction/halves.rs");

/// Marked code that is compiled alone for GPUs, and linked into kernels.
pub(crate) struct Unit {
    /// Its attribute.
    pub kind: &'static str,
    pub name: String,
    pub hash: u64,
    /// That of its crate.
    pub source: String,
}

/// What each item with an attribute in a Rust file parses to. A file that is not Rust has none.
pub(crate) fn all_in<T>(
    source: &str,
    attribute: &str,
    parse: impl Fn(TokenStream, TokenStream) -> T,
) -> Vec<T> {
    if !source.contains(attribute) {
        return Vec::new();
    }
    let marked = roundel_dsl::parse::marked(source, attribute).unwrap_or_default();
    Vec::from_iter((marked.into_iter()).map(|marked| parse(marked.arguments, marked.item)))
}

/// Reads an attribute's arguments.
pub(crate) fn is_cpu_only(attribute: TokenStream) -> syn::Result<bool> {
    match syn::parse2::<Option<Ident>>(attribute.clone()) {
        Ok(None) => Ok(false),
        Ok(Some(option)) if option == "cpu_only" => Ok(true),
        _ => Err(Error::new_spanned(
            attribute,
            "the only option is `cpu_only`",
        )),
    }
}

/// A name without any `r#`.
pub(crate) fn label(name: &Ident) -> String {
    syn::ext::IdentExt::unraw(name).to_string()
}

/// The constant that stands for a function or a module.
pub(crate) fn constant(name: &Ident) -> Ident {
    format_ident!("{}", label(name).to_uppercase(), span = name.span())
}

/// Whether it is an ordinary, safe function.
pub(crate) fn is_plain(signature: &syn::Signature) -> bool {
    signature.asyncness.is_none()
        && signature.safety.to_token_stream().is_empty()
        && signature.abi.is_none()
}

/// A crate that stands in for `roundel` and `half`, so that `f16` and `bf16` are found by any of their paths.
pub(crate) fn crate_round(item: &Item, code: TokenStream) -> String {
    let is_free = |name: &&str| !matches!(item, Item::Mod(module) if module.ident == name);
    let aliases = ["roundel", "half"].into_iter().filter(is_free);
    let aliases = String::from_iter(aliases.map(|name| format!("extern crate self as {name};\n")));
    let code = syn::parse2(code.clone())
        .map_or_else(|_| code.to_string(), |file| prettyplease::unparse(&file));
    format!(
        "#![allow(warnings)]\n{aliases}pub use roundel_halves::*;\n{code}\nmod roundel_halves {{\n{HALVES}}}\n"
    )
}

/// The handler of a crate for GPUs. The build refuses PTX in which it is left.
pub(crate) fn panic_handler() -> TokenStream {
    quote::quote! {
        #[panic_handler]
        fn roundel_panic(_: &core::panic::PanicInfo) -> ! {
            unsafe { core::arch::asm!("trap;", options(noreturn)) }
        }
    }
}

/// Assertions that a struct is plain data. `role` is what it is, such as "an element".
pub(crate) fn assert_plain(record: &ItemStruct, role: &str) -> syn::Result<TokenStream> {
    let name = &record.ident;
    let is_c = |attribute: &syn::Attribute| {
        let mut parts = attribute
            .meta
            .require_list()
            .into_iter()
            .flat_map(|list| list.tokens.clone());
        attribute.path().is_ident("repr")
            && parts.any(|part| matches!(&*part.to_string(), "C" | "transparent"))
    };
    if !record.attrs.iter().any(is_c) {
        return Err(Error::new(
            name.span(),
            format!("{role} needs `#[repr(C)]`, so that the CPU and the GPU lay it out alike"),
        ));
    }
    // The sizes below would count a field that is left out, and so miss padding.
    let mut attributes = record.fields.iter().flat_map(|field| &field.attrs);
    if let Some(condition) = attributes.find(|it| {
        ["cfg", "cfg_attr"]
            .iter()
            .any(|name| it.path().is_ident(name))
    }) {
        return Err(Error::new_spanned(
            condition,
            format!("{role}'s fields cannot be conditional"),
        ));
    }
    let fields = (record.fields.iter())
        .map(|syn::Field { ty, .. }| quote_spanned!(ty.span()=> ::roundel::__private::size_of_plain::<#ty>()));
    let padded = format!("{role} may have no padding");
    Ok(quote_spanned!(name.span()=> assert!(size_of::<#name>() #(- #fields)* == 0, #padded);))
}

/// Without its attributes, some of which the compiler consumes before the macro runs.
pub(crate) fn bare(item: &Item) -> TokenStream {
    let mut item = item.clone();
    if let Item::Fn(ItemFn { attrs, vis, .. }) | Item::Mod(syn::ItemMod { attrs, vis, .. }) =
        &mut item
    {
        attrs.clear();
        *vis = Visibility::Inherited;
    }
    item.into_token_stream()
}

/// Text that is the same whether the compiler or the build script has split the tokens, and has no documentation.
pub(crate) fn canonical(tokens: TokenStream) -> String {
    let is_doc = |group: &proc_macro2::Group| matches!(group.stream().into_iter().next(), Some(TokenTree::Ident(name)) if name == "doc");
    let mut text = String::new();
    for token in tokens {
        match token {
            TokenTree::Group(group) if group.delimiter() == Delimiter::None => {
                text += &canonical(group.stream())
            }
            TokenTree::Group(group)
                if is_doc(&group) && (text.ends_with("# ") || text.ends_with("# ! ")) =>
            {
                text.truncate(text.rfind('#').unwrap_or(0));
            }
            TokenTree::Group(group) => {
                text += &format!("{:?}({}) ", group.delimiter(), canonical(group.stream()))
            }
            other => text += &format!("{other} "),
        }
    }
    text
}

//! The `epilogue` and `codec` attributes: a user's code as a stage of the CPU's loops and of the GPU's kernels.
//!
//! A stage has a *variant* for each element type. The macro and the build script write the same adapter for it, which
//! implements one of the traits in `roundel_device::stage`.

mod codec;
mod epilogue;
mod folds;

use proc_macro2::{Ident, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::{Item, ItemFn, parse_quote};

use crate::marked::{self, Unit, bare, canonical};

const RUNTIME: &str = include_str!(concat!(env!("OUT_DIR"), "/stage.rs"));

/// Edits the marked item, so that it holds or is followed by what `Site` makes of each stage.
type Amend = fn(&mut Item, &mut Site<'_>) -> syn::Result<TokenStream>;

/// Where a marked item is compiled.
enum Site<'a> {
    /// In its own crate, with an expression for the table of its PTX.
    Host(TokenStream),
    /// Nowhere. The names and hashes of the variants are only listed.
    Listing(&'a mut Vec<(String, u64)>),
    /// In the crate of the variant with this hash.
    Gpu(u64),
}

/// One element type of one stage.
struct Variant {
    /// The stage's name, and the type's if there are several.
    name: String,
    hash: u64,
    /// Items that define `RoundelStage`, and implement its trait.
    adapter: TokenStream,
    /// For the host, an expression that describes it. It may use `PTX`.
    description: TokenStream,
    /// For a GPU, the function that is linked into kernels.
    export: TokenStream,
}

impl Site<'_> {
    /// What stands for a stage here. `define` makes the host's constant of an array of descriptions.
    fn emit(
        &mut self,
        variants: Vec<Variant>,
        define: impl FnOnce(TokenStream) -> TokenStream,
    ) -> TokenStream {
        let variants = variants.into_iter();
        match self {
            Self::Host(table) => {
                let each = variants.map(|Variant { hash, adapter, description, .. }| {
                    quote!({
                        #adapter
                        const PTX: ::roundel::Ptx = ::roundel::__private::find_ptx(ROUNDEL_TABLE, #hash);
                        #description
                    })
                });
                define(quote!({
                    const ROUNDEL_TABLE: ::roundel::__private::PtxTable = #table;
                    [#(#each),*]
                }))
            }
            Self::Listing(found) => {
                found.extend(variants.map(|variant| (variant.name, variant.hash)));
                TokenStream::new()
            }
            Self::Gpu(wanted) => (variants.filter(|variant| variant.hash == *wanted))
                .map(
                    |Variant {
                         adapter, export, ..
                     }| quote!(const _: () = { #adapter #export };),
                )
                .collect(),
        }
    }
}

/// The element types that a generic stage has variants for.
fn floats() -> [(&'static str, TokenStream); 3] {
    [
        ("f32", quote!(f32)),
        ("f16", quote!(::roundel::f16)),
        ("bf16", quote!(::roundel::bf16)),
    ]
}

/// Stands for all the marked code, since a stage may call the rest.
///
/// The GPU's copy is compiled without the crate's features, so a condition could give it other types than the host has checked.
fn code_of(item: &Item) -> syn::Result<String> {
    match condition_in(bare(item)) {
        Some(condition) => Err(syn::Error::new(
            condition.span(),
            "a stage must be the same on the CPU and the GPU, so nothing in it can be conditional; put `cfg` on the whole of it",
        )),
        None => Ok(canonical(bare(item))),
    }
}

fn condition_in(tokens: TokenStream) -> Option<Ident> {
    tokens.into_iter().find_map(|token| match token {
        TokenTree::Group(group) => condition_in(group.stream()),
        TokenTree::Ident(name)
            if matches!(&*marked::label(&name), "cfg" | "cfg_attr" | "cfg_select") =>
        {
            Some(name)
        }
        _ => None,
    })
}

fn hash_of(name: &str, code: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(format!("{name} {code}").as_bytes())
}

/// A machine's loop is fast only with the user's function inside it.
fn inline(function: &mut ItemFn) {
    (function.attrs).retain(|attribute| !attribute.path().is_ident("inline"));
    function.attrs.push(parse_quote!(#[inline(always)]));
}

/// The item with a constant for each epilogue, or the errors in it.
pub fn epilogue(attribute: TokenStream, item: TokenStream) -> TokenStream {
    expand(attribute, item, epilogue::amend)
}

/// The item with a constant for each codec, or the errors in it.
pub fn codec(attribute: TokenStream, item: TokenStream) -> TokenStream {
    expand(attribute, item, codec::amend)
}

fn expand(attribute: TokenStream, item: TokenStream, amend: Amend) -> TokenStream {
    let expanded = || {
        let table = crate::expand::ptx_table(marked::is_cpu_only(attribute)?);
        let mut item = syn::parse2(item)?;
        let after = amend(&mut item, &mut Site::Host(table))?;
        Ok(quote!(#item #after))
    };
    expanded().unwrap_or_else(syn::Error::into_compile_error)
}

/// The variants for GPUs in a Rust file, without those that do not parse.
pub(crate) fn units_in(source: &str) -> Vec<Unit> {
    let kinds: [(_, Amend); 2] = [("epilogue", epilogue::amend), ("codec", codec::amend)];
    let of_kind = |(kind, amend)| {
        marked::all_in(source, kind, |attribute, item| {
            units(kind, amend, attribute, item)
        })
    };
    kinds
        .into_iter()
        .flat_map(of_kind)
        .flatten()
        .flatten()
        .collect()
}

fn units(
    kind: &'static str,
    amend: Amend,
    attribute: TokenStream,
    item: TokenStream,
) -> syn::Result<Vec<Unit>> {
    let (item, mut variants): (Item, _) = (syn::parse2(bare(&syn::parse2(item)?))?, Vec::new());
    if !marked::is_cpu_only(attribute)? {
        amend(&mut item.clone(), &mut Site::Listing(&mut variants))?;
    }
    let unit = |(name, hash)| {
        let mut item = item.clone();
        let after = amend(&mut item, &mut Site::Gpu(hash))?;
        Ok(Unit {
            kind,
            name,
            hash,
            source: source_for_gpu(item, after),
        })
    };
    variants.into_iter().map(unit).collect()
}

fn source_for_gpu(mut item: Item, after: TokenStream) -> String {
    import_exact_methods(&mut item);
    let (code, handler) = (item.to_token_stream(), marked::panic_handler());
    let code = marked::crate_round(
        &item,
        quote! {
            pub use roundel_stage::{epilogue::Row, float::Float, prelude::*};

            pub mod __private {
                pub use crate::roundel_stage as stage;
            }

            #code
            #after
            #handler
        },
    );
    format!(
        "#![no_std]
#![feature(abi_ptx, asm_experimental_arch, core_float_math, stmt_expr_attributes)]
{code}pub mod roundel_stage {{
use crate::{{F8E4M3, F8E5M2, bf16, f16}};
pub use memory::each;
{RUNTIME}}}
"
    )
}

/// On the host these are inherent methods, which need no import.
fn import_exact_methods(item: &mut Item) {
    if let Item::Mod(syn::ItemMod {
        content: Some((_, items)),
        ..
    }) = item
    {
        items.iter_mut().for_each(import_exact_methods);
        items.push(parse_quote!(
            use crate::ExactMethods as _;
        ));
    }
}

#[cfg(test)]
mod tests;

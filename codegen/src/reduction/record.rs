//! The structs that a module's reductions combine.

use proc_macro2::{Ident, TokenStream};
use quote::quote_spanned;
use syn::spanned::Spanned;
use syn::{Error, Item, ItemStruct, Type};

use super::Function;

/// Each one's name, and assertions that it is plain data.
pub(super) fn elements(
    item: &Item,
    functions: &[Function],
) -> syn::Result<Vec<(Ident, TokenStream)>> {
    let Item::Mod(syn::ItemMod {
        content: Some((_, items)),
        ..
    }) = item
    else {
        return Ok(Vec::new());
    };
    let is_element = |record: &ItemStruct| {
        let names = |function: &Function| matches!(&function.element, Type::Path(own) if own.path.is_ident(&record.ident));
        functions.iter().any(names)
    };
    let element = |item: &Item| match item {
        Item::Struct(record) if is_element(record) => {
            Some(checks(record).map(|checks| (record.ident.clone(), checks)))
        }
        _ => None,
    };
    items.iter().filter_map(element).collect()
}

fn checks(record: &ItemStruct) -> syn::Result<TokenStream> {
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
            "an element needs `#[repr(C)]`, so that the CPU and the GPU lay it out alike",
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
            "an element's fields cannot be conditional",
        ));
    }
    let fields = (record.fields.iter())
        .map(|syn::Field { ty, .. }| quote_spanned!(ty.span()=> ::roundel::__private::size_of_plain::<#ty>()));
    Ok(quote_spanned! {name.span()=>
        assert!(size_of::<#name>() == 0 #(+ #fields)*, "an element may have no padding");
        assert!(matches!(size_of::<#name>(), 1 | 2 | 4 | 8), "an element has 1, 2, 4 or 8 bytes");
    })
}

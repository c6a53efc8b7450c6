//! The structs that a module's reductions combine.

use proc_macro2::{Ident, TokenStream};
use quote::quote_spanned;
use syn::{Item, ItemStruct, Type};

use super::Function;
use crate::marked::assert_plain;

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
    let plain = assert_plain(record, "an element")?;
    Ok(quote_spanned! {name.span()=>
        #plain
        assert!(matches!(size_of::<#name>(), 1 | 2 | 4 | 8), "an element has 1, 2, 4 or 8 bytes");
    })
}

//! What the `reduction` attribute expands to.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, quote};
use syn::Item;

use super::{Function, Reductions};
use crate::expand::ptx_table;

/// The item, with a constant for each reduction and what makes elements of its structs; or the errors in it.
pub fn expand(attribute: TokenStream, item: TokenStream) -> TokenStream {
    let expanded = Reductions::parse(attribute, item.clone()).map(amend);
    expanded.unwrap_or_else(|error| [error.into_compile_error(), item].into_iter().collect())
}

fn amend(
    Reductions {
        mut item,
        cpu_only,
        functions,
        records,
    }: Reductions,
) -> TokenStream {
    let operations = functions
        .iter()
        .map(|function| operation(function, cpu_only));
    let added = operations.chain(records.iter().map(element)).collect();
    let Item::Mod(syn::ItemMod {
        content: Some((_, items)),
        ..
    }) = &mut item
    else {
        return quote!(#item #added);
    };
    items.push(Item::Verbatim(added));
    item.into_token_stream()
}

fn operation(function: &Function, cpu_only: bool) -> TokenStream {
    let Function {
        name,
        visibility,
        element,
        hash,
    } = function;
    let (label, table) = (function.label(), ptx_table(cpu_only));
    let constant = crate::marked::constant(name);
    let doc = format!("The reduction by [`{label}`].");
    quote! {
        #[doc = #doc]
        #visibility const #constant: ::roundel::Op<#element> = {
            struct Function;
            // `Op::Custom` takes only an `Element`, which is plain data of such a size.
            #[allow(clippy::undocumented_unsafe_blocks)]
            unsafe impl ::roundel::__private::Combine for Function {
                type Element = #element;

                #[inline(always)]
                fn combine(left: #element, right: #element) -> #element {
                    #name(left, right)
                }
            }
            static COMBINER: ::roundel::__private::Combiner = ::roundel::__private::Combiner::new::<Function>(
                #label,
                #hash,
                ::roundel::__private::find_ptx(#table, #hash),
            );
            #[allow(clippy::undocumented_unsafe_blocks)]
            unsafe { COMBINER.op() }
        };
    }
}

/// Shows that a struct is plain data, and then says so.
fn element((name, checks): &(Ident, TokenStream)) -> TokenStream {
    quote! {
        #[allow(clippy::undocumented_unsafe_blocks, clippy::identity_op)]
        const _: () = {
            #checks
            unsafe impl ::roundel::__private::bytemuck::Zeroable for #name {}
            unsafe impl ::roundel::__private::bytemuck::Pod for #name {}
            unsafe impl ::roundel::cuda::cudarc::driver::DeviceRepr for #name {}
            unsafe impl ::roundel::cuda::cudarc::driver::ValidAsZeroBits for #name {}
            unsafe impl ::roundel::__private::Sealed for #name {
                const IS_RECORD: bool = true;
            }
            impl ::roundel::Element for #name {
                const DATA_TYPE: ::roundel::DataType = ::roundel::__private::carrier_of::<#name>();
            }
        };
    }
}

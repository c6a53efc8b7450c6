//! The crates in which a reduction is compiled alone: for a GPU, and as a plugin's library.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use roundel_device::element::DataType;
use syn::Item;

use super::{Function, Reductions};
use crate::marked::{self, Unit, bare};

const FOLD: &str = include_str!(concat!(env!("OUT_DIR"), "/custom.rs"));

impl Reductions {
    /// Those of its functions, unless they are for the CPU only.
    pub(crate) fn units(&self) -> impl Iterator<Item = Unit> {
        let functions = self.functions.iter().filter(|_| !self.cpu_only);
        functions.map(|function| Unit {
            kind: "reduction",
            name: function.label(),
            hash: function.hash,
            source: self.source_for_gpu(function),
        })
    }

    /// A crate whose `roundel_fold` has the parameters of the general kernels' own.
    fn source_for_gpu(&self, function: &Function) -> String {
        let handler = marked::panic_handler();
        let (code, path) = (bare(&self.item), self.path(function));
        let rest = quote! {
            #code

            #[unsafe(no_mangle)]
            extern "C" fn roundel_fold(_: u32, _: u32, left: u64, right: u64) -> u64 {
                unsafe { roundel_custom::fold_words(left, right, self::#path) }
            }

            #handler
        };
        format!(
            "#![no_std]\n#![feature(asm_experimental_arch)]\n{}",
            self.with_prelude(rest)
        )
    }

    /// A crate that exports the loop and the element which `roundel::Plugin` looks for.
    pub(crate) fn source_for_plugin(&self, function: &Function) -> String {
        use DataType::{Bf16, F16, F32, F64, I8, I32, I64, U8, U32, U64};
        let mut item = self.item.clone();
        if let Item::Mod(syn::ItemMod {
            content: Some((_, items)),
            ..
        }) = &mut item
        {
            items.extend(self.records.iter().map(|(name, checks)| {
                Item::Verbatim(quote!(const _: () = { #checks impl ::roundel::__private::Element for #name {} };))
            }));
        }
        let (code, path) = (bare(&item), self.path(function));
        let types = [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16];
        let names = types.map(|known| format_ident!("{}", format!("{known:?}").to_lowercase()));
        let numbers = types.map(|known| known as i32);
        self.with_prelude(quote! {
            #code

            pub mod __private {
                use crate::roundel_halves::*;

                #[diagnostic::on_unimplemented(message = "`{Self}` is neither a built-in element nor a struct of the module")]
                pub trait Element: Copy {
                    const NUMBER: i32 = -1;
                }
                #[diagnostic::on_unimplemented(message = "not all bits are a value of `{Self}`")]
                pub trait Plain {}
                #(impl Plain for #names {} impl Element for #names { const NUMBER: i32 = #numbers; })*
                impl Plain for i16 {}
                impl Plain for u16 {}
                impl<T: Plain, const N: usize> Plain for [T; N] {}

                pub const fn size_of_plain<T: Plain>() -> usize {
                    size_of::<T>()
                }

                pub const fn describe<T: Element>(_: fn(T, T) -> T) -> [i32; 2] {
                    [size_of::<T>() as i32, T::NUMBER]
                }

                pub unsafe fn fold<T: Element>(left: *const T, right: *const T, target: *mut T, count: usize, combine: impl Fn(T, T) -> T) {
                    for index in 0..count {
                        let (left, right) = (left.add(index).read_unaligned(), right.add(index).read_unaligned());
                        target.add(index).write_unaligned(crate::roundel_custom::fold(left, right, &combine));
                    }
                }
            }

            #[unsafe(no_mangle)]
            static ROUNDEL_ELEMENT: [i32; 2] = __private::describe(self::#path);

            #[unsafe(no_mangle)]
            unsafe extern "C" fn roundel_fold(left: *const u8, right: *const u8, target: *mut u8, count: usize) -> bool {
                std::panic::catch_unwind(|| __private::fold(left.cast(), right.cast(), target.cast(), count, self::#path)).is_ok()
            }
        })
    }

    fn path(&self, Function { name, .. }: &Function) -> TokenStream {
        match &self.item {
            Item::Mod(syn::ItemMod { ident, .. }) => quote!(#ident::#name),
            _ => quote!(#name),
        }
    }

    fn with_prelude(&self, rest: TokenStream) -> String {
        let code = marked::crate_round(&self.item, rest);
        format!("{code}mod roundel_custom {{\n{FOLD}}}\n")
    }
}

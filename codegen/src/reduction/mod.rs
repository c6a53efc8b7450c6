//! The `reduction` attribute: a user's function as an operation of the CPU's loops and of the GPU's kernels.

mod expand;
#[cfg(test)]
mod halves;
#[cfg(test)]
mod halves_tests;
mod record;
mod source;

use proc_macro2::{Ident, TokenStream};
use quote::ToTokens;
use syn::{Error, FnArg, Item, ItemFn, ReturnType, Type, Visibility};

pub use self::expand::expand;
use crate::marked::{self, bare, canonical};

const SIGNATURE: &str = "a reduction is a plain `fn(T, T) -> T`";

/// A marked function or module.
pub struct Reductions {
    item: Item,
    pub(crate) cpu_only: bool,
    pub(crate) functions: Vec<Function>,
    /// Each struct that is an element, with assertions that it is plain data.
    records: Vec<(Ident, TokenStream)>,
}

/// One that becomes an operation.
pub(crate) struct Function {
    pub name: Ident,
    visibility: Visibility,
    element: Type,
    /// Of all the marked code, since the function may call the rest.
    pub hash: u64,
}

impl Reductions {
    /// Each of a Rust file's, or why it does not parse. A file that is not Rust has none.
    pub fn all_in(source: &str) -> Vec<syn::Result<Self>> {
        marked::all_in(source, "reduction", Self::parse)
    }

    /// The names of its functions.
    pub fn names(&self) -> impl Iterator<Item = &Ident> {
        self.functions.iter().map(|function| &function.name)
    }

    pub(crate) fn parse(attribute: TokenStream, item: TokenStream) -> syn::Result<Self> {
        let cpu_only = marked::is_cpu_only(attribute)?;
        let item: Item = syn::parse2(item)?;
        let code = canonical(bare(&item));
        let functions = match &item {
            Item::Fn(function) => {
                vec![
                    Function::of(function, &code)
                        .ok_or_else(|| Error::new_spanned(&function.sig, SIGNATURE))?,
                ]
            }
            Item::Mod(syn::ItemMod {
                content: Some((_, items)),
                ..
            }) => {
                let public = items.iter().filter_map(|item| match item {
                    Item::Fn(function) if !matches!(function.vis, Visibility::Inherited) => {
                        Function::of(function, &code)
                    }
                    _ => None,
                });
                public.collect()
            }
            _ => {
                return Err(Error::new_spanned(
                    item,
                    "mark a function, or a module that is written out in braces",
                ));
            }
        };
        if let (Item::Mod(module), []) = (&item, &functions[..]) {
            return Err(Error::new(
                module.ident.span(),
                format!("this module has no public reduction; {SIGNATURE}"),
            ));
        }
        Ok(Self {
            records: record::elements(&item, &functions)?,
            item,
            cpu_only,
            functions,
        })
    }
}

impl Function {
    pub(crate) fn label(&self) -> String {
        marked::label(&self.name)
    }

    fn of(function: &ItemFn, code: &str) -> Option<Self> {
        let signature = &function.sig;
        let ([FnArg::Typed(left), FnArg::Typed(right)], ReturnType::Type(_, element)) =
            (&Vec::from_iter(&signature.inputs)[..], &signature.output)
        else {
            return None;
        };
        let is_plain = marked::is_plain(signature) && signature.generics.params.is_empty();
        let is_element = |given: &Type| {
            canonical(given.to_token_stream()) == canonical(element.to_token_stream())
        };
        (is_plain && is_element(&left.ty) && is_element(&right.ty)).then(|| Self {
            name: signature.ident.clone(),
            visibility: function.vis.clone(),
            element: (**element).clone(),
            hash: xxhash_rust::xxh3::xxh3_64(format!("{} {code}", signature.ident).as_bytes()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(source: &str) -> Result<Reductions, String> {
        Reductions::parse(TokenStream::new(), source.parse().unwrap())
            .map_err(|error| error.to_string())
    }

    #[test]
    fn only_code_counts_for_the_hash() {
        let hash = |source: &str| parse(source).unwrap().functions[0].hash;
        let plain = hash("mod m { pub fn f(a: u8, b: u8) -> u8 { a & b } }");
        assert_eq!(
            plain,
            hash("#[cfg(all())] pub mod m {\n/// And.\npub fn f(a:u8,b:u8)->u8{a&b}}")
        );
        assert_ne!(
            plain,
            hash("mod m { pub fn f(a: u8, b: u8) -> u8 { a | b } }")
        );
    }

    #[test]
    fn what_is_no_reduction_is_refused() {
        for (source, why) in [
            ("fn f(a: u8, b: u16) -> u8 { a }", "plain `fn(T, T) -> T`"),
            ("fn f<T>(a: T, b: T) -> T { a }", "plain `fn(T, T) -> T`"),
            (
                "unsafe fn f(a: u8, b: u8) -> u8 { a }",
                "plain `fn(T, T) -> T`",
            ),
            (
                "mod m { fn f(a: u8, b: u8) -> u8 { a } }",
                "no public reduction",
            ),
            ("mod m;", "written out"),
        ] {
            assert!(parse(source).err().unwrap().contains(why), "{source}");
        }
    }
}

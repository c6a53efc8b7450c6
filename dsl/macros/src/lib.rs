//! The `collective` attribute. Use it through the `roundel` crate.

use proc_macro::TokenStream;

/// Checks a collective and turns it into a function that returns its `Algorithm`.
#[proc_macro_attribute]
pub fn collective(attribute: TokenStream, item: TokenStream) -> TokenStream {
    roundel_codegen::expand::collective(attribute.into(), item.into()).into()
}

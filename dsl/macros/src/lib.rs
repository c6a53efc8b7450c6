//! The attributes that mark collectives, reductions and stages. Use them through the `roundel` crate.

use proc_macro::{Span, TokenStream};
use roundel_codegen::editor;
use roundel_codegen::expand::{self, Place};

/// Checks a collective and turns it into a function that returns its `Algorithm`.
///
/// The module `roundel::language` documents the names that its body may use.
#[proc_macro_attribute]
pub fn collective(attribute: TokenStream, item: TokenStream) -> TokenStream {
    if editor::is_asking() {
        return editor::collective(item.into()).unwrap_or_default().into();
    }
    let start = Span::call_site();
    let place = Place {
        file: start.local_file(),
        line: start.line(),
        column: start.column(),
    };
    expand::collective(attribute.into(), item.into(), &place).into()
}

/// Marks a function that the collectives of its module may use. They check it and take its text, so it leaves no item.
#[proc_macro_attribute]
pub fn helper(_attribute: TokenStream, item: TokenStream) -> TokenStream {
    if editor::is_asking() {
        return editor::helper(item.into()).into();
    }
    TokenStream::new()
}

/// Makes an `Op` of a function that combines two elements, or of each such public function in a module.
#[proc_macro_attribute]
pub fn reduction(attribute: TokenStream, item: TokenStream) -> TokenStream {
    roundel_codegen::reduction::expand(attribute.into(), item.into()).into()
}

/// Makes an `Epilogue` of a function of one column of a row, or of each such public function in a module.
#[proc_macro_attribute]
pub fn epilogue(attribute: TokenStream, item: TokenStream) -> TokenStream {
    roundel_codegen::stage::epilogue(attribute.into(), item.into()).into()
}

/// Makes a `Codec` of a module with `encode` and `decode`, or of each such module within one.
#[proc_macro_attribute]
pub fn codec(attribute: TokenStream, item: TokenStream) -> TokenStream {
    roundel_codegen::stage::codec(attribute.into(), item.into()).into()
}

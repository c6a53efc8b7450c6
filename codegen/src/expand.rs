//! What the `collective` attribute expands to.

use std::path::PathBuf;

use proc_macro2::{Literal, Span, TokenStream};
use quote::{format_ident, quote};
use roundel_dsl::parse::{self, Definition, Surroundings};
use roundel_dsl::{Needs, Report};

const FORGOTTEN_BUILD_SCRIPT: &str = "this package has no PTX for its collectives: add `roundel-codegen` to \
    [build-dependencies] and write `fn main() { roundel_codegen::build() }` in build.rs, or mark the collective \
    `cpu_only`";

const MADE_BY_MACRO: &str = "the build script cannot see into macros, so this collective would have no PTX: write it \
    out, with what several share in a `#[roundel::helper]`, or mark it `cpu_only`";

/// Where an attribute starts. Lines and columns count from 1.
pub struct Place {
    /// The file, if it is on disk.
    pub file: Option<PathBuf>,
    /// The line.
    pub line: usize,
    /// The column, in characters.
    pub column: usize,
}

impl Place {
    fn surroundings(&self) -> Option<Surroundings> {
        // A documentation test may be in Markdown.
        let file = self
            .file
            .as_ref()
            .filter(|file| file.extension().is_some_and(|kind| kind == "rs"))?;
        parse::surroundings(&std::fs::read_to_string(file).ok()?, self.line, self.column)
    }
}

/// A function that returns the algorithm, and a constant that holds its PTX; or the errors in it.
pub fn collective(attribute: TokenStream, item: TokenStream, place: &Place) -> TokenStream {
    let (module, is_in_macro) = match place.surroundings() {
        Some(Surroundings::Module(module)) => (module, false),
        other => (Default::default(), other.is_some()),
    };
    let expanded = parse::function(attribute, item.clone(), module).and_then(|definition| {
        if is_in_macro && !definition.cpu_only {
            return Err(syn::Error::new(Span::call_site(), MADE_BY_MACRO));
        }
        expand(&definition)
    });
    expanded.unwrap_or_else(|error| {
        let (error, placeholder) = (error.into_compile_error(), placeholder(item));
        quote!(#error #placeholder)
    })
}

/// An expression for the table that the build script writes.
pub(crate) fn ptx_table(cpu_only: bool) -> TokenStream {
    if cpu_only {
        quote!(&[])
    } else {
        quote!(::core::include!(
            ::core::env!("ROUNDEL_PTX_TABLE", #FORGOTTEN_BUILD_SCRIPT)
        ))
    }
}

/// The name of the constant that holds a collective's PTX.
pub(crate) fn ptx_name(function: &syn::Ident) -> syn::Ident {
    format_ident!("{}_PTX", crate::marked::label(function).to_uppercase())
}

/// Keeps the function's name defined, so that its users add no errors of their own.
fn placeholder(item: TokenStream) -> Option<TokenStream> {
    let syn::ItemFn {
        vis,
        sig: syn::Signature { ident, .. },
        ..
    } = syn::parse2(item).ok()?;
    Some(
        quote!(#[allow(dead_code, missing_docs)] #vis fn #ident() -> ::roundel::Algorithm { unreachable!() }),
    )
}

fn expand(definition: &Definition) -> syn::Result<TokenStream> {
    let report = definition.check()?;
    let Definition {
        program,
        ident,
        visibility,
        attributes,
        cpu_only,
        on_request,
        ..
    } = definition;
    let ir = postcard::to_stdvec(program).map_err(|error| syn::Error::new(ident.span(), error))?;
    let (ir, name, hash) = (Literal::byte_string(&ir), &program.name, program.hash());
    let Report {
        reproducible,
        in_rank_order,
        rounds_once,
        unbalanced,
        deep_chunks,
        uncodable,
    } = report;
    let uncodable = uncodable.map_or(quote!(None), |why| {
        let why = format_ident!("{}", format!("{why:?}"));
        quote!(Some(::roundel::__private::Uncodable::#why))
    });
    let Needs {
        second,
        network,
        switch,
        exactness,
        separate_input,
        pairwise,
    } = program.needs();
    let collective = format_ident!("{}", format!("{:?}", program.collective));
    let (body, rust) = (
        crate::schedule::lower(program),
        crate::kernels::source(program),
    );

    let ptx = ptx_name(ident);
    let ptx_doc = format!("The PTX of the `{name}` {}.", program.collective);
    let conditions = attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("cfg"));
    let table = ptx_table(*cpu_only);
    // The compiler has its own view of a module's constants: its `/` and `%` are not Euclidean.
    let constants = definition.constants.iter().map(|(path, value)| {
        let message = format!("a collective takes `{path}` to be {value}, but Rust does not");
        let condition: syn::Expr = syn::parse_str(&format!("{path} == {value}"))?;
        Ok(quote!(
            #[allow(clippy::all)]
            const _: () = assert!(#condition, #message);
        ))
    });
    let constants: TokenStream = constants.collect::<syn::Result<_>>()?;
    Ok(quote! {
        #[doc = #ptx_doc]
        #(#conditions)*
        #visibility const #ptx: ::roundel::Ptx = ::roundel::__private::find_ptx(#table, #hash);

        #(#attributes)*
        #visibility fn #ident() -> ::roundel::Algorithm {
            #constants
            mod generated {
                use ::roundel::__private::device;
                #body
            }
            static DEFINITION: ::roundel::__private::Definition = ::roundel::__private::Definition {
                name: #name,
                collective: ::roundel::Collective::#collective,
                ir: #ir,
                hash: #hash,
                rust: #rust,
                report: ::roundel::__private::Report {
                    reproducible: #reproducible,
                    in_rank_order: #in_rank_order,
                    rounds_once: #rounds_once,
                    unbalanced: #unbalanced,
                    deep_chunks: #deep_chunks,
                    uncodable: #uncodable,
                },
                needs: ::roundel::__private::Needs {
                    second: #second,
                    network: #network,
                    switch: #switch,
                    exactness: #exactness,
                    separate_input: #separate_input,
                    pairwise: #pairwise,
                },
                on_request: #on_request,
                record: ::core::option::Option::Some(::roundel::__private::record::<generated::Body>),
                ptx: #ptx,
            };
            #[allow(clippy::undocumented_unsafe_blocks)]
            unsafe { DEFINITION.algorithm() }
        }
    })
}

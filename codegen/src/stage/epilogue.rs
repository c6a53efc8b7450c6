//! What the `epilogue` attribute makes of a function.

use proc_macro2::{Ident, TokenStream};
use quote::{ToTokens, format_ident, quote};
use roundel_device::stage::epilogue::MOST_OPERANDS;
use syn::{Error, FnArg, Item, ItemFn, Pat, PatType, ReturnType, Type, Visibility};

use super::{Site, Variant, code_of, floats, folds, hash_of, inline};
use crate::marked;

const SIGNATURE: &str =
    "an epilogue is a plain `fn(row: &Row, sum: T, ..) -> Output`, with at most one type parameter";
const PARAMETER: &str =
    "a further parameter is a tensor's element, `&E` or `&mut E`, or a scalar, `f32`";
/// The name by which a call gives the tensor of results.
const OUTPUT: &str = "output";

struct Parameter {
    name: String,
    element: Type,
    /// The name of its `Extent`; `None` for a scalar.
    extent: Option<Ident>,
    passing: Passing,
}

#[derive(Clone, Copy, PartialEq)]
enum Passing {
    Value,
    Shared,
    Mutable,
    Returned,
}

pub(super) fn amend(item: &mut Item, site: &mut Site<'_>) -> syn::Result<TokenStream> {
    let code = code_of(item)?;
    let (name, items) = match item {
        Item::Fn(function) => return amend_function(function, &code, site),
        Item::Mod(syn::ItemMod {
            ident,
            content: Some((_, items)),
            ..
        }) => (ident, items),
        _ => {
            let why = "mark a function, or a module that is written out in braces";
            return Err(Error::new_spanned(item, why));
        }
    };
    let epilogues = items.iter_mut().filter_map(|item| match item {
        Item::Fn(function) if !matches!(function.vis, Visibility::Inherited) => {
            row_of(function).map(|_| amend_function(function, &code, site))
        }
        _ => None,
    });
    let added = epilogues.collect::<syn::Result<Vec<_>>>()?;
    if added.is_empty() {
        let why = format!("this module has no public epilogue; {SIGNATURE}");
        return Err(Error::new(name.span(), why));
    }
    items.extend(added.into_iter().map(Item::Verbatim));
    Ok(TokenStream::new())
}

/// The first parameter's name, if it is a `&Row`.
fn row_of(function: &ItemFn) -> Option<Ident> {
    let FnArg::Typed(PatType { pat, ty, .. }) = function.sig.inputs.first()? else {
        return None;
    };
    let Type::Reference(reference) = &**ty else {
        return None;
    };
    let is_row =
        matches!(&*reference.elem, Type::Path(path) if path.path.segments.last()?.ident == "Row");
    match &**pat {
        Pat::Ident(name) if is_row => Some(name.ident.clone()),
        Pat::Wild(_) if is_row => Some(format_ident!("__row")),
        _ => None,
    }
}

fn amend_function(
    function: &mut ItemFn,
    code: &str,
    site: &mut Site<'_>,
) -> syn::Result<TokenStream> {
    let signature = &function.sig;
    let generic = signature
        .generics
        .type_params()
        .next()
        .map(|own| own.ident.clone());
    let is_fit = marked::is_plain(signature)
        && signature.inputs.len() >= 2
        && signature.generics.params.len() == generic.iter().len();
    let (Some(row), ReturnType::Type(_, output), true) =
        (row_of(function), &signature.output, is_fit)
    else {
        return Err(Error::new_spanned(signature, SIGNATURE));
    };
    let output = Parameter {
        name: OUTPUT.to_owned(),
        element: (**output).clone(),
        extent: Some(format_ident!("Whole")),
        passing: Passing::Returned,
    };
    let inputs = function.sig.inputs.iter_mut().skip(1).enumerate();
    let mut parameters = (inputs.map(Parameter::take)).collect::<syn::Result<Vec<_>>>()?;
    parameters.push(output);
    if parameters.len() > MOST_OPERANDS {
        let why = format!(
            "an epilogue has at most {} further parameters",
            MOST_OPERANDS - 2
        );
        return Err(Error::new_spanned(&function.sig.inputs, why));
    }
    let sum = parameters[0].element.to_token_stream().to_string();
    if generic.as_ref().is_some_and(|generic| *generic != sum) {
        let why = "the type parameter must be the type of the collective's result";
        return Err(Error::new_spanned(&parameters[0].element, why));
    }
    let folds = folds::number(&row, &mut function.block)?;
    inline(function);
    // A reduction's replacement is in parentheses, wherever it stands.
    function
        .attrs
        .push(syn::parse_quote!(#[allow(unused_parens)]));

    let (name, visibility) = (&function.sig.ident, &function.vis);
    let label = marked::label(name);
    let (adapter, described) = (
        adapter(name, &parameters, &folds),
        parameters.iter().map(Parameter::describe),
    );
    let described = quote!(&[#(#described),*]);
    let variant = |name: String, alias: TokenStream| {
        let hash = hash_of(&name, code);
        Variant {
            name,
            hash,
            adapter: quote!(#alias #adapter),
            description: quote!(unsafe {
                ::roundel::__private::EpilogueVariant::new::<RoundelStage>(#label, #hash, PTX, const { #described })
            }),
            export: quote! {
                mod roundel_totals {
                    ::core::arch::global_asm!(
                        ".shared .align 4 .b8 roundel_totals[{}];",
                        const ::roundel::__private::stage::rows::TOTALS_LEN
                    );
                }

                #[unsafe(no_mangle)]
                unsafe extern "ptx-kernel" fn roundel_epilogue(_: stage::rows::Parameter) {
                    unsafe { stage::rows::run::<RoundelStage>() }
                }
            },
        }
    };
    let variants = match &generic {
        None => vec![variant(label.clone(), TokenStream::new())],
        Some(generic) => Vec::from(floats().map(|(suffix, float)| {
            variant(format!("{label}_{suffix}"), quote!(type #generic = #float;))
        })),
    };
    let (constant, count) = (marked::constant(name), variants.len());
    let doc = format!("The epilogue [`{label}`].");
    Ok(site.emit(variants, |variants| {
        quote! {
            #[doc = #doc]
            #visibility const #constant: ::roundel::Epilogue = {
                #[allow(clippy::all, clippy::undocumented_unsafe_blocks, unused)]
                static VARIANTS: [::roundel::__private::EpilogueVariant; #count] = #variants;
                ::roundel::Epilogue::of(&VARIANTS)
            };
        }
    }))
}

impl Parameter {
    /// Reads one, and removes its attribute. The collective's result has the index 0.
    fn take((index, input): (usize, &mut FnArg)) -> syn::Result<Self> {
        let FnArg::Typed(PatType { attrs, pat, ty, .. }) = input else {
            return Err(Error::new_spanned(input, SIGNATURE));
        };
        let name = match &**pat {
            Pat::Ident(name) if index == 0 || name.ident != OUTPUT => marked::label(&name.ident),
            _ => {
                let why = format!(
                    "a parameter needs a name, other than `{OUTPUT}`, by which calls give it"
                );
                return Err(Error::new_spanned(pat, why));
            }
        };
        let mut extents = Vec::new();
        for (attribute, extent) in [("per_column", "PerColumn"), ("per_row", "PerRow")] {
            extents.extend(
                (attrs.extract_if(.., |found| found.path().is_ident(attribute))).map(|_| extent),
            );
        }
        let (element, passing) = match &**ty {
            Type::Reference(to) if to.mutability.is_some() => (&*to.elem, Passing::Mutable),
            Type::Reference(to) => (&*to.elem, Passing::Shared),
            other => (other, Passing::Value),
        };
        let extent = match (index, passing, &extents[..]) {
            (0, Passing::Value, []) => Ok(Some("Whole")),
            (0, ..) => {
                Err("the second parameter is this column of the collective's result, by value")
            }
            (_, Passing::Value, []) if element.to_token_stream().to_string() == "f32" => Ok(None),
            (_, Passing::Value, _) => Err(PARAMETER),
            (_, Passing::Mutable, ["PerColumn"]) => {
                Err("all rows share a `per_column` tensor, so none may write it")
            }
            (_, _, []) => Ok(Some("Whole")),
            (_, _, [extent]) => Ok(Some(*extent)),
            _ => Err("a tensor is `per_column` or `per_row`, not both"),
        };
        let extent = extent.map_err(|why| Error::new_spanned(&ty, why))?;
        Ok(Self {
            name,
            element: element.clone(),
            extent: extent.map(|extent| format_ident!("{extent}")),
            passing,
        })
    }

    fn is_written(&self) -> bool {
        matches!(self.passing, Passing::Mutable | Passing::Returned)
    }

    fn describe(&self) -> TokenStream {
        let (Self { name, element, .. }, is_written) = (self, self.is_written());
        match &self.extent {
            None => quote!(::roundel::__private::Parameter::scalar(#name)),
            Some(extent) => {
                quote!(::roundel::__private::Parameter::tensor::<#element>(#name, Extent::#extent, #is_written))
            }
        }
    }
}

/// Loads the operands of `N` columns, calls the function on each, and in the last pass stores what it has written.
fn adapter(function: &Ident, parameters: &[Parameter], folds: &[TokenStream]) -> TokenStream {
    let (mut loads, mut arguments, mut stores) = (Vec::new(), Vec::new(), Vec::new());
    let mut read = Vec::new();
    for (index, parameter) in parameters.iter().enumerate() {
        let (element, values) = (&parameter.element, format_ident!("operand_{index}"));
        let Some(extent) = &parameter.extent else {
            arguments.push(quote!(f32::from_bits(at.arguments().operands[#index] as u32)));
            continue;
        };
        // Another thread may already have stored a row's element, so one that is written is never read.
        let is_blank =
            parameter.passing == Passing::Returned || parameter.is_written() && extent == "PerRow";
        read.extend((!is_blank).then_some(element));
        loads.push(match is_blank {
            true => quote!(let mut #values = ::core::mem::zeroed::<[#element; ROUNDEL_N]>();),
            false => quote!(let mut #values = at.load::<#element>(#index, Extent::#extent);),
        });
        arguments.extend(match parameter.passing {
            Passing::Value => Some(quote!(#values[index])),
            Passing::Shared => Some(quote!(&#values[index])),
            Passing::Mutable => Some(quote!(&mut #values[index])),
            Passing::Returned => None,
        });
        if parameter.is_written() {
            stores.push(quote!(at.store(#index, Extent::#extent, #values);));
        }
    }
    let output = format_ident!("operand_{}", parameters.len() - 1);
    quote! {
        use ::roundel::__private::stage;
        use stage::epilogue::{Columns, Extent, MOST_FOLDS, RowFold};

        struct RoundelStage;

        impl stage::epilogue::Rowwise for RoundelStage {
            const FOLDS: &[RowFold] = &[#(RowFold::#folds),*];
            const READ_BYTES: usize = 0 #(+ ::core::mem::size_of::<#read>())*;

            #[inline(always)]
            unsafe fn apply<const ROUNDEL_PASS: usize, const ROUNDEL_N: usize>(
                at: &impl Columns<ROUNDEL_N>,
                totals: [f32; MOST_FOLDS],
            ) -> [f32; ROUNDEL_N] {
                let mut operands = [0.0; ROUNDEL_N];
                unsafe {
                    #(#loads)*
                    stage::each::<ROUNDEL_N>(#[inline(always)] |index| {
                        (#output[index], operands[index]) = stage::epilogue::visit(
                            (at, index),
                            ROUNDEL_PASS,
                            totals,
                            #[inline(always)] |row| self::#function(row, #(#arguments),*),
                        );
                    });
                    if ROUNDEL_PASS == Self::FOLDS.len() {
                        #(#stores)*
                    }
                }
                operands
            }
        }
    }
}

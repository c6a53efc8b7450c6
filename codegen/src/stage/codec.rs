//! What the `codec` attribute makes of a module.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Error, Expr, FnArg, Item, ItemFn, ItemMod, ReturnType, Type};

use super::{Site, Variant, code_of, floats, hash_of, inline};
use crate::marked;

const SIGNATURE: &str = "a codec is a module with `fn encode(values: &[f32; N]) -> Block` and `fn decode(block: &Block) -> [f32; N]`";

pub(super) fn amend(item: &mut Item, site: &mut Site<'_>) -> syn::Result<TokenStream> {
    let (code, span) = (code_of(item)?, item.span());
    let Item::Mod(module) = item else {
        return Err(Error::new(span, SIGNATURE));
    };
    let (after, count) = amend_module(module, &code, site)?;
    match count {
        0 => Err(Error::new(module.ident.span(), SIGNATURE)),
        _ => Ok(after),
    }
}

/// Gives what follows the module, and the number of codecs in it.
fn amend_module(
    module: &mut ItemMod,
    code: &str,
    site: &mut Site<'_>,
) -> syn::Result<(TokenStream, usize)> {
    let Some((_, items)) = &mut module.content else {
        return Ok(Default::default());
    };
    let (mut added, mut count, mut shape) = (TokenStream::new(), 0, None);
    for item in items.iter_mut() {
        match item {
            Item::Mod(inner) => {
                let (after, found) = amend_module(inner, code, site)?;
                added.extend(after);
                count += found;
            }
            Item::Fn(function) if function.sig.ident == "encode" => inline(function),
            Item::Fn(function) if function.sig.ident == "decode" => {
                inline(function);
                let found = shape_of(function);
                shape = Some(found.ok_or_else(|| Error::new_spanned(&function.sig, SIGNATURE))?);
            }
            _ => {}
        }
    }
    let Some((block, values)) = shape else {
        items.push(Item::Verbatim(added));
        return Ok((TokenStream::new(), count));
    };

    let (name, visibility) = (&module.ident, &module.vis);
    let (label, checks) = (marked::label(name), checks(items, &block, &values)?);
    let variants = floats().map(|(suffix, float)| {
        let name = format!("{label}_{suffix}");
        // Modules within the marked one may share a name.
        let hash = hash_of(&format!("{name} {}", marked::canonical(quote!(#(#items)*))), code);
        Variant {
            name,
            hash,
            adapter: adapter(&block, &values),
            description: quote!(unsafe {
                ::roundel::__private::CodecVariant::new::<RoundelStage, #float, { #values }>(#label, #hash, PTX)
            }),
            export: export(&float, &values),
        }
    });
    let (constant, doc) = (marked::constant(name), format!("The codec `{label}`."));
    let mut after = TokenStream::new();
    added.extend(site.emit(variants.into(), |variants| {
        after = quote! {
            #[doc = #doc]
            #visibility const #constant: ::roundel::Codec = ::roundel::Codec::of(&#name::ROUNDEL_VARIANTS);
        };
        quote! {
            const _: () = { #checks };

            #[allow(clippy::all, clippy::undocumented_unsafe_blocks, unused)]
            pub(super) static ROUNDEL_VARIANTS: [::roundel::__private::CodecVariant; 3] = #variants;
        }
    }));
    items.push(Item::Verbatim(added));
    Ok((after, count + 1))
}

/// The block's type and the number of values, from `decode`.
fn shape_of(decode: &ItemFn) -> Option<(Type, Expr)> {
    let signature = &decode.sig;
    let ([FnArg::Typed(block)], ReturnType::Type(_, values)) =
        (&Vec::from_iter(&signature.inputs)[..], &signature.output)
    else {
        return None;
    };
    match (&*block.ty, &**values) {
        (Type::Reference(block), Type::Array(values)) => {
            Some(((*block.elem).clone(), values.len.clone()))
        }
        _ => None,
    }
}

/// Assertions of what `Code` requires.
fn checks(items: &[Item], block: &Type, values: &Expr) -> syn::Result<TokenStream> {
    let record = items.iter().find_map(|item| match (item, block) {
        (Item::Struct(record), Type::Path(own)) if own.path.is_ident(&record.ident) => Some(record),
        _ => None,
    });
    let plain = match record {
        Some(record) => marked::assert_plain(record, "a block")?,
        None => quote_spanned!(block.span()=> ::roundel::__private::size_of_plain::<#block>();),
    };
    Ok(quote_spanned! {block.span()=>
        #plain
        assert!(matches!(size_of::<#block>(), 1..=255), "a block has 1 to 255 bytes");
        assert!(matches!(#values, 8 | 16 | 32 | 64), "a block has 8, 16, 32 or 64 values");
    })
}

fn adapter(block: &Type, values: &Expr) -> TokenStream {
    quote! {
        use ::roundel::__private::stage;

        // The signatures are checked here, so that neither function may be `unsafe`.
        const _: (fn(&[f32; #values]) -> #block, fn(&#block) -> [f32; #values]) = (self::encode, self::decode);

        struct RoundelStage;

        unsafe impl stage::codec::Code<{ #values }> for RoundelStage {
            type Block = #block;

            #[inline(always)]
            fn encode(values: &[f32; #values]) -> #block {
                self::encode(values)
            }

            #[inline(always)]
            fn decode(block: &#block) -> [f32; #values] {
                self::decode(block)
            }
        }
    }
}

/// It has the parameters of the general kernels' own.
fn export(float: &TokenStream, values: &Expr) -> TokenStream {
    quote! {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn roundel_code(
            worker: u32, workers: u32, from: *const u64, from_count: u32, to: *const u64, to_count: u32,
            source: u64, target: u64, len: u32, place: u32, factor: f32,
        ) {
            let piece = stage::codec::CodedPiece { from, from_count, to, to_count, source, target, len, place, factor };
            let mut block = worker;
            while block < piece.blocks::<#float, { #values }>() {
                unsafe { piece.move_block::<RoundelStage, #float, { #values }>(block) };
                block += workers;
            }
        }
    }
}

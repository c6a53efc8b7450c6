//! The crate that holds one collective's GPU kernels.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use roundel_device::wire::Protocol;
use roundel_dsl::ir::{Outbound, Peers, Program, Statement, Transfer};

pub use roundel_device::launch::MAX_THREADS;

/// One entry of the crate.
struct Kernel {
    name: String,
    protocol: Protocol,
    /// A type in the device crate's `arch::nvptx`.
    reduction: &'static str,
}

fn kernels(program: &Program) -> impl Iterator<Item = Kernel> {
    let collective = program.collective.name();
    let reductions: &[_] = if program.collective.reduces() {
        &[
            ("sum_f32", "SumF32"),
            ("sum_f16", "SumF16"),
            ("sum_bf16", "SumBf16"),
            ("any", "Any"),
        ]
    } else {
        &[("bytes", "Bytes")]
    };
    Protocol::ALL.iter().flat_map(move |&protocol| {
        let (algorithm, wire) = (ascii(&program.name), protocol.name().to_lowercase());
        reductions.iter().map(move |(suffix, reduction)| Kernel {
            name: format!("roundel_{collective}_{algorithm}_{wire}_{suffix}"),
            protocol,
            reduction,
        })
    })
}

/// The name with `_` for every character that PTX forbids.
fn ascii(name: &str) -> String {
    name.trim_start_matches("r#")
        .replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

/// The names of the program's kernels.
pub fn entries(program: &Program) -> Vec<String> {
    kernels(program).map(|kernel| kernel.name).collect()
}

/// The source of the crate.
pub fn source(program: &Program) -> String {
    let body = crate::schedule::lower(program);
    let uses = uses(&program.body);
    let kernels = kernels(program).map(|kernel| {
        let name = format_ident!("{}", kernel.name);
        let protocol = format_ident!("{}", format!("{:?}", kernel.protocol));
        let reduction = format_ident!("{}", kernel.reduction);
        quote!(device::kernel!(#name, Body, #protocol, #reduction);)
    });
    prettyplease::unparse(
        &syn::parse2(quote! {
            #![no_std]
            #![feature(abi_ptx, asm_experimental_arch, optimize_attribute)]

            use roundel_device as device;

            #body

            #uses

            #(#kernels)*
        })
        .expect("lowering emits valid Rust"),
    )
}

fn uses(body: &[Statement]) -> TokenStream {
    let is_fan = |peers: &Peers| !matches!(peers, Peers::List(ranks) if ranks.len() <= 1);
    let fans = any_transfer(body, &|found| is_fan(&found.from) || is_fan(&found.to));
    let ranges = any_transfer(body, &|found| found.end.is_some());
    let wide_folds = any_transfer(body, &|found| found.primitive.wide);
    // Each direct receive meets one of these.
    let direct_forms = any_transfer(body, &|found| {
        matches!(
            found.primitive.outbound,
            Some(Outbound::Write | Outbound::Offer)
        )
    });
    quote! {
        impl device::arch::nvptx::Uses for Body {
            const FANS: bool = #fans;
            const RANGES: bool = #ranges;
            const WIDE_FOLDS: bool = #wide_folds;
            const DIRECT_FORMS: bool = #direct_forms;
        }
    }
}

fn any_transfer(body: &[Statement], test: &impl Fn(&Transfer) -> bool) -> bool {
    body.iter().any(|statement| match statement {
        Statement::Let { .. } => false,
        Statement::For { body, .. } => any_transfer(body, test),
        Statement::If {
            then, otherwise, ..
        } => any_transfer(then, test) || any_transfer(otherwise, test),
        Statement::Concurrently { roles, .. } => {
            roles.iter().any(|role| any_transfer(&role.body, test))
        }
        Statement::Transfer(transfer) => test(transfer),
    })
}

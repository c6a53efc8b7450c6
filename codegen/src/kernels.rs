//! The crate that holds one collective's GPU kernels.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use roundel_device::entry::Entry;
use roundel_device::launch::{MAX_LINE_THREADS, MAX_THREADS};
use roundel_device::wire::Protocol;
use roundel_dsl::ir::{Buffer, Collective, Expr, Outbound, Peers, Program, Statement, Transfer};

/// Each inlined primitive adds as much to compile as a whole kernel that calls one copy of them all.
const MOST_INLINED: usize = 8;

/// The most threads in a block of the kernel with this name.
pub fn max_threads(name: &str) -> u32 {
    match Entry::named(name) {
        Some(entry) if entry.protocol != Some(Protocol::Simple) => MAX_LINE_THREADS,
        _ => MAX_THREADS,
    }
}

fn kernels(program: &Program) -> impl Iterator<Item = (String, Entry)> {
    let collective = program.collective;
    Entry::all(
        collective.reduces(),
        collective == Collective::SendRecv,
        program.needs().hub(),
    )
    .map(move |entry| (entry.name(collective.name(), &program.name), entry))
}

/// The names of the program's kernels.
pub fn entries(program: &Program) -> Vec<String> {
    kernels(program).map(|(name, _)| name).collect()
}

/// The source of the crate.
pub fn source(program: &Program) -> String {
    let body = crate::schedule::lower(program);
    let uses = uses(program);
    let kernels = kernels(program).map(|(name, entry)| {
        let name = format_ident!("{name}");
        let protocol = entry
            .protocol
            .map_or("Mixed".to_owned(), |protocol| format!("{protocol:?}"));
        let protocol = format_ident!("{protocol}");
        let reduction = format_ident!("{}", format!("{:?}", entry.specialisation));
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

fn is_fan(peers: &Peers) -> bool {
    match peers {
        Peers::List(ranks) => ranks.len() > 1,
        Peers::Second(ranks) => is_fan(ranks),
        _ => !peers.is_hub(),
    }
}

fn uses(program: &Program) -> TokenStream {
    let (transfers, needs) = (transfers(&program.body), program.needs());
    let [input, output] = program.collective.divided_buffers();
    let one_chunk = program.chunks == Expr::Int(1);
    let is_short = transfers.len() <= MOST_INLINED;
    let fans = transfers
        .iter()
        .any(|found| is_fan(&found.from) || is_fan(&found.to));
    let ranges = transfers.iter().any(|found| found.end.is_some());
    let accumulator = transfers
        .iter()
        .any(|found| found.primitive.uses(Buffer::Accumulator));
    let wide_folds = accumulator || transfers.iter().any(|found| found.primitive.wide);
    let rare = [
        ("ACCUMULATOR", accumulator),
        (
            "STRIDES",
            transfers.iter().any(|found| found.stride.is_some()),
        ),
        (
            "LOCAL_FOLDS",
            transfers.iter().any(|found| found.primitive.folds_target()),
        ),
        ("PAIRWISE", program.pairwise),
        ("ONE_SIDED", program.is_one_sided()),
        ("DETOURS", needs.second || needs.hub()),
        ("NETWORK", needs.network),
        ("SWITCH", needs.switch),
    ];
    let rare =
        (rare.iter().filter(|(_, is_used)| *is_used)).map(|(name, _)| format_ident!("{name}"));
    // Each direct receive meets one of these.
    let registrations = !program.is_one_sided()
        && transfers.iter().any(|found| {
            matches!(
                found.primitive.outbound,
                Some(Outbound::Write | Outbound::Offer)
            )
        });
    quote! {
        impl device::arch::nvptx::Uses for Body {
            const IS_SHORT: bool = #is_short;
            const BLOCKS: device::geometry::Blocks = device::geometry::Blocks::of([#input, #output]);
            const ONE_CHUNK: bool = #one_chunk;
            const FANS: bool = #fans;
            const RANGES: bool = #ranges;
            const WIDE_FOLDS: bool = #wide_folds;
            const REGISTRATIONS: bool = #registrations;
            #(const #rare: bool = true;)*
        }
    }
}

/// Every primitive, as it is written.
fn transfers(body: &[Statement]) -> Vec<&Transfer> {
    let of = |statement| match statement {
        &Statement::Let { .. } => Vec::new(),
        Statement::For { body, .. } => transfers(body),
        Statement::If {
            then, otherwise, ..
        } => [transfers(then), transfers(otherwise)].concat(),
        Statement::Concurrently { roles, .. } => {
            (roles.iter().flat_map(|role| transfers(&role.body))).collect()
        }
        Statement::Transfer(transfer) => vec![transfer],
    };
    body.iter().flat_map(of).collect()
}

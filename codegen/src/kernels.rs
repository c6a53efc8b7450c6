//! The crate that holds one collective's GPU kernels.

use quote::quote;
use roundel_dsl::ir::Program;

/// The most threads in a block.
pub const MAX_THREADS: u32 = 640;

/// The source of the crate.
pub fn source(program: &Program) -> String {
    let body = crate::schedule::lower(program);
    prettyplease::unparse(
        &syn::parse2(quote! {
            #![no_std]

            use roundel_device as device;

            #body

            #[panic_handler]
            fn panic(_: &core::panic::PanicInfo) -> ! {
                loop {}
            }
        })
        .expect("lowering emits valid Rust"),
    )
}

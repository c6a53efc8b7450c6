//! Programs that must not compile, each beside the error that the compiler shows for it.
//!
//! After changing a message, run this with `TRYBUILD=overwrite` and review the difference.

#[test]
fn wrong_programs_do_not_compile() {
    // SAFETY: this is the only test in its process, so no other thread is using the environment.
    unsafe {
        // Cargo passes on what this package's build script set, which would hide a forgotten one.
        std::env::remove_var("ROUNDEL_PTX_TABLE");
        // The cases get a build of Roundel to themselves, and none needs its PTX.
        std::env::set_var("ROUNDEL_PTX_TARGETS", "none");
        std::env::remove_var("ROUNDEL_REQUIRE_PTX");
    }
    trybuild::TestCases::new().compile_fail("ui/*/*.rs");
}

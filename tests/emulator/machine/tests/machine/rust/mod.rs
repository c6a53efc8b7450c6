//! What rustc makes of ordinary Rust for the GPU, against the same source on the host.

mod cases;
mod operands;

use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use nvptx_builder::{Compiler, normalise};
use ptx_machine::{Kernel, Module};

use crate::rig;
use cases::{Case, GROUPS};

const THREADS: usize = 32;
/// The warps that run each case.
const ROUNDS: usize = 64;

const PRELUDE: &str = r#"#![no_std]
#![feature(abi_ptx, asm_experimental_arch, stdarch_nvptx)]

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe { core::arch::nvptx::trap() }
}

#[inline(always)]
unsafe fn apply(memory: *mut [u128; 3], function: fn([u128; 3]) -> u128) {
    let own = unsafe { &mut *memory.add(core::arch::nvptx::_thread_idx_x() as usize) };
    own[0] = function(*own);
}
"#;

/// Every case, with the type of its operands and the name of its kernel.
fn all() -> impl Iterator<Item = (&'static str, &'static Case, [usize; 2])> {
    GROUPS.iter().enumerate().flat_map(|(outer, group)| {
        let cases = group.cases.iter().enumerate();
        cases.map(move |(inner, case)| (group.operand, case, [outer, inner]))
    })
}

/// Each case has its own kernel, so that the optimiser sees it alone, as it does a reduction.
fn compile(target: &str) -> Module {
    let mut source = format!("{PRELUDE} mod cases {{ {} }}", include_str!("cases.rs"));
    for (_, _, [outer, inner]) in all() {
        writeln!(
            source,
            r#"#[unsafe(no_mangle)]
            unsafe extern "ptx-kernel" fn case_{outer}_{inner}(memory: *mut [u128; 3]) {{
                unsafe {{ apply(memory, const {{ cases::GROUPS[{outer}].cases[{inner}].function }}) }}
            }}"#
        )
        .unwrap();
    }
    let compiler = Compiler::find(Path::new(env!("GPU_CORE_CACHE"))).unwrap();
    let ptx = compiler.kernels(&source, &[], target.parse().unwrap(), |_| THREADS as u32);
    let ptx = normalise(&ptx.unwrap_or_else(|error| panic!("{error}")));
    Module::parse(&ptx).unwrap()
}

fn compare(kernel: &Arc<Kernel>, operand: &str, case: &Case) -> Result<(), String> {
    let (mut random, edges) = (Rng::with_seed(1), operands::edges(operand));
    for _ in 0..ROUNDS {
        let inputs = [(); THREADS].map(|()| operands::draw(&mut random, operand, &edges));
        let bytes = inputs
            .as_flattened()
            .iter()
            .flat_map(|bits| bits.to_le_bytes());
        let bytes = rig::transform(kernel.clone(), THREADS as u32, &Vec::from_iter(bytes))
            .map_err(|stop| format!("{stop:?}"))?;
        for (input, output) in inputs.iter().zip(bytes.as_chunks().0.iter().step_by(3)) {
            let (expected, found) = ((case.function)(*input), u128::from_le_bytes(*output));
            if found != expected {
                return Err(format!("{input:x?} gives {found:x}, not {expected:x}"));
            }
        }
    }
    Ok(())
}

fn agrees_with_the_host(target: &str) {
    let module = compile(target);
    let failures = all().filter_map(|(operand, case, [outer, inner])| {
        let why = match module.entry(&format!("case_{outer}_{inner}")) {
            Ok(kernel) => compare(&kernel.unwrap(), operand, case).err()?,
            Err(refusal) => refusal.to_string(),
        };
        Some(format!("`{}` of {operand}: {why}", case.text))
    });
    let failures = Vec::from_iter(failures);
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[cfg_attr(not(has_ptx), ignore = "needs `core` for the GPU")]
fn sm_75_agrees_with_the_host() {
    agrees_with_the_host("sm_75");
}

#[test]
#[cfg_attr(not(has_ptx), ignore = "needs `core` for the GPU")]
fn sm_90_agrees_with_the_host() {
    agrees_with_the_host("sm_90");
}

/// Its newer PTX has instructions on pairs, and on three values.
#[test]
#[cfg_attr(not(has_ptx), ignore = "needs `core` for the GPU")]
fn sm_100f_agrees_with_the_host() {
    agrees_with_the_host("sm_100f");
}

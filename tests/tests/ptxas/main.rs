//! What the assembler, and the PTX itself, can show about the kernels without running them.

mod loops;
mod sass;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use roundel::{Algorithm, Collective, collective};

/// Uses what no built-in does: ranges, scratch, and a wide fold with no accumulator.
#[collective(AllReduce)]
fn staged(at: Mesh) {
    require(at.len <= 16);
    chunks(2 * at.len);
    for hop in 1..at.len {
        let peer = (at.rank + hop) % at.len;
        send(chunk(2 * peer..2 * peer + 2)).to(peer);
    }
    let own = 2 * at.rank;
    recvReduceCopy(chunk(own..own + 2))
        .from(at.others)
        .writing(scratch)
        .accumulate(f32);
    copySend(chunk(own..own + 2)).reading(scratch).to(at.others);
    for hop in 1..at.len {
        let peer = (at.rank - hop) % at.len;
        recv(chunk(2 * peer..2 * peer + 2)).from(peer);
    }
}

struct Module {
    algorithm: Algorithm,
    target: &'static str,
    ptx: String,
}

fn modules() -> Vec<Module> {
    let mut modules = Vec::new();
    for algorithm in roundel::collectives::every()
        .into_iter()
        .chain([staged(), roundel_tests::custom::interleaved()])
    {
        assert!(
            algorithm.ptx().targets().count() > 0,
            "{algorithm} has no PTX"
        );
        modules.extend(algorithm.ptx().targets().map(|target| Module {
            algorithm,
            target,
            ptx: algorithm.ptx().text(target).unwrap(),
        }));
    }
    modules
}

fn uses_hub(name: &str) -> bool {
    name.starts_with("nvls") || name.starts_with("collnet")
}

impl Module {
    fn expected_entries(&self) -> BTreeSet<String> {
        let collective = self.algorithm.collective();
        let reductions: &[_] = if collective.reduces() {
            &["sum_f32", "sum_f16", "sum_bf16", "any"]
        } else {
            &["bytes"]
        };
        let name = self.algorithm.name();
        let of = |protocol| {
            let entry =
                move |reduction| format!("roundel_{collective}_{name}_{protocol}_{reduction}");
            reductions.iter().map(entry)
        };
        let mixed = (collective == Collective::SendRecv).then_some("mixed");
        ["simple", "ll", "ll128"]
            .into_iter()
            .take(if uses_hub(name) { 1 } else { 3 })
            .chain(mixed)
            .flat_map(of)
            .collect()
    }

    /// What `ptxas -v` prints. It leaves `elf.o` in the folder.
    fn assemble(&self, folder: &Path) -> String {
        fs::write(folder.join("kernels.ptx"), &self.ptx).unwrap();
        let output = Command::new(env!("ROUNDEL_PTXAS"))
            .args([
                "-v",
                "--warning-as-error",
                "-arch",
                self.target,
                "kernels.ptx",
            ])
            .current_dir(folder)
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(
            output.status.success(),
            "{} for {}: {log}",
            self.algorithm,
            self.target
        );
        log
    }

    /// The opcodes of an entry and of every function that it reaches, in order within each.
    fn opcodes(&self, entry: &str) -> Vec<&str> {
        let is_separator =
            |character: char| character.is_whitespace() || "{}(),;".contains(character);
        // In a declaration, unlike a definition, the parenthesis has a line to itself.
        let body = |name: &str| {
            let start = ["(\n", "()\n"]
                .iter()
                .find_map(|after| self.ptx.find(&format!(" {name}{after}")));
            let definition = &self.ptx[start.expect(name)..];
            let next = ["\n.func", "\n.visible", "\n.weak"]
                .iter()
                .filter_map(|start| definition.find(start))
                .min();
            &definition[..next.unwrap_or(definition.len())]
        };
        let (mut functions, mut opcodes, mut done) = (vec![entry], Vec::new(), 0);
        while let Some(&function) = functions.get(done) {
            done += 1;
            let mut is_in_call = false;
            for word in body(function)
                .split(is_separator)
                .filter(|word| !word.is_empty())
            {
                if is_in_call && !word.starts_with("retval") {
                    is_in_call = false;
                    if !functions.contains(&word) {
                        functions.push(word);
                    }
                } else if word.starts_with(|first: char| first.is_ascii_lowercase())
                    && word.contains('.')
                {
                    is_in_call = word.starts_with("call");
                    opcodes.push(word);
                }
            }
        }
        opcodes
    }
}

/// Calls `check` with the name and opcodes of every kernel.
fn for_each_kernel(check: impl Fn(&str, &[&str])) {
    for module in modules() {
        for entry in module.expected_entries() {
            check(
                &format!("{entry} for {}", module.target),
                &module.opcodes(&entry),
            );
        }
    }
}

/// A mixed kernel holds the code of every protocol.
fn speaks(kernel: &str, protocol: &str) -> bool {
    kernel.contains(&format!("_{protocol}_")) || kernel.contains("_mixed_")
}

#[test]
#[cfg_attr(not(all(has_ptx, has_ptxas)), ignore = "needs PTX and ptxas")]
fn every_kernel_assembles_with_no_stack_or_spills() {
    let check = |module: &Module| {
        let (log, place) = (
            module.assemble(tempfile::tempdir().unwrap().path()),
            format!("{} for {}", module.algorithm, module.target),
        );
        let compiled = log
            .lines()
            .filter_map(|line| line.split_once("entry function '")?.1.split('\'').next());
        let entries: BTreeSet<_> = compiled.map(str::to_owned).collect();
        assert_eq!(entries, module.expected_entries(), "{place}");
        let frames: Vec<_> = log
            .lines()
            .filter(|line| line.contains("stack frame"))
            .collect();
        assert!(frames.len() >= entries.len(), "{place}: {log}");
        for frame in frames {
            let clean = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
            assert_eq!(frame.trim(), clean, "{place}: {log}");
        }
    };
    let mut modules = modules();
    // A sample has the modules that need the most registers.
    let hungry = [
        "all_reduce `two_shot`",
        "all_reduce `wide`",
        "all_reduce `nvls_tree`",
        "all_reduce `staged`",
    ];
    modules.retain(|module| {
        (hungry.contains(&&*module.algorithm.to_string()) && module.target == "sm_90")
            || std::env::var_os("ROUNDEL_TEST_SAMPLE").is_some()
    });
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        for first in 0..threads {
            let share = modules.iter().skip(first).step_by(threads);
            scope.spawn(|| share.for_each(check));
        }
    });
}

#[test]
#[cfg_attr(not(all(has_ptx, has_ptxas)), ignore = "needs PTX and ptxas")]
fn kernels_assemble_with_stages_and_no_stack() {
    use roundel::{DataType, codecs, epilogues};
    let algorithm = roundel::collectives::one_shot_all_reduce();
    let ring = roundel::collectives::ring_all_reduce();
    for target in algorithm.ptx().targets() {
        let fused = algorithm.snapshot_with(
            Some(epilogues::ADD_LAYER_NORM_FP8),
            None,
            DataType::Bf16,
            target,
        );
        let coded = ring.snapshot_with(
            Some(epilogues::ADD_RMS_NORM),
            Some(codecs::FP8),
            DataType::F32,
            target,
        );
        for ptx in [fused.unwrap(), coded.unwrap()] {
            assert!(ptx.contains("roundel_totals"));
            let log = Module {
                algorithm,
                target,
                ptx,
            }
            .assemble(tempfile::tempdir().unwrap().path());
            let frames = Vec::from_iter(log.lines().filter(|line| line.contains("stack frame")));
            assert!(
                !frames.is_empty()
                    && frames
                        .iter()
                        .all(|frame| frame.trim().starts_with("0 bytes")),
                "{log}"
            );
        }
    }
}

#[test]
#[cfg_attr(not(has_ptx), ignore = "needs PTX")]
fn only_the_tail_and_grants_order_memory_across_the_system() {
    for_each_kernel(|kernel, opcodes| {
        let orders = |opcode: &&&str| {
            ["fence", "membar", ".acquire", ".release", ".acq_rel"]
                .iter()
                .any(|part| opcode.contains(part))
        };
        let mut found: BTreeSet<_> = opcodes.iter().filter(orders).copied().collect();
        let of_the_tail = BTreeSet::from(["fence.acq_rel.sys", "ld.acquire.sys.global.b64"]);
        // Only LL128 kernels that can start with a rendezvous have these.
        if speaks(kernel, "ll128") && found.remove("ld.acquire.sys.global.v2.b64") {
            found.remove("fence.proxy.alias");
        }
        if speaks(kernel, "simple") {
            assert!(found.is_superset(&of_the_tail), "{kernel}: {found:?}");
        } else {
            // These run only on relayed links, as the emulator's counts show.
            assert_eq!(found, of_the_tail, "{kernel}");
        }
    });
}

#[test]
#[cfg_attr(not(has_ptx), ignore = "needs PTX")]
fn no_barrier_needs_its_threads_to_converge() {
    for_each_kernel(|kernel, opcodes| {
        let barriers: BTreeSet<_> = opcodes
            .iter()
            .copied()
            .filter(|opcode| opcode.starts_with("bar"))
            .collect();
        let mut expected = BTreeSet::from(["bar.warp.sync", "barrier.red.or.pred"]);
        expected.extend(speaks(kernel, "simple").then_some("barrier.sync"));
        assert_eq!(barriers, expected, "{kernel}");
    });
}

#[test]
#[cfg_attr(not(has_ptx), ignore = "needs PTX")]
fn float_arithmetic_is_neither_fused_nor_flushed() {
    for_each_kernel(|kernel, opcodes| {
        let is_float = |opcode: &&&str| {
            [".f16", ".bf16", ".f32", ".f64"]
                .iter()
                .any(|kind| opcode.contains(kind))
        };
        // A multicast stores any bits as floats.
        let arithmetic = opcodes
            .iter()
            .filter(|opcode| !opcode.starts_with("multimem.st"));
        let floats: Vec<_> = arithmetic.filter(is_float).collect();
        assert_eq!(floats.is_empty(), kernel.contains("_bytes "), "{kernel}");
        for opcode in floats {
            // Without a rounding mode, ptxas may fuse a multiplication and an addition.
            let is_loose = (opcode.starts_with("add") || opcode.starts_with("mul."))
                && !opcode.contains(".rn");
            let is_fused = opcode.starts_with("fma") || opcode.starts_with("mad");
            assert!(
                !is_loose && !is_fused && !opcode.contains(".ftz"),
                "{kernel}: {opcode}"
            );
        }
    });
}

/// The lanes of a line must store it, and load it, in one instruction. So nothing may come between that and their meeting.
#[test]
#[cfg_attr(not(has_ptx), ignore = "needs PTX")]
fn a_warp_meets_just_before_each_access_to_ll128_lines() {
    for module in modules() {
        let lines = Vec::from_iter(module.ptx.lines().map(str::trim));
        let mut found = [0; 2];
        for three in lines.windows(3) {
            for (count, access) in found.iter_mut().zip(["ld", "st"]) {
                // A thread's second line follows its first.
                if three[2].starts_with(&format!("@q {access}.relaxed.sys.global.v2.b64")) {
                    assert!(
                        three[0].starts_with("bar.warp.sync")
                            && three[1].starts_with(&format!("@p {access}.")),
                        "{three:?}"
                    );
                    *count += 1;
                }
            }
        }
        let has_lines = !uses_hub(module.algorithm.name());
        assert_eq!(
            found.map(|count| count > 0),
            [has_lines; 2],
            "{}",
            module.algorithm
        );
    }
}

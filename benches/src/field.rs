//! Who competes, and how each is built.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::case::{Kind, Type};
use crate::contender::{Contender, Launch};
use crate::worker::{Buffers, Style};
use crate::{Options, Rival};

const OPEN_MPI: &str = "--mca pml ob1 --mca btl sm,self";
const OPEN_MPI_TCP: &str = "--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo";
const UCC: &str = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=sm,self \
    --mca coll_ucc_enable 1 --mca coll_ucc_priority 100";
const MPICH: &str = "-hosts 127.0.0.1 -bind-to core -genv UCX_TLS sm,self";
const INTEL: &str = "-hosts 127.0.0.1";
const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// Ours, and then their rivals. Each rank is pinned to a core, unless there are too few.
pub(crate) fn of(options: &Options) -> Result<Vec<Contender>> {
    let usual = Style {
        is_pinned: !options.is_crowded(),
        over_tcp: options.tcp,
        buffers: if options.shared {
            Buffers::Shared
        } else {
            Buffers::Heap
        },
        element: None,
    };
    let with_buffers = |buffers| Launch::Roundel(Style { buffers, ..usual });
    let of_type = |element| {
        Launch::Roundel(Style {
            element: Some(element),
            ..usual
        })
    };
    ensure!(
        options.beside == Rival::Mpi || options.ranks == 2,
        "only MPI competes with more than 2 ranks"
    );
    ensure!(
        matches!(options.element, Type::F32 | Type::I32)
            || options.element == Type::Bf16 && options.ranks == 2,
        "the type must be f32 or i32, or bf16 on 2 ranks; `--beside f32` times f16"
    );
    let foreign = |program, first| match options.shared {
        true => Launch::Sharing(program, first),
        false => Launch::Program(program, first),
    };
    let script = || vec![format!("{PACKAGE}/peers/collectives.py").into()];
    let python = (options.python.clone()).map(|python| ("Python", foreign(python, script())));
    let (ours, rivals) = match options.beside {
        Rival::Mpi if options.is_crowded() || options.tcp => {
            let links = if options.tcp { OPEN_MPI_TCP } else { OPEN_MPI };
            let binding = match options.is_crowded() {
                true => "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1",
                false => "--bind-to core",
            };
            let open_mpi = mpi(options, "openmpi", &format!("{links} {binding}"))?;
            (
                vec![("Roundel", Launch::Roundel(usual))],
                vec![("Open MPI", open_mpi)],
            )
        }
        Rival::Mpi => (
            [
                ("Rust", Launch::Roundel(usual)),
                ("C", foreign(c_abi()?, Vec::new())),
            ]
            .into_iter()
            .chain(python)
            .collect(),
            vec![
                (
                    "Open MPI",
                    mpi(options, "openmpi", &format!("{OPEN_MPI} --bind-to core"))?,
                ),
                (
                    "UCC",
                    mpi(options, "openmpi", &format!("{UCC} --bind-to core"))?,
                ),
                ("MPICH", mpi(options, "mpich", MPICH)?),
                ("Intel MPI", mpi(options, "impi", INTEL)?),
            ],
        ),
        Rival::Floor => {
            ensure!(
                options.collectives == [Kind::AllReduce] && !options.tcp && !options.is_crowded(),
                "the floor is that of all_reduce through memory, on two cores"
            );
            (
                vec![
                    ("Threads", with_buffers(Buffers::Threads)),
                    ("Shared", with_buffers(Buffers::Shared)),
                ],
                vec![
                    ("Floor", floor("CACHED")?),
                    ("Streaming", floor("STREAMING")?),
                ],
            )
        }
        Rival::F32 => (
            vec![("f16", of_type(Type::F16)), ("bf16", of_type(Type::Bf16))],
            vec![("f32", Launch::Roundel(usual))],
        ),
    };
    let first_rival = ours.len();
    let contender = |(place, (name, launch))| Contender {
        name,
        is_rival: place >= first_rival,
        launch,
    };
    Ok(ours
        .into_iter()
        .chain(rivals)
        .enumerate()
        .map(contender)
        .collect())
}

fn mpi(options: &Options, library: &str, flags: &str) -> Result<Launch> {
    let prefix = options.peers.join(library);
    let program = compile("collectives", library, &linking(&prefix, "-lmpi"))?;
    let flags = format!("{flags} -np {}", options.ranks);
    let flags = flags.split_whitespace().map(Into::into);
    Ok(Launch::Program(
        prefix.join("bin/mpiexec"),
        flags.chain([program.into()]).collect(),
    ))
}

/// Against the library that was built with this program.
fn c_abi() -> Result<PathBuf> {
    let prefix = beside_this("side-by-side-nccl")?;
    let mut install = Command::new(format!("{PACKAGE}/../scripts/install-nccl"));
    succeed(install.arg(&prefix).arg(beside_this("libnccl.so")?))?;
    let flags = [&linking(&prefix, "-lnccl")[..], &["-DNCCL".into()]].concat();
    compile("collectives", "nccl", &flags)
}

fn floor(stores: &str) -> Result<Launch> {
    let flags = ["-march=native", "-pthread", &format!("-D{stores}")].map(str::to_owned);
    Ok(Launch::Program(
        compile("floor", stores, &flags)?,
        Vec::new(),
    ))
}

fn linking(prefix: &Path, library: &str) -> [String; 4] {
    let prefix = prefix.display();
    [
        format!("-I{prefix}/include"),
        format!("-L{prefix}/lib"),
        format!("-Wl,-rpath,{prefix}/lib"),
        library.into(),
    ]
}

fn beside_this(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

fn compile(source: &str, variant: &str, flags: &[String]) -> Result<PathBuf> {
    let program = beside_this(&format!("{source}-{variant}"))?;
    let mut compiler = Command::new("cc");
    compiler.args([
        "-O3",
        "-falign-loops=64",
        &format!("{PACKAGE}/peers/{source}.c"),
        "-o",
    ]);
    succeed(compiler.arg(&program).args(flags)).map(|()| program)
}

fn succeed(command: &mut Command) -> Result<()> {
    let output = (command.output()).with_context(|| format!("cannot run {command:?}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {complaint}");
    Ok(())
}

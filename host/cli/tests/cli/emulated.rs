//! The CUDA backend, on the emulated GPU.

use gpu_emulator::testing::{Emulator, Link};

use crate::{Outcome, roundel};

fn on(link: Link, arguments: &str) -> Outcome {
    let mut command = roundel(arguments);
    let machine = Emulator::new().devices(2).sm(90).link(link);
    Outcome::of(machine.apply(command.env("CUDA_VISIBLE_DEVICES", "0,1")))
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn perf_labels_its_times_as_emulated() {
    for flags in ["--backend cuda --launch threads", "--launch processes"] {
        let arguments = format!("perf all_reduce {flags} --ranks 2 -b 8 -e 8K -f 32 -n 2 -w 1");
        let table = on(Link::Nvlink, &arguments).success();
        assert!(
            table.contains("Emulated") && table.contains("Times are emulated"),
            "{table}"
        );
        assert_eq!(
            table
                .lines()
                .filter(|line| line.contains(" float "))
                .count(),
            3,
            "{table}"
        );
        let json = on(Link::Nvlink, &format!("{arguments} --json")).success();
        assert!(
            json.replace(' ', "").contains("\"emulated\":true"),
            "{json}"
        );
    }
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn perf_checks_every_collective() {
    for collective in [
        "all_gather",
        "reduce_scatter",
        "broadcast",
        "reduce",
        "sendrecv",
        "alltoall",
        "gather",
        "scatter",
    ] {
        let table = on(
            Link::Pcie,
            &format!("perf {collective} --backend cuda --ranks 3 -b 3000 -e 3000 -n 1 -w 0"),
        )
        .success();
        assert!(table.contains("Out of bounds values : 0 OK"), "{table}");
    }
}

#[test]
#[cfg_attr(not(roundel_has_ptx), ignore = "needs PTX")]
fn a_link_that_cannot_do_what_is_forced_is_an_error() {
    on(
        Link::Pcie,
        "perf all_reduce --backend cuda --ranks 2 --proto ll128",
    )
    .refusal("cannot force LL128");
    on(
        Link::None,
        "perf all_reduce --backend cuda --ranks 2 --transport p2p",
    )
    .refusal("cannot map each other's GPU memory");
}

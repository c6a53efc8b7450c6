//! `roundel doctor`: what on this machine would break or slow a job, and the cures. It connects to nothing.

mod cgroup;
mod finding;
mod gpus;
mod interfaces;
mod limits;
mod memory;
mod rdma;
mod toolchain;
mod variables;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;

use self::cgroup::Cgroups;
use self::finding::{Finding, Verdict};
use crate::output;

pub(crate) fn run() -> Result<ExitCode> {
    let (options, cgroups) = (variables::valid_options()?, Cgroups::own());
    let ports = roundel_transports::usable_rdma_ports(&options);
    let sections: [(&str, &dyn Fn() -> Vec<Finding>); 7] = [
        ("Variables", &variables::check),
        ("GPUs", &gpus::check),
        ("PTX", &toolchain::check),
        ("Shared memory", &|| memory::check(&cgroups)),
        ("Limits", &|| limits::check(&cgroups, ports.is_ok())),
        ("Interfaces", &|| interfaces::check(&options)),
        ("RDMA", &|| {
            let names = ports.as_ref().map(|ports| {
                Vec::from_iter(
                    ports
                        .iter()
                        .map(|port| format!("{}:{}", port.device, port.number)),
                )
            });
            rdma::check(
                Path::new("/sys/class/infiniband"),
                names,
                options.why_no_ib(),
            )
        }),
    ];
    let mut verdicts = Vec::new();
    for (title, check) in sections {
        // First, so that a driver which hangs is seen to.
        output::print(format_args!("# {title}"))?;
        for finding in check() {
            output::print(&finding)?;
            verdicts.push(finding.verdict);
        }
    }
    let count = |wanted| verdicts.iter().filter(|&&each| each == wanted).count();
    let (failures, warnings) = (count(Verdict::Failed), count(Verdict::Warning));
    output::print(format_args!("# failures: {failures}, warnings: {warnings}"))?;
    Ok(if failures == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

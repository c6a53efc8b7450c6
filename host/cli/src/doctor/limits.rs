//! The limits on descriptors, locked memory and threads.

use std::sync::RwLock;
use std::thread;

use rustix::process::{Resource, Rlimit, getrlimit};

use super::cgroup::Cgroups;
use super::finding::{Finding, Verdict};

/// Two ranks of one process that share memory.
const LEAST_DESCRIPTORS: u64 = 12;
/// A rank holds one for each peer, channel and protocol that it uses.
const AMPLE_DESCRIPTORS: u64 = 1024;
/// Two ranks, each with its control thread.
const LEAST_THREADS: u64 = 4;
/// Eight ranks on GPUs, with the driver's threads.
const AMPLE_THREADS: u64 = 128;

pub(super) fn check(cgroups: &Cgroups, uses_rdma: bool) -> Vec<Finding> {
    vec![
        descriptors(getrlimit(Resource::Nofile)),
        locked_memory(getrlimit(Resource::Memlock), uses_rdma),
        threads(cgroups),
    ]
}

/// How to raise a limit to `wanted`, which takes an administrator if the hard limit is lower.
fn cure(limit: Rlimit, wanted: u64, command: &str, name: &str) -> String {
    match limit.maximum {
        Some(hard) if hard < wanted => format!(
            "raise the hard limit `{name}` in /etc/security/limits.conf, or with a container's `--ulimit {name}`, \
             and then `{command}`"
        ),
        _ => format!("`{command}`"),
    }
}

fn descriptors(limit: Rlimit) -> Finding {
    // A rank raises the soft limit to the hard one.
    let most = limit.maximum.unwrap_or(u64::MAX);
    Finding::new(
        Verdict::of_amount(most, LEAST_DESCRIPTORS, AMPLE_DESCRIPTORS),
        format!("a process may have {most} descriptors"),
        cure(
            limit,
            AMPLE_DESCRIPTORS,
            &format!("ulimit -n {AMPLE_DESCRIPTORS}"),
            "nofile",
        ),
    )
}

fn locked_memory(limit: Rlimit, uses_rdma: bool) -> Finding {
    match limit.current.map(|bytes| bytes >> 10) {
        None => Finding::ok("locked memory is unlimited"),
        Some(kib) if !uses_rdma => Finding::ok(format!(
            "{kib} KiB may be locked, which matters only to RDMA"
        )),
        Some(kib) => Finding::new(
            Verdict::Warning,
            format!("{kib} KiB may be locked, and RDMA locks the slots of every connection"),
            cure(limit, u64::MAX, "ulimit -l unlimited", "memlock"),
        ),
    }
}

fn threads(cgroups: &Cgroups) -> Finding {
    // Using up a group's last tasks could break its other programs.
    if let Some(spare) = cgroups
        .spare_tasks()
        .filter(|&spare| spare < 2 * AMPLE_THREADS)
    {
        return Finding::new(
            Verdict::of_amount(spare, LEAST_THREADS, AMPLE_THREADS),
            format!("the control group allows {spare} more threads"),
            "raise `pids.max`, as with a container's `--pids-limit` or systemd's `TasksMax`",
        );
    }
    // The limit counts all of a user's threads, which only trying can tell.
    let started = startable_threads();
    Finding::new(
        Verdict::of_amount(started, LEAST_THREADS, AMPLE_THREADS),
        format!("started {started} of {AMPLE_THREADS} threads at once"),
        "raise `ulimit -u`, and `ulimit -v` if it is set, or end some of this user's processes",
    )
}

fn startable_threads() -> u64 {
    let gate = RwLock::new(());
    thread::scope(|scope| {
        let _closed = gate.write();
        let start = |_: &u64| {
            let builder = thread::Builder::new().stack_size(64 << 10);
            builder.spawn_scoped(scope, || drop(gate.read())).is_ok()
        };
        (0..AMPLE_THREADS).take_while(start).count() as u64
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locked_memory_matters_only_with_rdma() {
        let limit = |maximum| Rlimit {
            current: Some(64 << 10),
            maximum,
        };
        assert_eq!(locked_memory(limit(None), false).verdict, Verdict::Ok);
        let [soft, hard] =
            [None, Some(64 << 10)].map(|hard| locked_memory(limit(hard), true).to_string());
        assert!(
            soft.starts_with("warning") && soft.ends_with("cure: `ulimit -l unlimited`"),
            "{soft}"
        );
        assert!(hard.contains("raise the hard limit `memlock`"), "{hard}");
    }
}

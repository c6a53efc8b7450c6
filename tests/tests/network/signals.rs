//! Signals interrupt every wait, as a profiler's do.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use roundel::UniqueId;
use roundel_tests::{here, in_processes};

use crate::support::*;

static CAUGHT: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count(_: libc::c_int) {
    CAUGHT.fetch_add(1, Relaxed);
}

/// Until the process ends.
fn interrupt_every_thread() {
    // SAFETY: all zeros is an action with no flags, so without `SA_RESTART`; and the handler only counts.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = count as *const () as usize;
        assert_eq!(
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut()),
            0
        );
    }
    thread::spawn(|| {
        loop {
            thread::sleep(Duration::from_micros(200));
            for task in fs::read_dir("/proc/self/task").unwrap().flatten() {
                let task: libc::c_long = task.file_name().to_str().unwrap().parse().unwrap();
                // SAFETY: it signals a thread of this process, or fails.
                unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), task, libc::SIGUSR1) };
            }
        }
    });
}

#[test]
fn start_up_calls_and_teardown_outlast_eintr() {
    in_processes(3, here, |process| {
        interrupt_every_thread();
        // Ranks 0 and 1 share memory, and rank 2 is across a socket.
        let config = on_loopback().variable("ROUNDEL_NODE", ["a", "b"][process.index / 2]);
        let id: UniqueId = process.share(|| config.unique_id());
        thread::sleep(Duration::from_millis(30) * process.index as u32);
        let comm = config.init_rank(&id, process.index, 3).unwrap();
        for count in [1, 1000, 1 << 20] {
            thread::sleep(Duration::from_millis(15) * process.index as u32);
            all_reduce(&comm, count).unwrap();
        }
        comm.destroy().unwrap();
        assert!(CAUGHT.load(Relaxed) > 10);
    });
}

//! Times the algorithm beside the built-in ring, on two threads.

use roundel::{collectives, perf};

fn main() -> roundel::Result<()> {
    for algorithm in [
        doubling::recursive_doubling(),
        collectives::ring_all_reduce(),
    ] {
        let report = perf::time(algorithm, 2)?;
        println!("{report}");
        assert_eq!(report.wrong(), 0);
    }
    Ok(())
}

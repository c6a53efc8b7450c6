//! The algorithm on real buffers.

use doubling::recursive_doubling;
use roundel::{Call, Communicator, Op, conformance};

#[test]
fn conforms() {
    let report = conformance::check(recursive_doubling()).unwrap();
    println!("{report}");
    assert_eq!(report.skipped_ranks(), [3, 5, 6, 7, 9]);
}

#[test]
fn is_forced_by_name() {
    std::thread::scope(|scope| {
        for comm in Communicator::init_all(4).unwrap() {
            scope.spawn(move || {
                let mut values = [1 << comm.rank(); 100];
                comm.register(recursive_doubling()).unwrap();
                let call = Call::all_reduce_in_place(&mut values, Op::Sum);
                comm.run(call.algorithm("recursive_doubling")).unwrap();
                assert_eq!(values, [0b1111; 100]);
            });
        }
    });
}

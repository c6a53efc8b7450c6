//! Memory is fixed per connection, calls do not allocate, and a communicator leaves nothing behind.
//!
//! These count things for the whole process, so they run one at a time.

use std::sync::Mutex;

use roundel::{Call, Communicator, Config, Group, Op, Protocol, Transport};
use roundel_tests::{Counting, on_threads};

static ALONE: Mutex<()> = Mutex::new(());

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes of all connections that this process maps.
fn shared_bytes() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let len = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        usize::from_str_radix(end, 16).unwrap() - usize::from_str_radix(start, 16).unwrap()
    };
    maps.lines()
        .filter(|line| line.contains("memfd:roundel"))
        .map(len)
        .sum()
}

fn all_reduce_on_all(comms: &[Communicator], count: usize) {
    let mut buffers = vec![vec![1_u8; count]; comms.len()];
    let mut group = Group::new();
    for (comm, buffer) in comms.iter().zip(&mut buffers) {
        group.push(
            comm,
            Call::all_reduce_in_place(buffer, Op::Sum)
                .algorithm("ring")
                .protocol(Protocol::Simple),
        );
    }
    group.run().unwrap();
}

#[test]
fn shared_memory_does_not_grow_with_the_message() {
    let _alone = ALONE.lock();
    let comms = Config::new()
        .transport(Transport::Shm)
        .buffer_size(Protocol::Simple, 256 << 10)
        .init_all(3)
        .unwrap();
    all_reduce_on_all(&comms, 1);
    let mapped = shared_bytes();
    // Each of the ring's three connections is mapped at both ends, with less than 64 KiB of headers and padding.
    assert!(
        (6 * (256 << 10)..=6 * (320 << 10)).contains(&mapped),
        "{mapped}"
    );
    all_reduce_on_all(&comms, 64 << 20);
    assert_eq!(shared_bytes(), mapped);
}

#[test]
fn calls_do_not_allocate() {
    let _alone = ALONE.lock();
    for transport in [Transport::P2p, Transport::Shm] {
        on_threads(&Config::new().transport(transport), 2, |comm| {
            let (input, mut output) = (vec![1.0_f32; 1 << 20], vec![0.0; 1 << 20]);
            let mut allocations_in = |count| {
                let before = ALLOCATOR.so_far();
                let (input, output) = (&input[..count], &mut output[..count]);
                comm.run(
                    Call::all_reduce(input, output, Op::Avg)
                        .algorithm("ring")
                        .protocol(Protocol::Simple),
                )
                .unwrap();
                comm.run(Call::all_to_all(input, output).protocol(Protocol::Ll128))
                    .unwrap();
                ALLOCATOR.so_far() - before
            };
            assert!(allocations_in(2) > 0, "the first calls connect");
            for count in [4, 1 << 10, 1 << 20] {
                // A rank that is kept waiting asks its peer why, which allocates; so take the least of several.
                assert_eq!(
                    (0..10)
                        .map(|less| allocations_in(count - 2 * (less % 2)))
                        .min(),
                    Some(0)
                );
            }
        });
    }
}

#[test]
fn nothing_outlives_a_communicator() {
    let _alone = ALONE.lock();
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = descriptors();
    for cycle in 0..200 {
        let mut comms = Config::new().transport(Transport::Shm).init_all(3).unwrap();
        all_reduce_on_all(&comms, 100);
        assert!(descriptors() > before);
        if cycle % 2 == 0 {
            comms.remove(1).abort();
        }
    }
    assert_eq!((descriptors(), shared_bytes()), (before, 0));
}

//! The ends of buffers, very long ones, and settings at their limits.

use roundel::conformance::Suite;
use roundel::{Call, Collective, DataType, ErrorKind, Group, Op, Protocol, collectives};
use roundel_tests::on_threads;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::support::{config, links, with_buffers};
use roundel_tests::custom;

#[test]
fn more_than_2_to_the_31_elements() {
    const COUNT: usize = (1 << 31) + 130;
    // Of prime length, so that an offset that wrapped lands on other data.
    let tile = |factor: usize| {
        Vec::from_iter((0..65_521_usize).map(|index| ((index + index / 251) * factor) as u8))
    };
    on_threads(&config(), 2, |comm| {
        let (mine, sum) = (tile(1 + 2 * comm.rank()), tile(1 + 3));
        let mut buffer = vec![0_u8; COUNT];
        buffer
            .chunks_mut(mine.len())
            .for_each(|part| part.copy_from_slice(&mine[..part.len()]));
        comm.all_reduce_in_place(&mut buffer, Op::Sum).unwrap();
        assert_eq!(
            buffer
                .chunks(sum.len())
                .position(|part| part != &sum[..part.len()]),
            None
        );
    });
}

/// A page between two that fault when touched.
struct Fenced {
    mapping: *mut u8,
    page: usize,
}

impl Fenced {
    fn new() -> Self {
        let page = rustix::param::page_size();
        // SAFETY: the kernel chooses the address, and the page that is opened lies within the new mapping.
        unsafe {
            let mapping = mm::mmap_anonymous(
                std::ptr::null_mut(),
                3 * page,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
            .unwrap();
            mm::mprotect(
                mapping.byte_add(page),
                page,
                MprotectFlags::READ | MprotectFlags::WRITE,
            )
            .unwrap();
            Self {
                mapping: mapping.cast(),
                page,
            }
        }
    }

    /// The first or last bytes of the page.
    fn edge(&mut self, len: usize, last: bool) -> &mut [u8] {
        // SAFETY: the middle page is readable, writable and initialised, and `self` is borrowed.
        let page =
            unsafe { std::slice::from_raw_parts_mut(self.mapping.add(self.page), self.page) };
        &mut page[if last { self.page - len } else { 0 }..][..len]
    }
}

impl Drop for Fenced {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it.
        unsafe { mm::munmap(self.mapping.cast(), 3 * self.page) }.unwrap();
    }
}

#[test]
fn no_byte_beside_a_buffer_is_read() {
    const RANKS: usize = 3;
    let byte = |rank: usize, index: usize, len: usize| (index * 7 + rank * 50 + len) as u8;
    let mut pages = [(); RANKS].map(|()| [Fenced::new(), Fenced::new()]);
    let mut check = |comms: &[_], algorithm: roundel::Algorithm, protocol, len: usize, last| {
        let collective = algorithm.collective();
        let len_if = |whole| {
            if collective == whole {
                RANKS * len
            } else {
                len
            }
        };
        let (input_len, output_len) = (
            len_if(Collective::ReduceScatter),
            len_if(Collective::AllGather),
        );
        let total =
            |index| (0..RANKS).fold(0_u8, |sum, rank| sum.wrapping_add(byte(rank, index, len)));
        let expected = |rank: usize| {
            (0..output_len).map(move |index| match collective {
                Collective::AllGather => byte(index / len, index % len, len),
                Collective::ReduceScatter => total(rank * len + index),
                Collective::Broadcast => byte(0, index, len),
                Collective::SendRecv => byte((rank + RANKS - 1) % RANKS, index, len),
                _ => total(index),
            })
        };
        let mut group = Group::new();
        for (rank, [input, output]) in pages.iter_mut().enumerate() {
            let (input, output) = (input.edge(input_len, last), output.edge(output_len, last));
            input
                .iter_mut()
                .enumerate()
                .for_each(|(index, slot)| *slot = byte(rank, index, len));
            output
                .iter_mut()
                .zip(expected(rank))
                .for_each(|(slot, right)| *slot = !right);
            let calls = match collective {
                Collective::AllGather => vec![Call::all_gather(input, output)],
                Collective::ReduceScatter => vec![Call::reduce_scatter(input, output, Op::Sum)],
                Collective::Broadcast => vec![Call::broadcast(input, output, 0)],
                Collective::Reduce => vec![Call::reduce(input, output, Op::Sum, 0)],
                Collective::SendRecv => vec![
                    Call::send(input, (rank + 1) % RANKS),
                    Call::recv(output, (rank + RANKS - 1) % RANKS),
                ],
                _ => vec![Call::all_reduce(input, output, Op::Sum)],
            };
            calls.into_iter().for_each(|call| {
                group.push(
                    &comms[rank],
                    call.algorithm(algorithm.name()).protocol(protocol),
                )
            });
        }
        group.run().unwrap();
        for rank in (0..RANKS).filter(|&rank| collective != Collective::Reduce || rank == 0) {
            assert_eq!(
                pages[rank][1].edge(output_len, last),
                Vec::from_iter(expected(rank)),
                "{algorithm}, {protocol:?}"
            );
        }
    };
    for config in links() {
        let comms = config.init_all(RANKS).unwrap();
        for algorithm in collectives::all() {
            for &protocol in Protocol::ALL {
                // A buffer that ends with the page starts at each offset in turn.
                for len in (1..=17).chain(119..=136).chain([1001]) {
                    check(&comms, algorithm, protocol, len, false);
                    check(&comms, algorithm, protocol, len, true);
                }
            }
        }
    }
}

#[test]
fn a_bad_buffer_size_is_refused_by_name() {
    for &protocol in Protocol::ALL {
        for size in [0, 8, 1000, 4096 + 120, 1 << 40, usize::MAX] {
            let error = config()
                .buffer_size(protocol, size)
                .init_all(2)
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            let start = format!("buffer_size of {} is {size}, but", protocol.name());
            assert!(error.to_string().starts_with(&start), "{error}");
        }
    }
}

#[test]
fn the_least_buffer_size_and_an_odd_one_work() {
    for size in [1024, 7 * 1024] {
        on_threads(&with_buffers(config(), size), 2, |comm| {
            for algorithm in collectives::all() {
                Suite::new(algorithm)
                    .data_types([DataType::F16])
                    .run_rank(&comm)
                    .unwrap();
            }
        });
    }
}

#[test]
fn an_algorithm_forced_outside_its_precondition_is_refused_with_the_reason() {
    on_threads(&config(), 3, |comm| {
        comm.register(custom::recursive_doubling()).unwrap();
        let mut values = [comm.rank() as i32 + 1];
        let error = comm
            .run(Call::all_reduce_in_place(&mut values, Op::Sum).algorithm("recursive_doubling"))
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert!(error.to_string().contains("is_power_of_two"), "{error}");
        comm.all_reduce_in_place(&mut values, Op::Sum).unwrap();
        assert_eq!(values, [6]);
    });
}

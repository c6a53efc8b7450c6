//! Criterion benchmarks of the CPU backend, with a thread per rank.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, Throughput};
use roundel::{Call, Communicator, Config, Element, Op, Protocol, Transport, bf16, f16};

const SIZES: [usize; 4] = [8, 4 << 10, 1 << 20, 32 << 20];

/// A communicator with its input and output.
type Rank<T> = Mutex<(Communicator, Vec<T>, Vec<T>)>;

/// Ranks that last from one sample to the next.
struct Job<T>(Vec<Rank<T>>);

impl<T: Element + Default> Job<T> {
    fn new(transport: Transport, ranks: usize, bytes: usize) -> Self {
        let comms = Config::new()
            .transport(transport)
            .init_all(ranks)
            .expect("the ranks start");
        // Written one by one, so that the pages are real and not the kernel's one page of zeros.
        let buffer = || {
            (0..bytes / size_of::<T>())
                .map(|_| std::hint::black_box(T::default()))
                .collect()
        };
        Self(
            comms
                .into_iter()
                .map(|comm| Mutex::new((comm, buffer(), buffer())))
                .collect(),
        )
    }

    /// The slowest rank's time for `calls` calls.
    fn time(
        &self,
        calls: u64,
        make: &(impl for<'a> Fn(&'a [T], &'a mut [T]) -> Call<'a> + Sync),
    ) -> Duration {
        let run = |rank: &Rank<T>| {
            let (comm, input, output) = &mut *rank.lock().expect("no rank has panicked");
            comm.barrier().expect("the barrier succeeds");
            let start = Instant::now();
            (0..calls)
                .try_for_each(|_| comm.run(make(input, output)))
                .expect("the calls succeed");
            start.elapsed()
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = self
                .0
                .iter()
                .map(|rank| scope.spawn(move || run(rank)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("no rank panics"))
                .max()
                .unwrap_or_default()
        })
    }
}

fn sweep<T: Element + Default>(
    criterion: &mut Criterion,
    name: &str,
    (transport, ranks): (Transport, usize),
    make: impl for<'a> Fn(&'a [T], &'a mut [T]) -> Call<'a> + Sync,
) {
    let mut group = criterion.benchmark_group(name);
    for bytes in SIZES {
        let mut job = None;
        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(
            BenchmarkId::new(format!("{}x{ranks}", transport.name()), bytes),
            |bencher| {
                let job = job.get_or_insert_with(|| Job::new(transport, ranks, bytes));
                bencher.iter_custom(|calls| job.time(calls, &make));
            },
        );
    }
}

fn main() {
    let criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200));
    let criterion = &mut criterion
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    let pair = (Transport::Shm, 2);
    for job in [pair, (Transport::P2p, 2), (Transport::Shm, 8)] {
        sweep::<f32>(criterion, "all_reduce/f32", job, |input, output| {
            Call::all_reduce(input, output, Op::Sum)
        });
    }
    sweep::<f16>(criterion, "all_reduce/f16", pair, |input, output| {
        Call::all_reduce(input, output, Op::Sum)
    });
    sweep::<bf16>(criterion, "all_reduce/bf16", pair, |input, output| {
        Call::all_reduce(input, output, Op::Sum)
    });
    for &protocol in Protocol::ALL {
        sweep::<f32>(
            criterion,
            &format!("all_reduce/ring/{}", protocol.name()),
            pair,
            |input, output| {
                Call::all_reduce(input, output, Op::Sum)
                    .algorithm("ring")
                    .protocol(protocol)
            },
        );
    }
    sweep::<f32>(criterion, "all_gather", pair, |_, buffer| {
        Call::all_gather_in_place(buffer)
    });
    sweep::<f32>(criterion, "reduce_scatter", pair, |_, buffer| {
        Call::reduce_scatter_in_place(buffer, Op::Sum)
    });
    sweep::<f32>(criterion, "broadcast", pair, |input, output| {
        Call::broadcast(input, output, 0)
    });
    sweep::<f32>(criterion, "reduce", pair, |input, output| {
        Call::reduce(input, output, Op::Sum, 0)
    });
    sweep::<f32>(criterion, "all_to_all", pair, |input, output| {
        Call::all_to_all(input, output)
    });
    criterion.final_summary();
}

//! Collectives and reductions that use the parts of the language that no built-in does.

use roundel::{Algorithm, bf16, collective, f16, reduction};

/// Reads its own output. Like `wide_pairs`, it has no PTX, which keeps the build short.
#[collective(AllReduce, cpu_only)]
pub fn recursive_doubling(at: Mesh) {
    require(at.len.is_power_of_two());
    copy(chunk(0));
    for round in 0..at.len.ilog2() {
        let peer = at.rank ^ (1 << round);
        send(chunk(0)).reading(output).to(peer);
        recvReduceCopy(chunk(0)).reading(output).from(peer);
    }
}

/// Ranges of chunks, a reversed loop, and offers of the output.
#[collective(AllReduce)]
pub fn halving_doubling(at: Mesh) {
    require(at.len.is_power_of_two());
    chunks(at.len);
    copy(chunk(0..at.len));
    for round in (0..at.len.ilog2()).rev() {
        let size = 1 << round;
        let mine = at.rank / size * size;
        let theirs = mine ^ size;
        send(chunk(theirs..theirs + size))
            .reading(output)
            .to(at.rank ^ size);
        recvReduceCopy(chunk(mine..mine + size))
            .reading(output)
            .from(at.rank ^ size);
    }
    for round in 0..at.len.ilog2() {
        let size = 1 << round;
        let mine = at.rank / size * size;
        let theirs = mine ^ size;
        offer(chunk(mine..mine + size))
            .reading(output)
            .to(at.rank ^ size);
        read(chunk(theirs..theirs + size)).from(at.rank ^ size);
    }
}

/// Ranks that have no output keep their partial results in scratch.
#[collective(Reduce)]
pub fn binomial(at: Mesh) {
    let place = (at.rank - at.root) % at.len;
    copy(chunk(0)).writing(scratch);
    for round in 0..at.len.next_power_of_two().ilog2() {
        let gap = 1 << round;
        if place % (2 * gap) == gap {
            send(chunk(0)).reading(scratch).to(at.rank - gap);
        } else if place % (2 * gap) == 0 && place + gap < at.len {
            recvReduceCopy(chunk(0))
                .reading(scratch)
                .writing(scratch)
                .from(at.rank + gap);
        }
    }
    if place == 0 {
        copy(chunk(0)).reading(scratch);
    }
}

/// A fan-in with a wider accumulator.
#[collective(AllReduce, cpu_only)]
pub fn wide_pairs(at: Mesh) {
    require(at.len <= 9);
    send(chunk(0)).to(at.others);
    recvReduceCopy(chunk(0)).from(at.others).accumulate(f32);
}

/// The data is passed backwards round the ring unstored, and the last rank hands it to all.
#[collective(Broadcast)]
pub fn relay(at: Ring) {
    let last = at.rank_at(at.index_of(at.root) + 1);
    if at.rank == at.root {
        send(chunk(0)).to(at.prev);
    } else if at.rank != last {
        recvSend(chunk(0)).from(at.next).to(at.prev);
    }
    if at.rank == last {
        recvCopySend(chunk(0)).from(at.next).to(at.others);
    } else {
        recv(chunk(0)).from(last);
    }
}

/// One-sided, with a primitive that reads what one of another kind has written.
#[collective(AllReduce)]
pub fn reduce_then_share(at: Mesh) {
    require(at.len <= 16);
    chunks(at.len);
    for hop in 1..at.len {
        offer(chunk(at.rank + hop)).to(at.rank + hop);
    }
    readReduceCopy(chunk(at.rank))
        .from(at.others)
        .accumulate(f32);
    directSend(chunk(at.rank)).reading(output).to(at.others);
    for hop in 1..at.len {
        directRecv(chunk(at.rank - hop)).from(at.rank - hop);
    }
}

/// Strided ranges that wrap, folds of local buffers, and an input that is read after the output is written.
#[collective(AllReduce, out_of_place_only)]
pub fn interleaved(at: Mesh) {
    fn first(at: Mesh, owner: i32) -> i32 {
        owner % at.len + at.len
    }
    require(at.len <= 16);
    chunks(2 * at.len);
    let own = first(at, at.rank);
    let end = own + 2 * at.len;
    for hop in 1..at.len {
        let other = first(at, at.rank + hop);
        send(chunk((other..other + 2 * at.len).step_by(at.len))).to(at.rank + hop);
        if hop == 1 {
            recv(chunk((own..end).step_by(at.len))).from(at.rank - hop);
        } else {
            recv(chunk((own..end).step_by(at.len)))
                .from(at.rank - hop)
                .writing(scratch);
            reduce(chunk((own..end).step_by(at.len))).reading(scratch);
        }
    }
    reduce(chunk((own..end).step_by(at.len)));
    directSend(chunk((own..end).step_by(at.len)))
        .reading(output)
        .to(at.others);
    for hop in 1..at.len {
        let other = first(at, at.rank - hop);
        directRecv(chunk((other..other + 2 * at.len).step_by(at.len))).from(at.rank - hop);
    }
}

/// One-sided, and right only while no rank overwrites what it has offered.
#[collective(AllReduce, out_of_place_only)]
pub fn pull(at: Mesh) {
    require(at.len <= 8);
    offer(chunk(0)).to(at.others);
    readReduceCopy(chunk(0)).from(at.others);
}

/// Rounds twice, and so shows any difference between the two machines' conversions.
#[reduction]
pub fn midpoint(a: bf16, b: bf16) -> bf16 {
    const HALF: bf16 = bf16::from_f32_const(0.5);
    a * HALF + b * HALF
}

/// Reductions of a struct of `f16`s.
#[reduction]
pub mod halves {
    use roundel::f16;

    /// The least and the greatest of some values, and their sum.
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[repr(C)]
    pub struct Summary {
        /// The two bounds.
        pub bounds: [f16; 2],
        /// The sum, and the sum of a third of each.
        pub sums: [f16; 2],
    }

    /// That of the values of both.
    pub fn merge(a: Summary, b: Summary) -> Summary {
        Summary {
            bounds: [a.bounds[0].min(b.bounds[0]), a.bounds[1].max(b.bounds[1])],
            sums: [
                a.sums[0] + b.sums[0],
                f16::from_f32(a.sums[1].to_f32() + b.sums[1].to_f32() / 3.0),
            ],
        }
    }
}

/// Suites for the two above, on finite values from the subnormal up.
pub fn suites_of_halves(algorithm: Algorithm) -> [roundel::conformance::Suite; 2] {
    let bits = |index: u16| index.wrapping_mul(40503) & 0xbfff;
    let summary = |index| {
        let [a, b] = [index, index + 1].map(|index| f16::from_bits(bits(index)));
        halves::Summary {
            bounds: [a, b],
            sums: [b, a],
        }
    };
    let suite = || roundel::conformance::Suite::new(algorithm);
    [
        suite().reduction(
            MIDPOINT,
            &Vec::from_iter((0..500).map(bits).map(bf16::from_bits)),
        ),
        suite().reduction(halves::MERGE, &Vec::from_iter((0..500).map(summary))),
    ]
}

/// The collectives that the tests of every link run.
pub fn all() -> Vec<Algorithm> {
    vec![
        recursive_doubling(),
        halving_doubling(),
        binomial(),
        wide_pairs(),
        relay(),
        reduce_then_share(),
        interleaved(),
    ]
}

/// For users' reductions: ties, near ties, and what is no number.
pub const SAMPLE_FLOATS: [f32; 12] = [
    0.0,
    -0.0,
    0.3,
    0.7,
    -1.9,
    2.5,
    2.500_001,
    -40.0,
    88.0,
    1e30,
    f32::NEG_INFINITY,
    f32::NAN,
];

/// Each of those with several indices.
pub fn sample_candidates<T>(make: impl Fn(f32, u32) -> T) -> Vec<T> {
    (0..60)
        .map(|index| make(SAMPLE_FLOATS[index % 12], index as u32 * 0x0101_0101))
        .collect()
}

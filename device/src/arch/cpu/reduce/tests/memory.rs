//! Lengths, offsets, aliasing and streaming.

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

use super::*;

const GUARD: u8 = 0xa5;

/// Bytes at a chosen distance from a cache line, between guard bytes.
struct Guarded {
    bytes: Vec<u8>,
    start: usize,
}

impl Guarded {
    fn new(contents: &[u8], offset: usize) -> Self {
        let mut bytes = vec![GUARD; contents.len() + 4 * BLOCK];
        let start = BLOCK + bytes.as_ptr().addr().wrapping_neg() % BLOCK + offset % BLOCK;
        bytes[start..][..contents.len()].copy_from_slice(contents);
        Self { bytes, start }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.bytes.as_mut_ptr().wrapping_add(self.start)
    }

    #[track_caller]
    fn assert_holds(&self, contents: &[u8], case: impl std::fmt::Debug) {
        let mut expected = vec![GUARD; self.bytes.len()];
        expected[self.start..][..contents.len()].copy_from_slice(contents);
        assert_same(&self.bytes, &expected, case);
    }
}

/// Sums at each `(len, offset)`, with and without streaming, into fresh targets and into the sources.
fn check(data_type: DataType, sources: usize, targets: usize, spans: &[(usize, usize)]) {
    let longest = spans.iter().map(|span| span.0).max().unwrap();
    let count = longest.div_ceil(data_type.size());
    let source = |seed| noise(data_type, seed).take(count).collect();
    let elements: Vec<Vec<u64>> = (0..sources as u64).map(source).collect();
    let sum = expected(data_type, Fold::Sum, false, &elements);
    let mut contents: Vec<_> = elements
        .into_iter()
        .map(|each| to_bytes(data_type, each))
        .collect();
    contents.resize(sources + targets, vec![0; longest]);

    for (name, folds) in reducers(data_type, Fold::Sum) {
        for &(len, offset) in spans {
            for (streamed, first_target, skew) in [
                (0, sources, 13),
                (!0, sources, 13),
                (!0, sources, 16),
                (2, sources, 48),
                (0, 0, 13),
                (1, sources - 1, 13),
            ] {
                let place = |(index, bytes): (usize, &Vec<u8>)| {
                    Guarded::new(&bytes[..len], offset + skew * index.abs_diff(first_target))
                };
                let mut buffers: Vec<_> = contents.iter().enumerate().map(place).collect();
                let pointers: Vec<_> = buffers.iter_mut().map(Guarded::pointer).collect();
                let from: Vec<_> = pointers[..sources]
                    .iter()
                    .map(|each| each.cast_const())
                    .collect();
                let written = first_target..first_target + targets;
                let mode = Mode {
                    wide: false,
                    streamed,
                    looks_ahead: first_target == 0,
                };
                // SAFETY: each buffer holds `len` bytes, and a target is a source or distinct.
                unsafe { folds.fold(&from, &pointers[written.clone()], len, mode) };
                for (index, buffer) in buffers.iter().enumerate() {
                    let bytes = if written.contains(&index) {
                        &sum
                    } else {
                        &contents[index]
                    };
                    let case = (name, data_type, sources, &written, len, offset, mode, index);
                    buffer.assert_holds(&bytes[..len], case);
                }
            }
        }
    }
}

/// Every length past one unrolled round, and every offset at lengths that take each path.
fn spans(step: usize) -> Vec<(usize, usize)> {
    let lengths = (0..=400)
        .step_by(step)
        .flat_map(|len| [(len, 0), (len, len / step)]);
    let offsets =
        (0..BLOCK).flat_map(|offset| [8, 64, 600, ALIGN_FROM + 72].map(|len| (len, offset)));
    lengths.chain(offsets).collect()
}

#[test]
fn copies_are_exact_at_any_length_and_offset() {
    for targets in 1..=3 {
        check(DataType::F32, 1, targets, &spans(1));
    }
    // Some CPUs copy so much as a string.
    check(DataType::F32, 1, 1, &[(40_001, 0), (40_000, 7)]);
}

#[test]
fn sums_stay_within_their_bytes_at_any_length_and_offset() {
    for &data_type in DataType::ALL {
        for (sources, targets) in [(2, 1), (2, 2), (3, 1), (3, 3)] {
            check(data_type, sources, targets, &spans(data_type.size()));
        }
    }
}

#[test]
fn every_count_of_sources_and_targets() {
    for sources in 1..=MAX_OPERANDS {
        for targets in [1, 2, MAX_OPERANDS + 1 - sources, MAX_OPERANDS] {
            check(DataType::Bf16, sources, targets, &[(330, 6)]);
        }
    }
}

#[test]
fn scaling_and_dividing_in_place_stay_within_their_bytes() {
    for data_type in [DataType::U8, DataType::I32, DataType::I64] {
        let filled = |value, len| to_bytes(data_type, vec![value; len / data_type.size()]);
        for (len, offset) in spans(data_type.size()) {
            let [before, scaled, divided] = [7, 21, 10].map(|value| filled(value, len));
            for (name, folds) in reducers(data_type, Fold::Sum) {
                let mut buffer = Guarded::new(&before, offset);
                let data = buffer.pointer();
                // SAFETY: the buffer holds `len` bytes.
                unsafe { folds.scale(data, data, len, 3) };
                buffer.assert_holds(&scaled, (name, data_type, len, offset));
                // SAFETY: the buffer holds `len` bytes.
                unsafe { folds.divide(buffer.pointer(), len, 2) };
                buffer.assert_holds(&divided, (name, data_type, len, offset));
            }
        }
    }
}

/// Guard bytes cannot show a stray read, but a page without access faults on one.
#[test]
fn nothing_is_read_beyond_either_end() {
    const PAGE: usize = 1 << 16;
    // SAFETY: the mapping is this test's own, and every span lies in its middle third.
    unsafe {
        let null = std::ptr::null_mut();
        let mapping =
            mmap_anonymous(null, 3 * PAGE, ProtFlags::empty(), MapFlags::PRIVATE).unwrap();
        let page = mapping.cast::<u8>().add(PAGE);
        mprotect(
            page.cast(),
            PAGE,
            MprotectFlags::READ | MprotectFlags::WRITE,
        )
        .unwrap();
        for data_type in [DataType::U8, DataType::U32] {
            for (name, folds) in reducers(data_type, Fold::Sum) {
                for len in (0..=400).step_by(data_type.size()) {
                    for data in [page, page.add(PAGE - len)] {
                        data.write_bytes(1, len);
                        for sources in 1..=3 {
                            folds.fold(
                                &[data.cast_const(); 3][..sources],
                                &[data],
                                len,
                                Mode::default(),
                            );
                        }
                        folds.scale(data, data, len, 4);
                        folds.divide(data, len, 3);
                        assert_same(std::slice::from_raw_parts(data, len), &vec![8; len], name);
                    }
                }
            }
        }
        munmap(mapping, 3 * PAGE).unwrap();
    }
}

use super::*;
use crate::element::{DataType, Fold};
use crate::geometry::Blocks;
use crate::schedule::Place;

/// Rank 2, on a ring that starts at rank 1, with even ranks on node 0 and odd ranks on node 1.
struct Striped(i32);

macro_rules! facts {
    ($($name:ident = $value:expr),*) => {$(
        fn $name(&self) -> i32 {
            $value
        }
    )*};
}

impl Place for Striped {
    fn packed(&self) -> bool {
        false
    }

    facts!(rank = 2, root = 0, node = 0, nodes = 2, local_rank = 1);
    facts!(index = 1, next = 3, prev = 1, parent = -1, child_count = 2);

    fn len(&self) -> i32 {
        self.0
    }

    fn even_nodes(&self) -> bool {
        self.0 % 2 == 0
    }

    fn child(&self, index: i32) -> i32 {
        [4, 1][index as usize]
    }

    fn ring_rank(&self, position: i32) -> i32 {
        (position + 1) % self.0
    }

    fn ring_position(&self, rank: i32) -> i32 {
        (rank - 1).rem_euclid(self.0)
    }

    fn node_len(&self, node: i32) -> i32 {
        (self.0 + 1 - node) / 2
    }

    fn node_rank(&self, node: i32, local_rank: i32) -> i32 {
        node + 2 * local_rank
    }
}

fn link(peer: u16, side: Side) -> Link {
    Link {
        counters: 0,
        head: 0,
        tail: 0,
        slots: 0x1000 * u64::from(peer),
        own_registration: 0,
        peer_registration: 0,
        slot_len: 0,
        peer,
        relayed: 0,
        rank: u32::from(peer),
        side,
    }
}

fn channel(ranks: i32, links: &[Link]) -> Channel<Striped> {
    Channel {
        place: Striped(ranks),
        links: links.to_vec(),
        scratch: 0xb0,
    }
}

fn read<T: Copy>(bytes: &[u8], offset: u32) -> T {
    let bytes = &bytes[offset as usize..][..size_of::<T>()];
    // SAFETY: the tests read only types for which a route has valid bytes there.
    unsafe { bytes.as_ptr().cast::<T>().read_unaligned() }
}

#[test]
fn a_route_leads_to_its_facts_and_links() {
    let links = [
        link(1, Side::Receiver),
        link(3, Side::Sender),
        link(1, Side::Sender),
    ];
    let (routes, bytes) = Routes::encode(&[channel(5, &links[..1]), channel(5, &links)]).unwrap();
    assert_eq!((routes.rank, routes.ranks, routes.link_count), (2, 5, 3));
    assert_eq!(bytes.len(), 2 * routes.len as usize);
    assert_eq!(read::<Route>(&bytes, 0).link_count, 1);

    let bytes = &bytes[routes.len as usize..];
    let route: Route = read(bytes, 0);
    assert_eq!(
        (route.scratch, route.link_count, route.parent),
        (0xb0, 3, -1)
    );
    assert_eq!(route.children[..route.child_count as usize], [4, 1]);
    let found: [Link; 3] = read(bytes, routes.links);
    assert_eq!(found.map(|link| link.slots), [0x1000, 0x3000, 0x1000]);
    let ports: [[Port; 2]; FEW_RANKS as usize] = read(bytes, size_of::<Route>() as u32);
    let mut numbers = [[0; 2]; FEW_RANKS as usize];
    (numbers[1], numbers[3]) = ([3, 1], [2, 0]);
    assert_eq!(ports.map(|sides| sides.map(|port| port.link)), numbers);
    assert_eq!(ports[3].map(|port| port.slots), [0x3000, 0]);
    let rows: [Row; 5] = read(bytes, routes.rows);
    assert_eq!(rows.map(|row| row.ring_rank), [1, 2, 3, 4, 0]);
    assert_eq!(rows.map(|row| row.ring_position), [4, 0, 1, 2, 3]);
    assert_eq!(rows.map(|row| row.by_node), [0, 2, 4, 1, 3]);
    assert_eq!(
        rows.map(|row| (row.node_start, row.node_len))[..2],
        [(0, 3), (3, 2)]
    );
}

#[test]
fn a_route_that_the_kernel_cannot_hold_is_refused() {
    let fits = |links: &[Link]| Routes::encode(&[channel(200, links)]).is_some();
    let links = Vec::from_iter((0..=MAX_LINKS as u16).map(|peer| link(peer, Side::Sender)));
    assert!(fits(&links[..MAX_LINKS]) && !fits(&links));
}

/// It has 64 bytes on each channel, in chunks of two slices.
fn work(channels: u64) -> Work {
    Work {
        channels,
        routes: Routes::default(),
        root: 0,
        label: 0,
        factor: 0,
        factor_len: 0,
        lent: Loan::DECLINED,
        signature_hash: 0,
        input: Span::default(),
        output: Span::default(),
        geometry: Geometry {
            block_len: 64 * u64::from(channels.count_ones()),
            channel_len: 64,
            chunk_len: 128,
            slice_len: 64,
            chunks: 1,
            blocks: Blocks::One,
        },
        arithmetic: Arithmetic {
            data_type: DataType::U8,
            fold: Fold::Sum,
            scale: 0,
            divisor: 1,
            is_mean: false,
            packing: crate::element::Packing::PLAIN,
            scaled: false,
        },
        direct: false,
        protocol: Protocol::Ll,
    }
}

#[test]
fn a_launch_has_a_block_for_each_channel_of_its_works() {
    let mut launch = Launch::new(0, 0);
    assert!(launch.push(work(1 << 63)) && launch.push(work(0b110)));
    assert!((2..MAX_WORKS).all(|_| launch.push(work(0b100))));
    assert!(!launch.push(work(1)));
    assert_eq!(launch.blocks(), 3);
    assert_eq!(launch.turns[..3], [0x11, 0xe1, 0x00]);
    // SAFETY: the launch is full.
    let placed = launch.works.map(|placed| unsafe { placed.assume_init() });
    assert_eq!(
        placed.map(|own| (own.first_block, own.block_count))[..3],
        [(2, 1), (0, 2), (1, 1)]
    );
}

#[test]
fn a_work_is_short_or_plain_only_where_the_fast_path_can_take_it() {
    let judge = |change: fn(&mut Work)| {
        let mut work = work(0b111);
        change(&mut work);
        let placed = Placed::new(0, 0, work);
        (placed.is_short, placed.plain_blocks, placed.last_pass.len)
    };
    assert_eq!(judge(|_| ()), (1, 3, 64));
    assert_eq!(judge(|work| work.geometry.block_len -= 2), (1, 2, 62));
    assert_eq!(judge(|work| work.geometry.block_len -= 1), (0, 2, 63));
    assert_eq!(judge(|work| work.output.address = 2), (1, 0, 64));
    assert_eq!(judge(|work| work.input.address = 1), (0, 0, 64));
    assert_eq!(judge(|work| work.arithmetic.scaled = true), (1, 0, 64));
    let divided =
        |work: &mut Work| (work.geometry.block_len, work.geometry.blocks) = (190, Blocks::InInput);
    assert_eq!(judge(divided), (1, 0, 62));
    assert_eq!(judge(|work| work.geometry.slice_len = 48), (0, 3, 64));
    assert_eq!(judge(|work| work.geometry.chunk_len = 48), (0, 3, 48));
    assert_eq!(judge(|work| work.factor = 8), (0, 3, 64));
    assert_eq!(judge(|work| work.arithmetic.is_mean = true), (0, 3, 64));
    assert_eq!(judge(|work| work.routes.relayed = true), (0, 3, 64));
    assert_eq!(judge(|work| work.routes.ranks = 9), (0, 3, 64));
}

#[test]
fn a_report_survives_its_word() {
    assert_eq!(Report::decode(0), None);
    for cause in [Cause::AwaitsData, Cause::Mismatch, Cause::TooFewWarps] {
        for (channel, peer, step) in [(0, 0, 0), (5, 6, 7), (63, (1 << 22) - 1, u32::MAX)] {
            let report = Report {
                cause,
                channel,
                peer,
                step,
            };
            assert_eq!(Report::decode(report.encode()), Some(report));
        }
    }
}

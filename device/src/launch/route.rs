//! What a block knows of its channel: the rank's place there, and its connections.
//!
//! In memory a [`Route`] is followed by two [`Port`]s for each peer number, a [`Row`] for each rank, and its
//! [`Link`]s. A kernel finds a port or a counter from a peer's number alone, so no load has to wait for another.

/// The most links in a route.
pub const MAX_LINKS: usize = 128;

/// Which end of a connection a rank holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Side {
    /// It fills the slots.
    Sender,
    /// It reads them.
    Receiver,
}

impl Side {
    /// The offset of this end of a connection among a route's ports, and among a channel's counters.
    #[inline(always)]
    pub const fn offset(self, peer: u32) -> u32 {
        (2 * peer + self as u32) * size_of::<Port>() as u32
    }
}

/// One end of a connection. The parts that [`wire`](crate::wire) describes may lie in different memories.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
pub struct Link {
    /// Its place among the [counters](Routes::counters).
    pub counters: u64,
    /// The head counter.
    pub head: u64,
    /// The tail counter.
    pub tail: u64,
    /// The first slot, at a multiple of 128.
    pub slots: u64,
    /// The registration that this end gives, or zero if the link is not direct.
    ///
    /// A direct link needs both registrations, and atomics that work between its two GPUs.
    pub own_registration: u64,
    /// The registration that the other end gives, or zero if the link is not direct.
    pub peer_registration: u64,
    /// The bytes of lines in a slot.
    pub slot_len: u32,
    /// The other end's [number](crate::schedule::Peer), which in a send is 0 or 1.
    pub peer: u16,
    /// 1 if the other end is a relay, which waits for the tail and publishes it under every protocol. The tail is
    /// then part of a whole connection's counters.
    pub relayed: u16,
    /// The other end's rank in the communicator, for reports.
    pub rank: u32,
    /// Which end this is.
    pub side: Side,
}

/// As much of a [`Link`] as moving data takes, in one load.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub(crate) struct Port {
    pub slots: u64,
    /// The distance between slots.
    pub stride: u32,
    /// One more than the link's index, or zero for none.
    pub link: u16,
    pub relayed: u16,
}

/// The facts of a rank's place that can differ between channels, or are seldom used.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub(crate) struct Route {
    pub scratch: u64,
    pub link_count: u32,
    pub node: i32,
    pub nodes: i32,
    pub local_rank: i32,
    pub even_nodes: u16,
    pub packed: u16,
    pub index: i32,
    pub next: i32,
    pub prev: i32,
    pub parent: i32,
    pub child_count: i32,
    pub children: [i32; 4],
}

/// Entry `i` of each of a route's tables.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub(crate) struct Row {
    pub ring_rank: u16,
    pub ring_position: u16,
    /// The `i`th rank, in order of node and then of place within it.
    pub by_node: u16,
    /// Where node `i` starts in `by_node`.
    pub node_start: u16,
    pub node_len: u16,
    pub padding: [u16; 3],
}

// These are the sums of their fields.
const _: () = assert!(size_of::<Route>() == 64 && size_of::<Link>() == 64);
const _: () = assert!(size_of::<Port>() == 16 && size_of::<Row>() == 16);

/// The routes of a work's channels, which lie one after another in device memory.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Routes {
    /// Where the first starts, at a multiple of 32.
    pub address: u64,
    /// The first channel's counters. At each [`Side::offset`] lie two `u64`s: that end's step, and the last value
    /// that it saw of the other end's counter. All the routes that use a connection share them.
    pub counters: u64,
    /// A `u64` for each channel, which each call uses for its digest and then increments. A lane that holds a
    /// [rendezvous](super::rendezvous) has its [peer infos](super::rendezvous::PEER_INFOS) after them.
    pub sequences: u64,
    /// The distance between two channels' counters.
    pub counters_len: u32,
    /// How many turns of a loop of sends, or of receives, may be issued at once: 1, or a warp's lanes.
    pub batch: u32,
    pub(crate) len: u32,
    /// Where a route's rows start, and its links.
    pub(crate) rows: u32,
    pub(crate) links: u32,
    /// The most that any of them has.
    pub(crate) link_count: u32,
    pub(crate) rank: i32,
    pub(crate) ranks: i32,
    /// The distance between the slots of a connection that is not relayed.
    pub(crate) stride: u32,
    /// Whether any link is relayed. The others have their counters and slots in one piece.
    pub(crate) relayed: bool,
}

/// The most ranks for which a kernel has a fast path for short works. A route has ports for as many, whatever its own ranks.
pub const FEW_RANKS: u32 = 8;

impl Routes {
    pub(super) fn are_few_and_near(&self) -> bool {
        self.ranks as u32 <= FEW_RANKS && !self.relayed
    }
}

/// What [`Routes::encode`] needs of one channel.
#[cfg(not(target_arch = "nvptx64"))]
pub struct Channel<P> {
    /// The rank's place.
    pub place: P,
    /// Every end of a connection that its schedule uses.
    pub links: Vec<Link>,
    /// Room for [`scratch_len`](crate::geometry::Geometry::scratch_len) bytes, if the schedule uses any. It comes
    /// after [`accumulator_len`](crate::geometry::Geometry::accumulator_len) bytes, if it uses the accumulator.
    pub scratch: u64,
}

#[cfg(not(target_arch = "nvptx64"))]
impl Routes {
    /// The routes' bytes, and their description with the public fields yet to be set. `None` if there is no
    /// channel, or one has more than [`MAX_LINKS`].
    pub fn encode(channels: &[Channel<impl crate::schedule::Place>]) -> Option<(Self, Vec<u8>)> {
        let links = || channels.iter().flat_map(|channel| &channel.links);
        let link_count = channels.iter().map(|own| own.links.len()).max()?;
        let peers = links().map(|link| u32::from(link.peer) + 1).max();
        let (rank, ranks) = (channels[0].place.rank(), channels[0].place.len());
        let rows =
            size_of::<Route>() as u32 + Side::Sender.offset(peers.unwrap_or(0).max(FEW_RANKS));
        let first_link = (rows + ranks as u32 * size_of::<Row>() as u32).next_multiple_of(32);
        let routes = Self {
            len: first_link + (link_count * size_of::<Link>()) as u32,
            rows,
            links: first_link,
            link_count: link_count as u32,
            rank,
            ranks,
            stride: links()
                .next()
                .map_or(0, |link| crate::wire::Format::stride(link.slot_len)),
            relayed: links().any(|link| link.relayed != 0),
            ..Self::default()
        };
        let mut bytes = vec![0; channels.len() * routes.len as usize];
        for (channel, bytes) in channels.iter().zip(bytes.chunks_mut(routes.len as usize)) {
            routes.write(channel, bytes);
        }
        (link_count <= MAX_LINKS).then_some((routes, bytes))
    }

    fn write(&self, channel: &Channel<impl crate::schedule::Place>, bytes: &mut [u8]) {
        fn put<T: Copy>(bytes: &mut [u8], offset: u32, values: &[T]) {
            let len = size_of_val(values);
            // SAFETY: the values are live, and none of this module's types that is put has padding.
            let source = unsafe { core::slice::from_raw_parts(values.as_ptr().cast(), len) };
            bytes[offset as usize..][..len].copy_from_slice(source);
        }

        let Channel {
            place: at, links, ..
        } = channel;
        let mut children = [0; 4];
        for (child, index) in children.iter_mut().zip(0..at.child_count()) {
            *child = at.child(index);
        }
        let route = Route {
            scratch: channel.scratch,
            link_count: links.len() as u32,
            node: at.node(),
            nodes: at.nodes(),
            local_rank: at.local_rank(),
            even_nodes: at.even_nodes().into(),
            packed: at.packed().into(),
            index: at.index(),
            next: at.next(),
            prev: at.prev(),
            parent: at.parent(),
            child_count: at.child_count(),
            children,
        };
        put(bytes, 0, &[route]);
        for (number, link) in (1..).zip(links) {
            let port = Port {
                slots: link.slots,
                stride: crate::wire::Format::stride(link.slot_len),
                link: number,
                relayed: link.relayed,
            };
            let offset = size_of::<Route>() as u32 + link.side.offset(link.peer.into());
            put(bytes, offset, &[port]);
        }
        let mut rows = Vec::from_iter((0..at.len()).map(|index| Row {
            ring_rank: at.ring_rank(index) as u16,
            ring_position: at.ring_position(index) as u16,
            ..Row::default()
        }));
        let mut placed = 0;
        for node in 0..at.nodes() {
            rows[node as usize].node_start = placed as u16;
            rows[node as usize].node_len = at.node_len(node) as u16;
            for local_rank in 0..at.node_len(node) {
                rows[placed].by_node = at.node_rank(node, local_rank) as u16;
                placed += 1;
            }
        }
        put(bytes, self.rows, &rows);
        put(bytes, self.links, links);
    }
}

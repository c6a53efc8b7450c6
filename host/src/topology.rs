//! The rings and trees of a communicator, and a rank's place in them.

mod order;

use roundel_device::schedule::Place;
use roundel_dsl::{Layout, TreeSide};
use roundel_transports::{Members, Transport};

/// The arrangement of ranks on each channel.
#[derive(Clone, Debug)]
pub(crate) struct Topology([Layout; 2]);

impl Topology {
    pub fn single_node(ranks: usize) -> Self {
        Self::across(&vec![0; ranks])
    }

    pub fn of(members: &Members) -> Self {
        let node_of = members.nodes();
        if members.gpu(0).is_none() {
            return Self::across(node_of);
        }
        Self::arranged(node_of, |node| {
            let is_closed = node.len() == node_of.len();
            let order = order::cheapest(node.len(), is_closed, |a, b| {
                link_cost(members, node[a], node[b])
            });
            order.into_iter().map(|index| node[index]).collect()
        })
    }

    pub fn across(node_of: &[usize]) -> Self {
        Self::arranged(node_of, <[usize]>::to_vec)
    }

    /// The ring enters and leaves each node once, and visits its ranks as `arrange` orders them.
    fn arranged(node_of: &[usize], arrange: impl Fn(&[usize]) -> Vec<usize>) -> Self {
        let mut ranks = Vec::from_iter(0..node_of.len());
        ranks.sort_by_key(|&rank| node_of[rank]);
        let ring = Vec::from_iter(
            ranks
                .chunk_by(|&a, &b| node_of[a] == node_of[b])
                .flat_map(arrange),
        );
        Self([TreeSide::A, TreeSide::B].map(|side| Layout::new(node_of, &ring, side)))
    }

    pub fn ranks(&self) -> usize {
        self.0[0].ranks()
    }

    /// Channels alternate between the two trees.
    pub fn layout(&self, channel: u32) -> &Layout {
        &self.0[channel as usize % 2]
    }

    pub fn layouts(&self) -> &[Layout; 2] {
        &self.0
    }
}

/// Of a link between two GPUs of one node. Each drawback outweighs a whole ring of lesser ones.
fn link_cost(members: &Members, a: usize, b: usize) -> u64 {
    let (path, weight) = (members.path(a, b), |drawback: u32| 1 << (10 * drawback));
    if path.is_coherent {
        return 0;
    }
    weight(5)
        + u64::from(path.transport != Transport::P2p) * weight(4)
        + weight(members.distance(a, b) as u32)
}

/// What a generated schedule sees as `at`.
pub struct Position<'a> {
    pub(crate) layout: &'a Layout,
    pub(crate) rank: usize,
    pub(crate) root: usize,
}

impl Place for Position<'_> {
    fn rank(&self) -> i32 {
        self.rank as i32
    }

    fn len(&self) -> i32 {
        self.layout.ranks() as i32
    }

    fn root(&self) -> i32 {
        self.root as i32
    }

    fn node(&self) -> i32 {
        self.layout.node(self.rank) as i32
    }

    fn nodes(&self) -> i32 {
        self.layout.nodes() as i32
    }

    fn local_rank(&self) -> i32 {
        self.layout.local_rank(self.rank) as i32
    }

    fn even_nodes(&self) -> bool {
        self.layout.even_nodes()
    }

    fn index(&self) -> i32 {
        self.ring_position(self.rank())
    }

    fn next(&self) -> i32 {
        self.rank_at(self.index() + 1)
    }

    fn prev(&self) -> i32 {
        self.rank_at(self.index() - 1)
    }

    fn parent(&self) -> i32 {
        self.layout
            .parent(self.rank)
            .map_or(-1, |parent| parent as i32)
    }

    fn child_count(&self) -> i32 {
        self.layout.children(self.rank).len() as i32
    }

    fn child(&self, index: i32) -> i32 {
        self.layout.children(self.rank)[index as usize] as i32
    }

    fn ring_rank(&self, position: i32) -> i32 {
        self.layout.ring()[position as usize] as i32
    }

    fn ring_position(&self, rank: i32) -> i32 {
        self.layout.ring_position(rank as usize) as i32
    }

    fn node_len(&self, node: i32) -> i32 {
        self.layout.node_ranks(node as usize).len() as i32
    }

    fn node_rank(&self, node: i32, local_rank: i32) -> i32 {
        self.layout.node_ranks(node as usize)[local_rank as usize] as i32
    }
}

//! The rings and trees of a communicator.

mod check;
mod order;

use roundel_dsl::{Layout, Shape, TreeSide};
use roundel_transports::{Members, Transport};

/// The arrangement of ranks on each channel.
#[derive(Clone, Debug)]
pub(crate) struct Topology {
    layouts: Vec<Layout>,
    /// After so many channels, the rings repeat.
    rings: usize,
    /// Whether even the ranks of one node use a network.
    is_all_far: bool,
}

/// The most ranks of a node by which channels take turns to leave it.
const MOST_EXITS: usize = 16;

impl Topology {
    pub(crate) fn single_node(ranks: usize) -> Self {
        Self::across(&vec![0; ranks])
    }

    pub(crate) fn of(members: &Members) -> Self {
        let (node_of, mut nodes) = (members.nodes(), by_node(members.nodes()));
        let uses_network = |node: &Vec<usize>| {
            node.len() > 1 && members.path(node[0], node[1]).transport.is_network()
        };
        let is_all_far = nodes.iter().any(uses_network);
        if members.gpu(0).is_none() {
            return Self::across(node_of).all_far(is_all_far);
        }
        let cost = |a, b| link_cost(members, a, b);
        for node in &mut nodes {
            let order = order::cheapest(node.len(), node.len() == node_of.len(), |a, b| {
                cost(node[a], node[b])
            });
            *node = order.into_iter().map(|index| node[index]).collect();
        }
        let is_round = |node: &[usize]| {
            let dearest = node.windows(2).map(|pair| cost(pair[0], pair[1])).max();
            Some(cost(node[0], node[node.len() - 1])) <= dearest
        };
        Self::through(node_of, &nodes, is_round).all_far(is_all_far)
    }

    pub(crate) fn all_far(self, is_all_far: bool) -> Self {
        Self { is_all_far, ..self }
    }

    /// For ranks that reach each other equally well within a node. The CPU's do, and get the same arrangement as
    /// such GPUs, so that equal plans give equal bits.
    pub(crate) fn across(node_of: &[usize]) -> Self {
        Self::through(node_of, &by_node(node_of), |_| true)
    }

    /// Each of `nodes` is in the order of its ring. That `is_round` if closing it takes no worse a link than it has.
    fn through(
        node_of: &[usize],
        nodes: &[Vec<usize>],
        is_round: impl Fn(&[usize]) -> bool,
    ) -> Self {
        let (rings, layouts) = match nodes {
            [only] => (2, Self::within(node_of, only)),
            _ => Self::on_rails(node_of, nodes, is_round),
        };
        Self {
            layouts,
            rings,
            is_all_far: false,
        }
    }

    /// Every other ring runs backwards: where each pair of GPUs has its own link, that doubles the links in use.
    /// All have the same tree, so that its sums do not depend on the size: serving frameworks ask for `tree` to get
    /// that from NCCL.
    fn within(node_of: &[usize], ring: &[usize]) -> Vec<Layout> {
        let backwards = Vec::from_iter(ring.iter().rev().copied());
        Vec::from([ring, &backwards].map(|ring| Layout::new(node_of, ring, TreeSide::A)))
    }

    /// Each channel leaves a node by its next rank, and so by another NIC. A ring visits every other node backwards,
    /// so that it enters at the place where it left the last, on the same rail. The two trees load different nodes,
    /// so each rank heads one of them and then the other.
    fn on_rails(
        node_of: &[usize],
        nodes: &[Vec<usize>],
        is_round: impl Fn(&[usize]) -> bool,
    ) -> (usize, Vec<Layout>) {
        let exits = (nodes.iter().map(Vec::len).fold(1, usize::max)).min(MOST_EXITS);
        let are_round = Vec::from_iter(nodes.iter().map(|node| is_round(node)));
        let layout = |channel: usize| {
            let (turn, lap) = (channel % exits, channel / exits);
            let visit = |(index, node): (usize, &Vec<usize>)| {
                let mut order = node.clone();
                order.rotate_left(if are_round[index] {
                    turn % node.len()
                } else {
                    0
                });
                if index % 2 == 1 {
                    order.reverse();
                }
                order
            };
            let ring = Vec::from_iter(nodes.iter().enumerate().flat_map(visit));
            let side = [TreeSide::A, TreeSide::B][(turn + lap) % 2];
            Layout::new(node_of, &ring, side).headed_by(turn)
        };
        (exits, (0..2 * exits).map(layout).collect())
    }

    pub(crate) fn ranks(&self) -> usize {
        self.layouts[0].ranks()
    }

    pub(crate) fn layout(&self, channel: u32) -> &Layout {
        &self.layouts[channel as usize % self.layouts.len()]
    }

    /// Those that a shape can tell apart. Channels take them in turn.
    pub(crate) fn layouts(&self, shape: Shape) -> &[Layout] {
        match shape {
            Shape::Ring => &self.layouts[..self.rings],
            Shape::Tree => &self.layouts,
            Shape::Mesh | Shape::Pair => &self.layouts[..1],
        }
    }

    /// Equal for ranks that reach each other with no network. Those that stand for the network are alone.
    pub(crate) fn island(&self, rank: usize) -> usize {
        if self.is_all_far || rank >= self.ranks() {
            rank
        } else {
            self.layouts[0].node(rank)
        }
    }

    pub(crate) fn is_far(&self, [a, b]: [usize; 2]) -> bool {
        self.island(a) != self.island(b)
    }
}

/// A ring enters and leaves each node once.
fn by_node(node_of: &[usize]) -> Vec<Vec<usize>> {
    let mut ranks = Vec::from_iter(0..node_of.len());
    ranks.sort_by_key(|&rank| node_of[rank]);
    ranks
        .chunk_by(|&a, &b| node_of[a] == node_of[b])
        .map(<[usize]>::to_vec)
        .collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_leave_each_node_by_every_gpu_in_turn_and_keep_to_their_rails() {
        let node_of = Vec::from_iter((0..32).map(|rank| rank / 8));
        for is_round in [true, false] {
            let topology = Topology::through(&node_of, &by_node(&node_of), |_| is_round);
            let mut senders = std::collections::BTreeSet::new();
            for ring in (0..8).map(|channel| topology.layout(channel).ring()) {
                let hops = (0..32).map(|at| [ring[at], ring[(at + 1) % 32]]);
                let crossings = Vec::from_iter(hops.filter(|[from, to]| from / 8 != to / 8));
                assert!(
                    crossings.len() == 4 && crossings.iter().all(|[from, to]| from % 8 == to % 8),
                    "{ring:?}"
                );
                senders.extend(crossings.iter().map(|[from, _]| *from));
            }
            assert_eq!(senders.len(), if is_round { 32 } else { 4 });
        }
    }

    #[test]
    fn every_rank_heads_each_tree_once() {
        for size in [1, 2, 3, 8] {
            let topology = Topology::across(&Vec::from_iter((0..4 * size).map(|rank| rank / size)));
            let root = |layout: &Layout| (0..4 * size).find(|&rank| layout.parent(rank).is_none());
            let trees = topology.layouts(Shape::Tree);
            let mut roots = Vec::from_iter(trees.iter().filter_map(root));
            roots.sort_unstable();
            assert_eq!(roots, Vec::from_iter((0..size).chain(3 * size..4 * size)));
            for layout in trees {
                let edges = (0..4 * size).filter_map(|rank| Some([rank, layout.parent(rank)?]));
                let far = Vec::from_iter(edges.filter(|&ends| topology.is_far(ends)));
                assert!(far.len() == 3 && far.iter().all(|[a, b]| a % size == b % size));
            }
        }
    }
}

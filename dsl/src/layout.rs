//! Where ranks sit on one channel: their nodes, the ring and the tree.

/// One tree of the double binary tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TreeSide {
    /// Rooted at 0, with the odd members as leaves.
    A,
    /// `A` mirrored, or shifted by one for an odd count, so that its inner members are `A`'s leaves.
    B,
}

/// The nodes, ring and tree of one channel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    members: Vec<Member>,
    nodes: Vec<Vec<usize>>,
    ring: Vec<usize>,
    side: TreeSide,
    /// The place, within each node, of the rank that joins the tree over nodes.
    head: usize,
    is_even: bool,
    is_packed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Member {
    node: usize,
    local_rank: usize,
    ring_position: usize,
    parent: Option<usize>,
    children: Vec<usize>,
}

impl Layout {
    /// Lays out `node_of.len()` ranks. Nodes are numbered from 0, in the order of their labels in `node_of`.
    ///
    /// On one node the tree is over ranks. With several it is over the first rank of each, below which the
    /// node's other ranks form a chain.
    ///
    /// # Panics
    ///
    /// If there are no ranks, or `ring` does not list each rank once.
    pub fn new(node_of: &[usize], ring: &[usize], tree: TreeSide) -> Self {
        let ranks = node_of.len();
        assert!(ranks > 0, "a layout needs a rank");
        let mut listed = ring.to_vec();
        listed.sort_unstable();
        assert!(
            listed.iter().copied().eq(0..ranks),
            "the ring {ring:?} must list each of the {ranks} ranks once"
        );

        let mut members = vec![Member::default(); ranks];
        for (position, &rank) in ring.iter().enumerate() {
            members[rank].ring_position = position;
        }
        listed.sort_by_key(|&rank| node_of[rank]);
        let nodes: Vec<Vec<usize>> = listed
            .chunk_by(|&a, &b| node_of[a] == node_of[b])
            .map(<[usize]>::to_vec)
            .collect();
        for (node, locals) in nodes.iter().enumerate() {
            for (local_rank, &rank) in locals.iter().enumerate() {
                members[rank].node = node;
                members[rank].local_rank = local_rank;
            }
        }
        let layout = Self {
            is_even: nodes.iter().all(|node| node.len() == nodes[0].len()),
            is_packed: members.is_sorted_by_key(|member| member.node),
            members,
            nodes,
            ring: ring.to_vec(),
            side: tree,
            head: 0,
        };
        layout.headed_by(0)
    }

    /// The same, but with a tree over the rank at this place in each node, counted round. Each chain starts there.
    /// On one node it makes no difference.
    #[must_use]
    pub fn headed_by(mut self, local_rank: usize) -> Self {
        self.head = if self.nodes() > 1 { local_rank } else { 0 };
        for member in &mut self.members {
            (member.parent, member.children) = (None, Vec::new());
        }
        let mut chains = self.nodes.clone();
        for chain in &mut chains {
            let head = self.head % chain.len();
            chain.rotate_left(head);
        }
        for (parent, child) in tree_edges(&chains, self.side) {
            self.members[parent].children.push(child);
            self.members[child].parent = Some(parent);
        }
        self
    }

    /// Ranks on one node, in a ring of rank order.
    ///
    /// # Panics
    ///
    /// If there are no ranks.
    pub fn single_node(ranks: usize, tree: TreeSide) -> Self {
        Self::new(&vec![0; ranks], &Vec::from_iter(0..ranks), tree)
    }

    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.members.len()
    }

    /// The number of nodes.
    pub fn nodes(&self) -> usize {
        self.nodes.len()
    }

    /// Whether all nodes hold equally many ranks.
    pub fn even_nodes(&self) -> bool {
        self.is_even
    }

    /// Whether ranks are numbered node by node.
    pub fn is_packed(&self) -> bool {
        self.is_packed
    }

    /// A rank's node.
    pub fn node(&self, rank: usize) -> usize {
        self.members[rank].node
    }

    /// A rank's place among the ranks of its node.
    pub fn local_rank(&self, rank: usize) -> usize {
        self.members[rank].local_rank
    }

    /// A node's ranks, ascending.
    pub fn node_ranks(&self, node: usize) -> &[usize] {
        &self.nodes[node]
    }

    /// The ranks in ring order.
    pub fn ring(&self) -> &[usize] {
        &self.ring
    }

    /// A rank's position in the ring.
    pub fn ring_position(&self, rank: usize) -> usize {
        self.members[rank].ring_position
    }

    /// The rank above one in the tree; none for the tree's root.
    pub fn parent(&self, rank: usize) -> Option<usize> {
        self.members[rank].parent
    }

    /// The ranks below one in the tree: at most three.
    pub fn children(&self, rank: usize) -> &[usize] {
        &self.members[rank].children
    }

    pub(crate) fn head(&self) -> usize {
        self.head
    }

    pub(crate) fn side(&self) -> TreeSide {
        self.side
    }

    pub(crate) fn node_of(&self) -> Vec<usize> {
        self.members.iter().map(|member| member.node).collect()
    }
}

/// The tree's (parent, child) pairs, with each parent's children in order.
fn tree_edges(nodes: &[Vec<usize>], side: TreeSide) -> Vec<(usize, usize)> {
    let mut edges = Vec::new();
    let heads = if let [only] = nodes {
        only.clone()
    } else {
        let chains = nodes.iter().flat_map(|node| node.windows(2));
        edges.extend(chains.map(|pair| (pair[0], pair[1])));
        nodes.iter().map(|node| node[0]).collect()
    };
    let len = heads.len();
    let head = |member: usize| match side {
        TreeSide::A => heads[member],
        TreeSide::B if len.is_multiple_of(2) => heads[len - 1 - member],
        TreeSide::B => heads[(member + 1) % len],
    };
    for member in 1..len {
        let bit = 1 << member.trailing_zeros();
        let above = (member - bit) | (2 * bit);
        let parent = if above < len { above } else { member - bit };
        edges.push((head(parent), head(member)));
    }
    edges
}

//! Matches a script's sends with its receives, and orders its steps by what each waits for.

use std::collections::VecDeque;

use roundel::raw::PeerInfo;
use roundel_dsl::ir::Via;
use roundel_dsl::script::{Script, Step, Strand};

pub(super) struct Graph {
    pub chunks: usize,
    /// By node, with the network's last.
    pub lanes: Vec<Lane>,
    /// Those of one lane are in their order.
    pub tiles: Vec<Tile>,
    /// In the order of the tiles that receive them.
    pub arrows: Vec<Arrow>,
}

/// One role of one rank, or one rail of the network.
pub(super) struct Lane {
    /// The network's have none.
    pub node: Option<usize>,
    pub label: String,
}

/// One primitive.
pub(super) struct Tile {
    pub lane: usize,
    /// The steps on the longest chain that leads to it.
    pub depth: usize,
    pub first_chunk: usize,
    /// Its name, and its chunks.
    pub label: [String; 2],
}

/// One transfer, between two tiles.
pub(super) struct Arrow {
    pub from: usize,
    pub to: usize,
    pub way: Way,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Way {
    Near,
    Switch,
    Network,
}

impl Graph {
    pub(super) fn of(script: &Script, peers: &[PeerInfo]) -> Self {
        let mut strands = Vec::from_iter(script.strands());
        strands.sort_by_key(|strand| peers.get(strand.rank).map_or(usize::MAX, |peer| peer.node));
        let mut graph = Self {
            chunks: script.chunks,
            lanes: Vec::from_iter(strands.iter().map(|strand| Lane::of(strand, script, peers))),
            tiles: Vec::new(),
            arrows: Vec::new(),
        };
        // Transfers match in order, so each connection queues the tiles whose sends are yet to be received.
        let mut sent = vec![VecDeque::new(); script.connections.len()];
        let mut rests = Vec::from_iter(strands.iter().map(|strand| (script.steps(strand), 0)));
        // The checker has shown that nothing hangs, so some lane can go on until all have ended.
        while let Some(lane) = rests.iter().position(|(steps, _)| {
            let is_sent = |&leg: &u32| !sent[leg as usize].is_empty();
            (steps.first()).is_some_and(|step| script.legs(step).0.iter().all(is_sent))
        }) {
            let ((steps, mut depth), to) = (rests[lane], graph.tiles.len());
            let (inbound, outbound) = script.legs(&steps[0]);
            for &leg in inbound {
                let from: usize = sent[leg as usize].pop_front().expect("it has been sent");
                let way = Way::of(leg as usize, script, peers);
                depth = depth.max(graph.tiles[from].depth + 1);
                graph.arrows.push(Arrow { from, to, way });
            }
            for &leg in outbound {
                sent[leg as usize].push_back(to);
            }
            graph.tiles.push(Tile {
                lane,
                depth,
                first_chunk: steps[0].chunks().first,
                label: label(&steps[0], &graph.lanes[lane]),
            });
            rests[lane] = (&steps[1..], depth + 1);
        }
        graph
    }
}

impl Lane {
    fn of(strand: &Strand, script: &Script, peers: &[PeerInfo]) -> Self {
        let (peer, roles) = (peers.get(strand.rank), script.strands_of(strand.rank));
        let role = roles.iter().take_while(|own| !std::ptr::eq(*own, strand));
        Self {
            node: peer.map(|peer| peer.node),
            label: match (peer, roles.len()) {
                (None, _) => format!("rail {}", strand.rank - script.ranks),
                (Some(peer), 1) => format!("rank {}", peer.rank),
                (Some(peer), _) => format!("rank {}, role {}", peer.rank, role.count()),
            },
        }
    }
}

impl Way {
    fn of(connection: usize, script: &Script, peers: &[PeerInfo]) -> Self {
        let island = |end| peers.get(end).map(|peer: &PeerInfo| peer.island);
        let [from, to] = script.connections[connection].map(island);
        match script.vias[connection] {
            Via::Fold | Via::Cast => Self::Switch,
            Via::First | Via::Second if from == to => Self::Near,
            Via::First | Via::Second => Self::Network,
        }
    }
}

fn label(step: &Step, lane: &Lane) -> [String; 2] {
    let name = match lane.node {
        Some(_) => step.primitive.name().unwrap_or("transfer"),
        None => "fold",
    };
    [name.to_owned(), step.chunks().to_string()]
}

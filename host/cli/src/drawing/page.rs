//! Places a graph's tiles in columns, and leads its arrows round them.
//!
//! An arrow changes lanes in the gutter after its sender. If tiles then stand before its receiver, it passes over them
//! on a track. So no arrow crosses a label.

use std::ops::Range;

use super::graph::{Arrow, Graph, Tile, Way};

/// Of the monospaced font, with a little to spare, since the viewer chooses it.
pub(super) const LETTER_WIDTH: usize = 7;
pub(super) const TILE_HEIGHT: usize = 34;
pub(super) const MARGIN: usize = 12;
/// The level piece at the end of an arrow, which holds its head.
pub(super) const HEAD_LEN: usize = 9;
/// Round a tile, and within it.
const PADDING: usize = 7;
const TRACK_HEIGHT: usize = 6;
/// Above each node's lanes, for its name.
const HEADING_HEIGHT: usize = 28;
const GUTTER_WIDTHS: Range<usize> = 48..220;

pub(super) struct Page<'a> {
    graph: &'a Graph,
    /// From left to right, by depth.
    columns: Vec<Range<usize>>,
    /// From top to bottom, by lane.
    pub rows: Vec<Range<usize>>,
    /// By arrow. They count upwards from the receiver's tile.
    tracks: Vec<Option<usize>>,
}

impl<'a> Page<'a> {
    /// The lanes begin below `top`.
    pub(super) fn of(graph: &'a Graph, top: usize) -> Self {
        let (tracks, counts) = tracks(graph);
        let (mut rows, mut y) = (Vec::new(), top);
        for (index, (lane, count)) in graph.lanes.iter().zip(counts).enumerate() {
            if index == 0 || graph.lanes[index - 1].node != lane.node {
                y += HEADING_HEIGHT;
            }
            let end = y + count * TRACK_HEIGHT + TILE_HEIGHT + 2 * PADDING;
            rows.push(y..end);
            y = end;
        }
        Self {
            graph,
            columns: columns(graph, &rows),
            rows,
            tracks,
        }
    }

    pub(super) fn right(&self) -> usize {
        self.columns.last().map_or(0, |column| column.end) + MARGIN
    }

    /// The height of the middle of a lane's tiles.
    pub(super) fn level(&self, lane: usize) -> usize {
        self.rows[lane].end - PADDING - TILE_HEIGHT / 2
    }

    pub(super) fn span(&self, tile: &Tile) -> Range<usize> {
        self.columns[tile.depth].clone()
    }

    /// The corners of an arrow, from its head back to its sender. Dashes then coincide where arrows merge.
    pub(super) fn route(&self, index: usize) -> Vec<[usize; 2]> {
        let Arrow { from, to, .. } = self.graph.arrows[index];
        let (from, to) = (&self.graph.tiles[from], &self.graph.tiles[to]);
        let (end, level) = (self.span(to).start, self.level(to.lane));
        let landing = self.columns[from.depth + 1].start - HEAD_LEN;
        let mut corners = vec![[end - HEAD_LEN, level]];
        match self.tracks[index] {
            Some(track) => {
                let y = level - TILE_HEIGHT / 2 - (track + 1) * TRACK_HEIGHT;
                corners.extend([[self.columns[to.depth - 1].end + PADDING, y], [landing, y]]);
            }
            None => corners.push([landing, level]),
        }
        // It leaves level, or a steep one would graze its sender's edge.
        let (start, y) = (self.span(from).end, self.level(from.lane));
        corners.extend([[start + PADDING, y], [start, y]]);
        corners.dedup();
        corners
    }
}

/// Each arrow's track, if it needs one, and how many each lane has. Arrows that reach one tile by one way share theirs.
fn tracks(graph: &Graph) -> (Vec<Option<usize>>, Vec<usize>) {
    let mut tracks = vec![None; graph.arrows.len()];
    // By lane, the depth of its last receiver so far on each track.
    let mut ends = vec![Vec::new(); graph.lanes.len()];
    let mut previous = vec![0; graph.lanes.len()];
    for (to, tile) in graph.tiles.iter().enumerate() {
        let first = graph.arrows.partition_point(|arrow| arrow.to < to);
        let inbound = (first..).zip(&graph.arrows[first..]);
        let inbound = inbound.take_while(|(_, arrow)| arrow.to == to);
        let start = |arrow: &Arrow| graph.tiles[arrow.from].depth;
        for way in [Way::Near, Way::Switch, Way::Network] {
            let blocked = (inbound.clone())
                .filter(|(_, arrow)| arrow.way == way && start(arrow) < previous[tile.lane]);
            let Some(earliest) = blocked.clone().map(|(_, arrow)| start(arrow)).min() else {
                continue;
            };
            let ends = &mut ends[tile.lane];
            let track = ends.iter().position(|&end| end <= earliest);
            let track = track.unwrap_or(ends.len());
            ends.resize(ends.len().max(track + 1), 0);
            ends[track] = tile.depth;
            blocked.for_each(|(index, _)| tracks[index] = Some(track));
        }
        previous[tile.lane] = tile.depth;
    }
    (tracks, ends.iter().map(Vec::len).collect())
}

/// A gutter widens with its tallest arrow, since steep arrows are hard to tell apart.
fn columns(graph: &Graph, rows: &[Range<usize>]) -> Vec<Range<usize>> {
    let count = graph.tiles.iter().map(|tile| tile.depth + 1).max();
    let mut letters = vec![0; count.unwrap_or(0)];
    let mut drops = letters.clone();
    for Tile { depth, label, .. } in &graph.tiles {
        letters[*depth] = label
            .iter()
            .map(String::len)
            .fold(letters[*depth], usize::max);
    }
    for arrow in &graph.arrows {
        let (from, to) = (&graph.tiles[arrow.from], &graph.tiles[arrow.to]);
        let drop = rows[from.lane].end.abs_diff(rows[to.lane].end);
        drops[from.depth] = drops[from.depth].max(drop);
    }
    let longest = graph.lanes.iter().map(|lane| lane.label.len()).max();
    let mut x = 3 * MARGIN + LETTER_WIDTH * longest.unwrap_or(0);
    let place = |(letters, drop): (usize, usize)| {
        let column = x..x + letters * LETTER_WIDTH + 2 * PADDING;
        x = column.end + (drop / 3).clamp(GUTTER_WIDTHS.start, GUTTER_WIDTHS.end);
        column
    };
    letters.into_iter().zip(drops).map(place).collect()
}

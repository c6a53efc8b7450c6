//! The layouts that the checker tries.

use crate::eval::Scope;
use crate::ir::{Expr, Fact, MAX_FAN, Program, Shape, Statement};
use crate::layout::{Layout, TreeSide};

/// Every rank count up to this one is checked.
pub(super) const ALWAYS_UP_TO: usize = 16;
/// Larger counts up to this one are checked within the budget. Past it, a program could fail only for the limit on
/// peers, as `at.others` does, and yet serve every job that its author has.
pub(super) const SAMPLED_UP_TO: usize = MAX_FAN;
/// How far the checker looks for rank counts that a program admits.
pub(super) const SOUGHT_UP_TO: usize = 4096;
/// How many it looks for.
pub(super) const COUNTS_SOUGHT: usize = 3;
/// Past [`ALWAYS_UP_TO`] ranks, it starts no further layout once primitives have moved so many chunks.
pub(super) const BUDGET: usize = 250_000;

/// Whether [`check`](super::check) covers all that a shape sees of this layout, for any program that admits it.
pub fn is_covered(layout: &Layout, shape: Shape) -> bool {
    let ranks = layout.ranks();
    (2..=ALWAYS_UP_TO).contains(&ranks)
        && spreads(ranks).contains(&layout.node_of())
        && (shape != Shape::Ring || rings(ranks).iter().any(|ring| ring == layout.ring()))
        && (shape != Shape::Tree || layout.head() == 0)
}

/// The layouts of so many ranks that a program can tell apart, the plainest first.
pub(super) fn layouts(program: &Program, ranks: usize) -> Vec<Layout> {
    let is_tree = program.shape == Shape::Tree;
    let spreads = if is_tree || sees_nodes(program) {
        spreads(ranks)
    } else {
        vec![vec![0; ranks]]
    };
    let mut rings = rings(ranks);
    if program.shape != Shape::Ring {
        rings.truncate(1);
    }
    let sides: &[TreeSide] = if is_tree {
        &[TreeSide::A, TreeSide::B]
    } else {
        &[TreeSide::A]
    };
    let mut layouts = Vec::new();
    for (place, node_of) in spreads.iter().enumerate() {
        let tried = if ranks > ALWAYS_UP_TO && place > 0 {
            1
        } else {
            rings.len()
        };
        for ring in &rings[..tried] {
            layouts.extend(sides.iter().map(|&side| Layout::new(node_of, ring, side)));
        }
    }
    layouts
}

/// Past [`ALWAYS_UP_TO`] ranks, only the first two, one in the middle and the last are roots.
pub(super) fn tries_root(ranks: usize, root: usize) -> bool {
    ranks <= ALWAYS_UP_TO || [0, 1, ranks / 2, ranks - 1].contains(&root)
}

/// Whether any of [`layouts`] could meet the preconditions. It builds none, since thousands of counts may be asked.
pub(super) fn may_admit(program: &Program, ranks: usize) -> bool {
    let divisors = (1..=ranks.isqrt()).filter(|&divisor| ranks.is_multiple_of(divisor));
    let even = divisors.flat_map(|nodes| [(nodes, true, true), (ranks / nodes, true, true)]);
    let uneven = [
        (2, ranks.is_multiple_of(2), false),
        (2, false, true),
        (ranks.ilog2() as usize + 1, false, true),
    ];
    let layout = Layout::single_node(2, TreeSide::A);
    let mut scope = Scope::new(&layout, 0, 0);
    even.chain(uneven).any(|(nodes, even_nodes, packed)| {
        scope.supposed = vec![
            (Fact::Len, ranks as i32),
            (Fact::Nodes, nodes as i32),
            (Fact::EvenNodes, even_nodes.into()),
            (Fact::Packed, packed.into()),
        ];
        let mut preconditions = program.preconditions.iter();
        preconditions.all(|precondition| scope.eval(&precondition.condition) == Ok(1))
    })
}

/// Ways to spread ranks over nodes, as each rank's node.
fn spreads(ranks: usize) -> Vec<Vec<usize>> {
    let spread = |node_of: &dyn Fn(usize) -> usize| (0..ranks).map(node_of).collect();
    let even_sizes = (1..=ranks).rev().filter(|&size| ranks.is_multiple_of(size));
    let mut all: Vec<Vec<usize>> = even_sizes.map(|size| spread(&|rank| rank / size)).collect();
    all.push(spread(&|rank| rank % 2));
    all.push(spread(&|rank| usize::from(rank == ranks - 1)));
    // Nodes of 1, 2, 4 and 8 ranks, the last of them cut short.
    all.push(spread(&|rank| (rank + 1).ilog2() as usize));
    distinct(all)
}

/// Rank order, its reverse, and the odd ranks before the even.
fn rings(ranks: usize) -> Vec<Vec<usize>> {
    distinct(vec![
        (0..ranks).collect(),
        (0..ranks).rev().collect(),
        (1..ranks).step_by(2).chain((0..ranks).step_by(2)).collect(),
    ])
}

fn distinct(all: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
    let mut kept = Vec::new();
    for candidate in all {
        if !kept.contains(&candidate) {
            kept.push(candidate);
        }
    }
    kept
}

fn sees_nodes(program: &Program) -> bool {
    program
        .preconditions
        .iter()
        .any(|precondition| precondition.condition.sees_nodes())
        || program.chunks.sees_nodes()
        || (program.promise.iter()).any(|promise| promise.condition.sees_nodes())
        || block_sees_nodes(&program.body)
}

fn block_sees_nodes(block: &[Statement]) -> bool {
    block.iter().any(|statement| match statement {
        Statement::Let { value, .. } => value.sees_nodes(),
        Statement::For {
            start, end, body, ..
        } => start.sees_nodes() || end.sees_nodes() || block_sees_nodes(body),
        Statement::If {
            condition,
            then,
            otherwise,
            ..
        } => condition.sees_nodes() || block_sees_nodes(then) || block_sees_nodes(otherwise),
        Statement::Concurrently { roles, .. } => {
            roles.iter().any(|role| block_sees_nodes(&role.body))
        }
        Statement::Transfer(transfer) => {
            transfer.first.sees_nodes()
                || transfer
                    .end
                    .iter()
                    .chain(&transfer.stride)
                    .any(Expr::sees_nodes)
                || transfer.from.sees_nodes()
                || transfer.to.sees_nodes()
        }
    })
}

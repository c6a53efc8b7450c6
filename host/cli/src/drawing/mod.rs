//! Draws one pass of a schedule, as one SVG file that needs nothing else.

mod graph;
mod page;
mod svg;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use roundel::Explanation;

use self::graph::Graph;

/// A ring of 16 ranks takes half of this, and already fills several screens.
const MOST_PRIMITIVES: usize = 1024;

/// Refuses a pass that nobody could read.
pub(crate) fn check_size(primitives: usize) -> Result<()> {
    ensure!(
        primitives <= MOST_PRIMITIVES,
        "--draw shows at most {MOST_PRIMITIVES} primitives, and this pass has {primitives}; draw it on fewer ranks"
    );
    Ok(())
}

pub(crate) fn write(path: &Path, title: &str, explanation: &Explanation) -> Result<()> {
    let (script, peers) = explanation.script();
    check_size(script.primitives())?;
    let svg = svg::draw(title, &Graph::of(script, peers))?;
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

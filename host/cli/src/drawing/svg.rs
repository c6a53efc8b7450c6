//! Writes a placed graph as SVG. Plotters would break each dashed arrow into dozens of elements.

use std::fmt::{self, Write};

use plotters::style::{Color, HSLColor};

use super::graph::{Graph, Way};
use super::page::{HEAD_LEN, LETTER_WIDTH, MARGIN, Page, TILE_HEIGHT};
use crate::chart::COLOURS;

/// The title, the caption and the key.
const HEADER_HEIGHT: usize = 66;
const TITLE_LETTER_WIDTH: usize = 10;
const KEY_LINE_LEN: usize = 32;

impl Way {
    /// Its words in the key, and the attribute that makes its dashes.
    fn style(self) -> (&'static str, &'static str) {
        match self {
            Self::Near => ("within a node", ""),
            Self::Switch => ("through the switch", r#" stroke-dasharray="2 2""#),
            Self::Network => ("over the network", r#" stroke-dasharray="8 4""#),
        }
    }
}

pub(super) fn draw(title: &str, graph: &Graph) -> Result<String, fmt::Error> {
    let page = Page::of(graph, HEADER_HEIGHT);
    let caption = "One pass on channel 0. A step stands to the right of all that it waits for, in the colour of its first chunk.";
    let text_width = (caption.len() * LETTER_WIDTH).max(title.chars().count() * TITLE_LETTER_WIDTH);
    let right = page.right().max(MARGIN + text_width);
    let bottom = page.rows.last().map_or(HEADER_HEIGHT, |row| row.end);
    let (width, height, mut svg) = (right + MARGIN, bottom + MARGIN, String::new());
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="monospace" font-size="11.5">"#
    )?;
    svg += "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n";
    text(&mut svg, [MARGIN, 24], r#" font-size="16""#, title)?;
    text(&mut svg, [MARGIN, 44], "", caption)?;
    key(&mut svg, graph)?;
    lanes(&mut svg, graph, &page, right)?;
    tiles(&mut svg, graph, &page)?;
    arrows(&mut svg, graph, &page)?;
    Ok(svg + "</svg>\n")
}

/// All text goes through here, so that none can become markup.
fn text(svg: &mut String, [x, y]: [usize; 2], attributes: &str, words: &str) -> fmt::Result {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    let words = words.replace('>', "&gt;");
    writeln!(svg, r#"<text x="{x}" y="{y}"{attributes}>{words}</text>"#)
}

/// Where the charts' colours are too few, chunks go round the wheel by the golden angle, so that neighbours differ.
fn colour(chunk: usize, graph: &Graph) -> String {
    let (red, green, blue) = match graph.chunks <= COLOURS.len() {
        true => COLOURS[chunk].rgb(),
        false => HSLColor((0.57 + 0.382 * chunk as f64).fract(), 0.75, 0.4).rgb(),
    };
    format!("#{red:02x}{green:02x}{blue:02x}")
}

fn key(svg: &mut String, graph: &Graph) -> fmt::Result {
    let mut x = MARGIN;
    for way in [Way::Near, Way::Switch, Way::Network] {
        if graph.arrows.iter().any(|arrow| arrow.way == way) {
            let (words, dashes) = way.style();
            writeln!(
                svg,
                r#"<path d="M{x} 58h{KEY_LINE_LEN}" stroke="black" stroke-width="1.5"{dashes}/>"#
            )?;
            x += KEY_LINE_LEN + LETTER_WIDTH;
            text(svg, [x, 62], "", words)?;
            x += (words.len() + 3) * LETTER_WIDTH;
        }
    }
    Ok(())
}

fn lanes(svg: &mut String, graph: &Graph, page: &Page<'_>, right: usize) -> fmt::Result {
    for (index, (lane, row)) in graph.lanes.iter().zip(&page.rows).enumerate() {
        if index == 0 || graph.lanes[index - 1].node != lane.node {
            let name = (lane.node).map_or("network".to_owned(), |node| format!("node {node}"));
            text(
                svg,
                [MARGIN, row.start - 6],
                r#" font-weight="bold""#,
                &name,
            )?;
        }
        let (y, width, height) = (row.start, right - MARGIN, row.len() - 2);
        writeln!(
            svg,
            r##"<rect x="{MARGIN}" y="{}" width="{width}" height="{height}" fill="#f3f3f3"/>"##,
            y + 1
        )?;
        text(svg, [2 * MARGIN, page.level(index) + 4], "", &lane.label)?;
    }
    Ok(())
}

fn tiles(svg: &mut String, graph: &Graph, page: &Page<'_>) -> fmt::Result {
    for tile in &graph.tiles {
        let (span, level) = (page.span(tile), page.level(tile.lane));
        let (x, y, width) = (span.start, level - TILE_HEIGHT / 2, span.len());
        let colour = colour(tile.first_chunk, graph);
        writeln!(
            svg,
            r#"<rect class="step" x="{x}" y="{y}" width="{width}" height="{TILE_HEIGHT}" rx="4" stroke="{colour}" fill="{colour}" fill-opacity="0.16"/>"#
        )?;
        for (line, y) in tile.label.iter().zip([level - 3, level + 11]) {
            text(svg, [x + width / 2, y], r#" text-anchor="middle""#, line)?;
        }
    }
    Ok(())
}

fn arrows(svg: &mut String, graph: &Graph, page: &Page<'_>) -> fmt::Result {
    for (index, arrow) in graph.arrows.iter().enumerate() {
        let (route, (_, dashes)) = (page.route(index), arrow.way.style());
        let points = Vec::from_iter(route.iter().map(|[x, y]| format!("{x},{y}"))).join(" ");
        let (colour, [x, y]) = (colour(graph.tiles[arrow.from].first_chunk, graph), route[0]);
        writeln!(
            svg,
            r#"<polyline class="transfer" points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"{dashes}/>"#
        )?;
        writeln!(
            svg,
            r#"<path d="M{x} {y}v-4l{HEAD_LEN} 4l-{HEAD_LEN} 4z" fill="{colour}"/>"#
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_stays_text() {
        let mut svg = String::new();
        super::text(&mut svg, [1, 2], "", "</text>&lt;").unwrap();
        assert_eq!(svg, "<text x=\"1\" y=\"2\">&lt;/text&gt;&amp;lt;</text>\n");
    }
}

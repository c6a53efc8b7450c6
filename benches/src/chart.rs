//! Draws each collective's ratios against size, in a panel of its own.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::report::{Results, size};

const PANEL: (u32, u32) = (330, 270);
const COLUMNS: usize = 4;
const FONT: &str = "sans-serif";
const COLOURS: [RGBColor; 3] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(crate) fn write(path: &Path, all: &[Results]) -> Result<()> {
    // The last panel is the legend.
    let (columns, rows) = (
        COLUMNS.min(all.len() + 1),
        (all.len() + 1).div_ceil(COLUMNS),
    );
    let whole = SVGBackend::new(path, (PANEL.0 * columns as u32, PANEL.1 * rows as u32));
    let whole = whole.into_drawing_area();
    whole.fill(&WHITE)?;
    let panels = whole.split_evenly((rows, columns));
    for (area, results) in panels.iter().zip(all) {
        panel(area, results)?;
    }
    legend(&panels[all.len()], &all[0])?;
    (whole.present()).with_context(|| format!("cannot write {}", path.display()))
}

/// The sizes are logarithms to base 10, and the ratios to base 2.
fn panel(area: &Area<'_>, results: &Results) -> Result<()> {
    let sizes = Vec::from_iter(
        results
            .points
            .iter()
            .map(|point| (point.bytes as f64).log10()),
    );
    let mut chart = ChartBuilder::on(area)
        .caption(&results.title, (FONT, 17))
        .margin(12)
        .x_label_area_size(24)
        .y_label_area_size(40)
        .build_cartesian_2d(
            sizes[0]..sizes[sizes.len() - 1].max(sizes[0] + 1.0),
            -3.5..3.0,
        )?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 14))
        .x_labels(4)
        .y_labels(7)
        .x_label_formatter(&|x: &f64| size(10_f64.powf(*x).round() as usize))
        .y_label_formatter(&|y: &f64| format!("{}×", y.exp2()))
        .draw()?;
    chart.draw_series(LineSeries::new(sizes.iter().map(|&x| (x, 0.0)), BLACK))?;
    for ((_, times), colour) in results.ours.iter().zip(COLOURS) {
        let ratios = results.ratios(times).into_iter().map(f64::log2);
        let points = sizes.iter().copied().zip(ratios);
        chart.draw_series(LineSeries::new(points, colour.stroke_width(2)))?;
    }
    Ok(())
}

fn legend(area: &Area<'_>, results: &Results) -> Result<()> {
    let names = results.ours.iter().map(|(name, _)| *name).zip(COLOURS);
    let notes = [
        "The best rival's time over ours.",
        "Above 1×, we are faster.",
    ];
    let lines = names.chain(notes.map(|note| (note, BLACK)));
    for ((text, colour), y) in lines.zip((50..).step_by(26)) {
        area.draw(&Text::new(
            text,
            (50, y),
            (FONT, 17).into_font().color(&colour),
        ))?;
    }
    Ok(())
}

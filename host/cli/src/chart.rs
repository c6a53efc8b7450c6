//! Draws time and bus bandwidth against size, as one SVG file that needs nothing else.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plotters::coord::Shift;
use plotters::prelude::*;
use roundel::{Plan, Protocol};

use crate::values::pretty_size;

const PANEL: (u32, u32) = (560, 460);
/// Where the legend's labels begin.
const LEGEND_INDENT: u32 = 48;
/// A generous guess, since the viewer chooses the font.
const LETTER_WIDTH: u32 = 8;
const FONT: &str = "sans-serif";
/// Okabe and Ito's, which the colour-blind can tell apart.
pub(crate) const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// One row of a sweep.
pub(crate) struct Point {
    pub size: usize,
    pub microseconds: f64,
    pub bus_bandwidth: f64,
    pub plan: Option<Plan>,
    pub is_rival: bool,
}

/// An algorithm has a colour, and a protocol a kind of dash.
struct Line<'a> {
    label: String,
    style: ShapeStyle,
    /// The lengths of a dash and a gap.
    dash: Option<(u32, u32)>,
    points: Vec<&'a Point>,
}

fn lines(points: &[Point]) -> Vec<Line<'_>> {
    let (mut lines, mut algorithms) = (Vec::<Line<'_>>::new(), Vec::new());
    for (point, plan) in points
        .iter()
        .filter_map(|point| Some((point, point.plan.filter(|_| point.size > 0)?)))
    {
        let (name, protocol) = (plan.algorithm().name(), plan.protocol());
        let (label, style, dash) = if point.is_rival {
            if !algorithms.contains(&name) {
                algorithms.push(name);
            }
            let colour = COLOURS[algorithms
                .iter()
                .position(|&known| known == name)
                .unwrap_or(0)
                % COLOURS.len()];
            let dash = [(Protocol::Ll, (2, 4)), (Protocol::Ll128, (8, 4))]
                .into_iter()
                .find(|(own, _)| *own == protocol);
            (
                format!("{name} {}", protocol.name()),
                colour.stroke_width(2),
                dash.map(|(_, dash)| dash),
            )
        } else {
            (
                "the planner's choice".into(),
                BLACK.mix(0.18).stroke_width(9),
                None,
            )
        };
        match lines.iter_mut().find(|line| line.label == label) {
            Some(line) => line.points.push(point),
            None => lines.push(Line {
                label,
                style,
                dash,
                points: vec![point],
            }),
        }
    }
    lines
}

fn extent(values: impl Iterator<Item = f64>) -> Range<f64> {
    values.fold(f64::INFINITY..f64::NEG_INFINITY, |range, value| {
        range.start.min(value)..range.end.max(value)
    })
}

pub(crate) fn write(path: &Path, title: &str, points: &[Point]) -> Result<()> {
    let (lines, mut svg) = (lines(points), String::new());
    ensure!(
        !lines.is_empty(),
        "there is nothing to chart: no call needed another rank"
    );
    let height = PANEL.1.max(90 + 22 * lines.len() as u32);
    let longest = lines.iter().map(|line| line.label.len() as u32).max();
    let width = 2 * PANEL.0 + LEGEND_INDENT + LETTER_WIDTH * longest.unwrap_or(0);
    let whole = SVGBackend::with_string(&mut svg, (width, height)).into_drawing_area();
    whole.fill(&WHITE)?;
    let (panels, legend) = whole
        .margin(8, 0, 0, 0)
        .titled(title, (FONT, 20))?
        .split_horizontally(2 * PANEL.0);
    let (left, right) = panels.split_horizontally(PANEL.0);
    panel(&left, &lines, "time", true, |point| {
        point.microseconds.max(1e-3).log10()
    })?;
    panel(&right, &lines, "bus bandwidth (GB/s)", false, |point| {
        point.bus_bandwidth
    })?;
    for (line, y) in lines.iter().zip((24..).step_by(22)) {
        let ends = [(4, y), (40, y)];
        match line.dash {
            None => legend.draw(&PathElement::new(ends, line.style))?,
            Some((dash, gap)) => legend.draw(&plotters::element::DashedPathElement::new(
                ends, dash, gap, line.style,
            ))?,
        }
        legend.draw(&Text::new(
            &*line.label,
            (LEGEND_INDENT as i32, y - 6),
            (FONT, 16),
        ))?;
    }
    whole.present()?;
    drop((whole, panels, legend, left, right));
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

/// Logarithms are drawn on plain axes, with a tick at each whole power.
fn panel(
    area: &Area<'_>,
    lines: &[Line<'_>],
    name: &str,
    is_time: bool,
    value: fn(&Point) -> f64,
) -> Result<()> {
    let (all, across) = (
        || lines.iter().flat_map(|line| &line.points),
        |point: &Point| (point.size as f64).log2(),
    );
    let (xs, ys) = (
        extent(all().map(|point| across(point))),
        extent(all().map(|point| value(point))),
    );
    let xs = xs.start.floor()..xs.end.ceil().max(xs.start.floor() + 1.0);
    let ys = if is_time {
        ys.start.floor()..(ys.end + 0.1).max(ys.start.floor() + 1.0)
    } else {
        0.0..ys.end * 1.05
    };
    let ticks = [
        (xs.end - xs.start) as usize + 1,
        if is_time {
            (ys.end - ys.start) as usize + 1
        } else {
            8
        },
    ];
    let mut chart = ChartBuilder::on(area)
        .margin(18)
        .x_label_area_size(44)
        .y_label_area_size(64)
        .build_cartesian_2d(xs, ys)?;
    let label_y = |&y: &f64| match y as i32 {
        _ if !is_time => format!("{}", (y * 1e6).round() / 1e6),
        _ if y.fract() != 0.0 => String::new(),
        power @ ..3 => format!("{} µs", 10_f64.powi(power)),
        power @ ..6 => format!("{} ms", 10_f64.powi(power - 3)),
        power => format!("{} s", 10_f64.powi(power - 6)),
    };
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 15))
        .x_labels(ticks[0].min(9))
        .y_labels(ticks[1])
        .x_label_formatter(&|x| {
            if x.fract() == 0.0 {
                pretty_size(x.exp2() as usize)
            } else {
                String::new()
            }
        })
        .y_label_formatter(&label_y)
        .x_desc("size")
        .y_desc(name)
        .draw()?;
    for line in lines {
        let points = Vec::from_iter(
            line.points
                .iter()
                .map(|point| (across(point), value(point))),
        );
        match (line.dash, &points[..]) {
            (_, &[only]) => chart.draw_series([Circle::new(only, 4, line.style)])?,
            (None, _) => chart.draw_series(LineSeries::new(points, line.style))?,
            (Some((dash, gap)), _) => {
                chart.draw_series(DashedLineSeries::new(points, dash, gap, line.style))?
            }
        };
    }
    Ok(())
}

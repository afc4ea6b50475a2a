//! Drawing a chart as SVG. Every label but the ticks is in a legend below the plot, where nothing
//! can overlap it.

pub mod axis;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::document::one_line;
use axis::{Axis, Scale, Unit};

const WIDTH: i32 = 560;
const PLOT_HEIGHT: i32 = 350;
const LEGEND_ROW: i32 = 22;
/// What fits a row of the legend, counting a wide character as two.
const LEGEND_CHARACTERS: usize = 56;
const TITLE_CHARACTERS: usize = 80;
// report.html restyles these three for dark mode.
const INK: RGBColor = RGBColor(0x22, 0x22, 0x22);
const RULE: RGBColor = RGBColor(0xDD, 0xDD, 0xDD);
const PAPER: RGBColor = WHITE;
/// Okabe and Ito's colours, which the colour-blind can tell apart. Shapes differ as well.
const PALETTE: [u32; 7] = [0xD55E00, 0x0072B2, 0x009E73, 0xCC79A7, 0xE69F00, 0x56B4E9, 0x888888];
/// The index of the colour for what has no name.
pub const GREY: usize = 6;
const SHAPES: [&[Pixel]; 5] = [
    &[(-4, -2), (-2, -4), (2, -4), (4, -2), (4, 2), (2, 4), (-2, 4), (-4, 2)],
    &[(-4, -4), (4, -4), (4, 4), (-4, 4)],
    &[(0, -6), (5, 4), (-5, 4)],
    &[(0, -6), (5, 0), (0, 6), (-5, 0)],
    &[(0, 6), (5, -4), (-5, -4)],
];

type Pixel = (i32, i32);
type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

#[derive(Clone, Copy)]
pub struct Point {
    pub x: f64,
    pub y: f64,
    /// The lowest and highest sample.
    pub range: (f64, f64),
}

impl Point {
    pub fn at(x: f64, y: f64) -> Self {
        Self { x, y, range: (y, y) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// A solid line with filled marks.
    Measured,
    /// A dashed line with hollow marks.
    Predicted,
    /// A solid line alone.
    Trace,
    /// Filled between the ends of each point's range.
    Area,
    /// Hollow marks alone, of this shape.
    Events(usize),
    /// A level across the plot, with dashes of this length.
    Level(i32),
}

pub struct Series {
    /// Empty for a series that the legend leaves out.
    pub label: String,
    /// An arm's index, or `None` for the colour of the text.
    pub colour: Option<usize>,
    pub style: Style,
    pub points: Vec<Point>,
}

pub struct Chart {
    pub file: String,
    pub title: String,
    pub x_label: String,
    pub y_unit: Unit,
    pub scale: Scale,
    pub series: Vec<Series>,
}

impl Chart {
    pub fn label_synthetic(&mut self, synthetic: bool) {
        if synthetic {
            self.title += " (synthetic weights)";
        }
    }

    pub fn has_data(&self) -> bool {
        self.series
            .iter()
            .any(|series| !matches!(series.style, Style::Level(_)) && !series.points.is_empty())
    }

    pub fn svg(&self) -> Result<String> {
        let legend: Vec<_> = self.series.iter().filter(|series| !series.label.is_empty()).collect();
        let (mut svg, height) = (String::new(), PLOT_HEIGHT + LEGEND_ROW * legend.len() as i32 + 8);
        {
            let canvas = SVGBackend::with_string(&mut svg, (WIDTH as u32, height as u32))
                .into_drawing_area();
            canvas.fill(&PAPER)?;
            let title = shortened_to(&self.title, TITLE_CHARACTERS);
            text(&canvas, &title, (12, 18), if self.title.len() > 56 { 15 } else { 19 })?;
            self.draw_plot(&canvas)?;
            for (y, series) in
                (PLOT_HEIGHT + LEGEND_ROW / 2..).step_by(LEGEND_ROW as usize).zip(legend)
            {
                let key: &[Pixel] = match series.style {
                    Style::Area => &[(14, y - 6), (50, y - 6), (50, y + 6), (14, y + 6)],
                    _ => &[(14, y), (50, y)],
                };
                series.draw(&canvas, key, &[(32, y)])?;
                text(&canvas, &shortened(&series.label), (60, y), 17)?;
            }
            canvas.present()?;
        }
        Ok(svg)
    }

    fn axes(&self) -> (Axis, Axis) {
        let points = |wanted: fn(Style) -> bool| {
            self.series.iter().filter(move |it| wanted(it.style)).flat_map(|it| &it.points)
        };
        let extent = |values: &mut dyn Iterator<Item = f64>| {
            values.fold((f64::MAX, 0.0), |(low, high), it| (it.min(low), it.max(high)))
        };
        let (left, right) =
            extent(&mut points(|style| !matches!(style, Style::Level(_))).map(|point| point.x));
        let (low, high) =
            extent(&mut points(|_| true).flat_map(|point| [point.range.0, point.range.1]));
        (
            Axis::new(self.scale, Unit::Number, left, right),
            Axis::new(self.scale, self.y_unit, low, high),
        )
    }

    fn draw_plot(&self, canvas: &Canvas) -> Result<()> {
        let (x, y) = self.axes();
        let mut plot = ChartBuilder::on(&canvas.split_vertically(PLOT_HEIGHT).0)
            .margin_top(44)
            .margin_right(34)
            .margin_bottom(6)
            .x_label_area_size(46)
            .y_label_area_size(84)
            .build_cartesian_2d(x.clone(), y.clone())?;
        plot.configure_mesh()
            .bold_line_style(RULE)
            .axis_style(INK)
            .label_style(("sans-serif", 17, &INK))
            .x_label_formatter(&|value| x.label(*value))
            .y_label_formatter(&|value| y.label(*value))
            .x_desc(shortened(&one_line(&self.x_label)))
            .draw()?;
        let pixel = |x: f64, y: f64| plot.backend_coord(&(x, y));
        for series in &self.series {
            let shown = &series.points;
            let mut marks: Vec<_> = shown.iter().map(|point| pixel(point.x, point.y)).collect();
            let mut line = marks.clone();
            if let (Style::Level(_), Some(level)) = (series.style, shown.first()) {
                line = vec![pixel(x.range.start, level.y), pixel(x.range.end, level.y)];
            }
            if series.style == Style::Area {
                line.extend(shown.iter().rev().map(|point| pixel(point.x, point.range.0)));
            }
            let has_whisker =
                |point: &&Point| point.range.0 < point.range.1 && series.style != Style::Area;
            for point in shown.iter().filter(has_whisker) {
                let ((x, low), (_, high)) =
                    (pixel(point.x, point.range.0), pixel(point.x, point.range.1));
                let whisker =
                    [(x - 6, low), (x + 6, low), (x, low), (x, high), (x - 6, high), (x + 6, high)];
                canvas.draw(&PathElement::new(whisker, series.ink()))?;
            }
            // Many marks would hide their own line.
            marks = marks.iter().step_by(marks.len().div_ceil(30).max(1)).copied().collect();
            series.draw(canvas, &line, &marks)?;
        }
        Ok(())
    }
}

impl Series {
    /// A row of the legend with nothing to draw.
    pub fn key(label: &str, style: Style) -> Self {
        Self { label: label.into(), colour: None, style, points: Vec::new() }
    }

    pub fn level(label: String, dash: i32, y: f64) -> Self {
        Self { label, colour: None, style: Style::Level(dash), points: vec![Point::at(0.0, y)] }
    }

    fn ink(&self) -> RGBColor {
        let bytes = self.colour.map(|index| PALETTE[index % PALETTE.len()].to_be_bytes());
        bytes.map_or(INK, |[_, red, green, blue]| RGBColor(red, green, blue))
    }

    fn draw(&self, canvas: &Canvas, line: &[Pixel], marks: &[Pixel]) -> Result<()> {
        let (ink, line) = (self.ink(), line.to_vec());
        match self.style {
            Style::Measured | Style::Trace => {
                canvas.draw(&PathElement::new(line, ink.stroke_width(2)))?
            }
            Style::Predicted => {
                canvas.draw(&plotters::element::DashedPathElement::new(line, 5, 5, ink))?
            }
            Style::Level(dash) => {
                canvas.draw(&plotters::element::DashedPathElement::new(line, dash, 4, ink))?
            }
            Style::Area => canvas.draw(&Polygon::new(line, ink))?,
            Style::Events(_) => {}
        }
        let (shape, fill) = match self.style {
            Style::Measured => (self.colour.unwrap_or(0), ink),
            Style::Predicted => (self.colour.unwrap_or(0), PAPER),
            Style::Events(shape) => (shape, PAPER),
            Style::Trace | Style::Area | Style::Level(_) => return Ok(()),
        };
        for (x, y) in marks {
            let corners = SHAPES[shape % SHAPES.len()];
            let outline: Vec<_> =
                corners.iter().chain(&corners[..1]).map(|(dx, dy)| (x + dx, y + dy)).collect();
            canvas.draw(&Polygon::new(outline.clone(), fill))?;
            canvas.draw(&PathElement::new(outline, ink))?;
        }
        Ok(())
    }
}

fn text(canvas: &Canvas, text: &str, at: Pixel, size: u32) -> Result<()> {
    let style =
        ("sans-serif", size).into_font().color(&INK).pos(Pos::new(HPos::Left, VPos::Center));
    Ok(canvas.draw_text(&one_line(text), &style, at)?)
}

/// Cut in the middle, since the names of two arms often differ only at their ends.
fn shortened(label: &str) -> String {
    shortened_to(label, LEGEND_CHARACTERS)
}

fn shortened_to(label: &str, most: usize) -> String {
    let width = |c: char| {
        if c.is_ascii() && !c.is_ascii_uppercase() && !"mw@%".contains(c) { 1 } else { 2 }
    };
    if label.chars().map(width).sum::<usize>() <= most {
        return label.into();
    }
    let half = |characters: &mut dyn Iterator<Item = char>| -> Vec<char> {
        let mut used = 0;
        characters
            .take_while(|&c| {
                used += width(c);
                used < most / 2
            })
            .collect()
    };
    let (start, end) = (half(&mut label.chars()), half(&mut label.chars().rev()));
    start.into_iter().chain(['…']).chain(end.into_iter().rev()).collect()
}

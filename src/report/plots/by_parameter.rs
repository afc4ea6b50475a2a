//! Memory and speed against each parameter that is a number.

use std::collections::BTreeSet;

use super::{Plots, chart_of, point};
use crate::analysis::cells::Cell;
use crate::analysis::figures::{DEVICE_PEAK, Figure, PREFILL_SPEED, PROCESS_PEAK};
use crate::archive::key;
use crate::report::chart::{Chart, Series, Style};
use crate::util::units;

impl Plots<'_> {
    pub(super) fn parameters(&self) -> Vec<Chart> {
        let names: BTreeSet<_> =
            self.manifest.plan.arms.iter().flat_map(|arm| arm.parameters.keys()).collect();
        let mut charts = Vec::new();
        for name in names {
            for (figure, stem) in
                [(&PROCESS_PEAK, "peak"), (&DEVICE_PEAK, "device-peak"), (&PREFILL_SPEED, "speed")]
            {
                charts.extend(self.against(name, figure, stem));
            }
        }
        charts
    }

    /// At the longest length where the most cells were measured, with a line for each setting of
    /// the other parameters.
    fn against(&self, name: &str, figure: &Figure, stem: &str) -> Option<Chart> {
        let value =
            |cell: &Cell| cell.key.parameters.get(name)?.as_f64().filter(|value| *value >= 0.0);
        let is_shown = |cell: &&Cell| value(cell).is_some() && cell.figure(figure).is_some();
        let rows = self.summary.cells.chunk_by(|a, b| a.case == b.case);
        let row = rows.max_by_key(|row| row.iter().filter(is_shown).count())?;
        let mut lines: Vec<Series> = Vec::new();
        for cell in row.iter().filter(is_shown) {
            let mut others = cell.key.parameters.clone();
            others.remove(name);
            let (label, point) =
                (key::arm_label(&cell.key.arm, &others), point(value(cell)?, cell.figure(figure)?));
            match lines.iter_mut().find(|line| line.label == label) {
                Some(line) => line.points.push(point),
                None => lines.push(Series {
                    label,
                    colour: Some(lines.len()),
                    style: Style::Measured,
                    points: vec![point],
                }),
            }
        }
        lines.iter_mut().for_each(|line| line.points.sort_by(|a, b| a.x.total_cmp(&b.x)));
        let mut chart =
            chart_of(figure, &format!("{stem}-by-{}.svg", crate::archive::slug(name, 40)), lines);
        chart.title += &format!(" at {}", units::tokens(row[0].key.tokens));
        chart.x_label = name.into();
        Some(chart)
    }
}

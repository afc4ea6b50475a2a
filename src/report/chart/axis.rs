//! Axes with round ticks, linear or logarithmic.

use std::ops::Range;

use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint, Ranged};

use crate::util::units;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Linear,
    Log,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Number,
    Bytes,
}

#[derive(Clone)]
pub struct Axis {
    scale: Scale,
    unit: Unit,
    ticks: Vec<f64>,
    pub range: Range<f64>,
}

impl Axis {
    /// A linear axis starts at zero, and a logarithmic one at the power of two below `least`.
    pub fn new(scale: Scale, unit: Unit, least: f64, most: f64) -> Self {
        let most = most.clamp(1e-3, 1e30);
        if scale == Scale::Log {
            let powers = std::iter::successors(Some(1.0f64), |power| Some(power * 2.0));
            let first = powers
                .clone()
                .take_while(|&power| power * 1.05 <= least.min(most))
                .last()
                .unwrap_or(1.0);
            let powers: Vec<_> = powers
                .skip_while(|&power| power < first)
                .take_while(|&power| power <= 2.1 * most.max(first))
                .collect();
            let range = first..powers.last().copied().unwrap_or(2.0 * first);
            let ticks = powers.iter().step_by(powers.len().div_ceil(6)).copied().collect();
            return Self { scale, unit, ticks, range };
        }
        let base = if unit == Unit::Bytes { units::unit_for(most).0 } else { 1.0 };
        let decades = std::iter::successors(Some(base / 1000.0), |decade| Some(decade * 10.0));
        let mut steps = decades.flat_map(|decade| [decade, 2.0 * decade, 5.0 * decade]);
        let step = steps.find(|step| step * 6.0 >= most).unwrap_or(most);
        let range = 0.0..1.06 * most;
        let ticks =
            (0..8).map(|index| f64::from(index) * step).filter(|tick| *tick <= range.end).collect();
        Self { scale, unit, ticks, range }
    }

    pub fn label(&self, value: f64) -> String {
        let plain = |number: f64| {
            format!("{number:.3}").trim_end_matches('0').trim_end_matches('.').to_owned()
        };
        match self.unit {
            _ if value == 0.0 => "0".into(),
            Unit::Number if value >= 1e6 => format!("{}M", plain((value / 1e4).round() / 100.0)),
            Unit::Number if value >= 1e3 => units::count(value.round() as usize),
            Unit::Number => plain(value),
            Unit::Bytes => {
                let (size, name) = units::unit_for(if self.scale == Scale::Log {
                    value
                } else {
                    self.range.end / 1.06
                });
                format!("{} {name}", plain(value / size))
            }
        }
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (first, last): (i32, i32)) -> i32 {
        let place = |value: f64| {
            if self.scale == Scale::Log { value.max(self.range.start).log2() } else { value }
        };
        let share = (place(*value) - place(self.range.start))
            / (place(self.range.end) - place(self.range.start));
        // The nudge keeps a last-bit difference between two maths libraries from moving a pixel.
        first + (share.clamp(0.0, 1.0) * f64::from(last - first) + 1e-6).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

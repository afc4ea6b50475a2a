//! The median and the range of a cell's samples, and the odd one among them.

use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::figures::Unit;
use crate::util::law::LEAST_NOISE;

/// A sample is odd if it lies this many times farther from the others than they lie apart.
pub const ODD_DISTANCE: f64 = 5.0;

#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    pub unit: Unit,
    /// The range without an odd sample.
    steady_range: f64,
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Spread::of(values, Unit::Seconds).map(|spread| spread.median)
}

/// Of values in rising order.
pub fn range(values: &[f64]) -> f64 {
    values.last().zip(values.first()).map_or(0.0, |(highest, lowest)| highest - lowest)
}

/// Samples in bytes, in rising order but for an odd one, and that one. It takes three to tell.
pub fn odd_one(values: &[f64]) -> (Vec<f64>, Option<f64>) {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let [lowest, _, .., highest] = sorted[..] else { return (sorted, None) };
    let ends = [(highest, &sorted[..sorted.len() - 1]), (lowest, &sorted[1..])];
    let is_odd = |(end, rest): &(f64, &[f64])| {
        rest.iter().all(|value| (value - end).abs() > (ODD_DISTANCE * range(rest)).max(LEAST_NOISE))
    };
    ends.into_iter()
        .find(is_odd)
        .map_or((sorted.clone(), None), |(end, rest)| (rest.into(), Some(end)))
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>, unit: Unit) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (&min, &max, count) = (values.first()?, values.last()?, values.len());
        let middle = (values[(count - 1) / 2] + values[count / 2]) / 2.0;
        let median = if unit.is_whole() { middle.floor() } else { middle };
        Some(Self { median, min, max, unit, steady_range: range(&odd_one(&values).0) })
    }

    /// How far a median of bytes may move for no reason: the range but for an odd sample, and at least 2 MiB.
    pub fn noise(&self) -> f64 {
        self.steady_range.max(LEAST_NOISE)
    }

    pub fn show(&self) -> String {
        self.unit.show(self.median)
    }
}

impl Serialize for Spread {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("Spread", 3)?;
        for (name, value) in [("median", self.median), ("min", self.min), ("max", self.max)] {
            if self.unit.is_whole() {
                fields.serialize_field(name, &(value as u64))?;
            } else {
                fields.serialize_field(name, &value)?;
            }
        }
        fields.end()
    }
}

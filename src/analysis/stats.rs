//! The median and the range of a cell's samples.

use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::figures::Unit;
use crate::law::LEAST_NOISE;

#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
    pub unit: Unit,
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Spread::of(values, Unit::Seconds).map(|spread| spread.median)
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>, unit: Unit) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (&min, &max, count) = (values.first()?, values.last()?, values.len());
        let middle = (values[(count - 1) / 2] + values[count / 2]) / 2.0;
        Some(Self { median: if unit.is_whole() { middle.floor() } else { middle }, min, max, unit })
    }

    /// How far a median of bytes may move for no reason: the range, and at least 2 MiB.
    pub fn noise(&self) -> f64 {
        (self.max - self.min).max(LEAST_NOISE)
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

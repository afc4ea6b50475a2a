//! Medians and growth laws.

use serde::Serialize;

use crate::units::MIB;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Spread<T> {
    pub median: T,
    pub min: T,
    pub max: T,
}

impl Spread<f64> {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        let (&min, &max, count) = (values.first()?, values.last()?, values.len());
        Some(Self { median: (values[(count - 1) / 2] + values[count / 2]) / 2.0, min, max })
    }
}

impl Spread<u64> {
    pub fn of_bytes(values: impl IntoIterator<Item = u64>) -> Option<Self> {
        let Spread { median, min, max } = Spread::of(values.into_iter().map(|bytes| bytes as f64))?;
        Some(Self { median: median as u64, min: min as u64, max: max as u64 })
    }

    /// How far a median may move for no reason: the range, and at least 2 MiB.
    pub fn noise(&self) -> f64 {
        (self.max - self.min).max(2 * MIB) as f64
    }
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Flat,
    Linear,
    Quadratic,
    TooFewPoints,
}

impl Class {
    pub fn name(self) -> &'static str {
        match self {
            Self::Flat => "flat",
            Self::Linear => "linear",
            Self::Quadratic => "quadratic",
            Self::TooFewPoints => "too few points to say",
        }
    }
}

/// bytes = a + b·L + c·L², by least squares. Terms that the class does not need are zero.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Law {
    pub a: f64,
    pub b: f64,
    pub c: f64,
}

/// Quadratic where the curve leaves its chord by four times `noise` and c·L² makes a quarter of
/// the growth up to the longest length; flat where the line rises by no more than `noise`.
pub fn fit(points: &[(f64, f64)], noise: f64) -> (Class, Option<Law>) {
    let mut lengths: Vec<_> = points.iter().map(|point| point.0).collect();
    lengths.sort_by(f64::total_cmp);
    lengths.dedup();
    let [shortest, _, .., longest] = lengths[..] else { return (Class::TooFewPoints, None) };

    // Polynomials that are orthogonal over these lengths need no system of equations.
    let sum = |term: &dyn Fn(f64, f64) -> f64| points.iter().map(|&(x, y)| term(x, y)).sum::<f64>();
    let (count, span) = (points.len() as f64, longest - shortest);
    let centre = sum(&|x, _| x) / count;
    let squares = sum(&|x, _| (x - centre) * (x - centre));
    let (skew, variance) =
        (sum(&|x, _| x * (x - centre) * (x - centre)) / squares, squares / count);
    let second = |x: f64| (x - skew) * (x - centre) - variance;
    let (mean, slope) = (sum(&|_, y| y) / count, sum(&|x, y| (x - centre) * y) / squares);
    let c = sum(&|x, y| second(x) * y) / sum(&|x, _| second(x) * second(x));

    let line = Law { a: mean - slope * centre, b: slope, c: 0.0 };
    let parabola = Law { a: line.a + c * second(0.0), b: slope - c * (skew + centre), c };
    if c * span * span / 4.0 > 4.0 * noise && c * longest > 0.25 * (parabola.b + c * longest) {
        (Class::Quadratic, Some(parabola))
    } else {
        (if slope * span > noise { Class::Linear } else { Class::Flat }, Some(line))
    }
}

#[test]
fn the_published_rows_are_quadratic_and_linear() {
    // GiB, from lablup/mlxcel pull request 2290.
    let row = |peaks: &[f64]| {
        let points = [1519.0, 3019.0, 4519.0, 6019.0, 8019.0].into_iter().zip(peaks);
        fit(
            &points.map(|(tokens, gib)| (tokens, gib * (1u64 << 30) as f64)).collect::<Vec<_>>(),
            (2 * MIB) as f64,
        )
    };
    let (class, law) = row(&[20.9, 31.4, 48.5, 72.2]);
    let buffers = law.unwrap().c / (64.0 * 4.0);
    assert_eq!(class, Class::Quadratic);
    assert!((buffers / 6.2 - 1.0).abs() < 0.05, "{buffers}");
    assert_eq!(row(&[17.6, 18.0, 18.4, 18.7, 19.3]).0, Class::Linear);
    assert_eq!(row(&[17.6, 17.6, 17.6]).0, Class::Flat);
    assert_eq!(row(&[17.6, 31.4]).0, Class::TooFewPoints);
}

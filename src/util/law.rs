//! Least-squares lines and parabolas, of bytes against a prompt's length.

use crate::util::units::MIB;

/// How far a figure in bytes may always move for no reason.
pub const LEAST_NOISE: f64 = (2 * MIB) as f64;

/// bytes = a + b·L + c·L²
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Law {
    pub a: f64,
    pub b: f64,
    pub c: f64,
}

/// A length and the bytes there.
pub type Point = (f64, f64);

impl Law {
    /// `points` must have two different lengths.
    pub fn line(points: &[Point]) -> Self {
        let (count, centre) = (points.len() as f64, centre(points));
        let squares = sum(points, |x, _| (x - centre) * (x - centre));
        let slope = sum(points, |x, y| (x - centre) * y) / squares;
        Self { a: sum(points, |_, y| y) / count - slope * centre, b: slope, c: 0.0 }
    }

    /// `points` must have three different lengths.
    pub fn parabola(points: &[Point]) -> Self {
        // Polynomials that are orthogonal over these lengths need no system of equations.
        let (line, centre) = (Self::line(points), centre(points));
        let squares = sum(points, |x, _| (x - centre) * (x - centre));
        let skew = sum(points, |x, _| x * (x - centre) * (x - centre)) / squares;
        let second = |x: f64| (x - skew) * (x - centre) - squares / points.len() as f64;
        let c = sum(points, |x, y| second(x) * y) / sum(points, |x, _| second(x) * second(x));
        Self { a: line.a + c * second(0.0), b: line.b - c * (skew + centre), c }
    }

    pub fn at(&self, length: f64) -> f64 {
        self.a + length * (self.b + length * self.c)
    }

    pub fn largest_miss(&self, points: &[Point]) -> f64 {
        points.iter().map(|&(x, y)| (y - self.at(x)).abs()).fold(0.0, f64::max)
    }

    /// The length at which it rises through `bytes`, if it ever does.
    pub fn reaches(&self, bytes: f64) -> Option<f64> {
        let room = bytes - self.a;
        let length = 2.0 * room / (self.b + (self.b * self.b + 4.0 * self.c * room).sqrt());
        (length.is_finite() && length > 0.0).then_some(length)
    }
}

fn sum(points: &[Point], term: impl Fn(f64, f64) -> f64) -> f64 {
    points.iter().map(|&(x, y)| term(x, y)).sum()
}

fn centre(points: &[Point]) -> f64 {
    sum(points, |x, _| x) / points.len() as f64
}

//! A best guess with its bounds.

use std::ops::{Add, AddAssign, Mul};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Span {
    pub low: f64,
    pub mid: f64,
    pub high: f64,
}

impl Span {
    pub const fn new(low: f64, mid: f64, high: f64) -> Self {
        Self { low, mid, high }
    }

    pub const fn exactly(value: f64) -> Self {
        Self::new(value, value, value)
    }

    pub fn map(self, each: impl Fn(f64) -> f64) -> Self {
        Self::new(each(self.low), each(self.mid), each(self.high))
    }

    /// Combines low with low, mid with mid and high with high.
    pub fn zip(self, other: Self, each: impl Fn(f64, f64) -> f64) -> Self {
        Self::new(
            each(self.low, other.low),
            each(self.mid, other.mid),
            each(self.high, other.high),
        )
    }

    /// Stretches the bounds, where needed, to hold the guess.
    pub fn ordered(self) -> Self {
        Self::new(self.low.min(self.mid), self.mid, self.high.max(self.mid))
    }
}

impl Add for Span {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.zip(other, |a, b| a + b)
    }
}

impl AddAssign for Span {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Mul<f64> for Span {
    type Output = Self;
    fn mul(self, factor: f64) -> Self {
        self.map(|value| value * factor)
    }
}

//! A figure together with how it was obtained, or the reason that there is none.

use super::reason::Reason;

/// Ordered from best to worst, so a figure made of several takes their `max`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Quality {
    #[default]
    Exact,
    /// A hardware counter ran for part of the interval.
    Scaled,
    /// Worked out from the probe's windows.
    Sampled,
    /// Some events are not counted at all: a lower bound.
    Partial,
}

impl Quality {
    /// The word used in JSON's `inexact`.
    pub fn label(self) -> Option<&'static str> {
        match self {
            Self::Exact => None,
            Self::Scaled => Some("scaled"),
            Self::Sampled => Some("sampled"),
            Self::Partial => Some("partial"),
        }
    }

    /// The sign put before such a figure in text.
    pub fn mark(self) -> &'static str {
        match self {
            Self::Exact => "",
            Self::Scaled | Self::Sampled => "~",
            Self::Partial => ">",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Measured {
    pub value: f64,
    pub quality: Quality,
}

pub type Value = Result<Measured, Reason>;

pub fn exact(value: f64) -> Value {
    measured(value, Quality::Exact)
}

pub fn measured(value: f64, quality: Quality) -> Value {
    Ok(Measured { value, quality })
}

pub fn number(value: &Value) -> Option<f64> {
    value.as_ref().ok().map(|measured| measured.value)
}

/// Adds two figures. A sum with a part missing is partial, so that it can't pass for the whole.
pub fn add(left: &Value, right: &Value) -> Value {
    match (left, right) {
        (Ok(a), Ok(b)) => measured(a.value + b.value, a.quality.max(b.quality)),
        (Ok(only), Err(_)) | (Err(_), Ok(only)) => measured(only.value, Quality::Partial),
        (Err(reason), Err(_)) => Err(reason.clone()),
    }
}

/// Adds counts of which some may be unknown. `None` if all are.
pub fn add_counts(left: Option<u64>, right: Option<u64>) -> Option<u64> {
    match (left, right) {
        (Some(a), Some(b)) => Some(a.saturating_add(b)),
        _ => left.or(right),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_with_a_missing_part_is_partial() {
        let missing: Value = Err(Reason::NotCounted);
        assert_eq!(add(&exact(2.0), &missing), measured(2.0, Quality::Partial));
        assert_eq!(add(&missing, &missing), missing);
        assert_eq!(
            add(&exact(2.0), &measured(1.0, Quality::Sampled)),
            measured(3.0, Quality::Sampled)
        );
    }
}

//! The hot spots of two recordings, side by side. Pids and addresses change from one run to the
//! next, so a spot goes by its process's name, its syscall and its calling function.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::stacks::{By, Capture};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub process: Arc<str>,
    pub syscall: String,
    pub function: String,
}

#[derive(Default)]
struct Sums {
    calls: f64,
    calls_by_target: BTreeMap<String, f64>,
}

/// All the captures of one recording.
#[derive(Default)]
pub struct Totals {
    captured_s: f64,
    places: BTreeMap<Place, Sums>,
}

impl Totals {
    pub fn add(&mut self, capture: &Capture) {
        if capture.by != By::Syscalls {
            return;
        }
        self.captured_s += capture.duration_s;
        for site in &capture.sites {
            let place = Place {
                process: site.name.clone(),
                syscall: site
                    .syscall
                    .map(|id| id.name().into_owned())
                    .unwrap_or_default(),
                function: site.caller_name().unwrap_or_default().into(),
            };
            let sums = self.places.entry(place).or_default();
            let calls = site.per_s * capture.duration_s;
            sums.calls += calls;
            for target in &site.targets {
                let of_target = sums.calls_by_target.entry(target.name.clone()).or_default();
                *of_target += calls * target.share_pct / 100.0;
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.captured_s <= 0.0
    }

    fn per_s(&self, place: &Place) -> Option<f64> {
        Some(self.places.get(place)?.calls / self.captured_s)
    }

    /// The target of most of a place's calls, if there is one.
    fn main_target(&self, place: &Place) -> Option<String> {
        let sums = self.places.get(place)?;
        let mut targets = sums.calls_by_target.iter();
        let (name, _) = targets.find(|(_, calls)| **calls > sums.calls / 2.0)?;
        Some(name.clone())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub place: Place,
    pub target: Option<String>,
    /// `None` where no sample met it, which is not quite zero.
    pub before_per_s: Option<f64>,
    pub after_per_s: Option<f64>,
}

impl Change {
    pub fn gain_per_s(&self) -> f64 {
        self.after_per_s.unwrap_or(0.0) - self.before_per_s.unwrap_or(0.0)
    }
}

/// The largest change first.
pub fn compare(before: &Totals, after: &Totals) -> Vec<Change> {
    let only_before = before
        .places
        .keys()
        .filter(|it| !after.places.contains_key(it));
    let mut changes = Vec::new();
    for place in after.places.keys().chain(only_before) {
        changes.push(Change {
            place: place.clone(),
            target: after
                .main_target(place)
                .or_else(|| before.main_target(place)),
            before_per_s: before.per_s(place),
            after_per_s: after.per_s(place),
        });
    }
    changes.sort_by(|a, b| b.gain_per_s().abs().total_cmp(&a.gain_per_s().abs()));
    changes
}

//! One line for each stack, outermost frame first, as flame graph tools take them.

use std::collections::BTreeMap;

use crate::analysis::hotspots::{Hotspots, flame};
use crate::model::stacks::By;
use crate::text::human::printable;

/// A line's number is its events over the whole capture; by CPU time, its microseconds.
pub fn folded(hotspots: &Hotspots) -> String {
    let capture = &hotspots.capture;
    let units = if capture.by == By::Cpu { 1e6 } else { 1.0 };
    let mut lines: BTreeMap<String, f64> = BTreeMap::new();
    for spot in &hotspots.spots {
        let mut names = Vec::new();
        for (name, _) in flame::path(&spot.site) {
            // A semicolon would start a new frame.
            names.push(printable(&name).replace(';', ":"));
        }
        *lines.entry(names.join(";")).or_default() += spot.site.per_s * capture.duration_s * units;
    }
    let mut text = String::new();
    for (stack, events) in lines {
        text += &format!("{stack} {events:.0}\n");
    }
    text
}

//! The hot spots of two recordings, side by side.

use serde_json::{Value as Json, json};

use super::words::{keep_end, keep_start};
use crate::analysis::hotspots::comparison::Change;
use crate::output::json::rounded;
use crate::text::human::{count, printable};

const LISTED_IN_TEXT: usize = 10;
const LISTED_IN_JSON: usize = 200;

pub fn comparison_text(changes: &[Change]) -> String {
    let mut text = String::from("\nHot spots, in calls a second; - is no sample\n");
    text += &line(["BEFORE", "AFTER", "COMMAND", "SYSCALL", "FROM", "ON"]);
    for change in changes.iter().take(LISTED_IN_TEXT) {
        let place = &change.place;
        text += &line([
            &change.before_per_s.map_or("-".into(), count),
            &change.after_per_s.map_or("-".into(), count),
            &keep_start(&printable(&place.process), 12),
            &keep_start(&printable(&place.syscall), 13),
            &keep_start(&printable(&place.function), 22),
            &keep_end(&printable(change.target.as_deref().unwrap_or_default()), 32),
        ]);
    }
    text
}

fn line([before, after, process, syscall, function, target]: [&str; 6]) -> String {
    let line = format!("{before:>7} {after:>6}  {process:12} {syscall:13} {function:22} {target}");
    format!("{}\n", line.trim_end())
}

pub fn comparison_json(changes: &[Change]) -> Json {
    let item = |change: &Change| {
        json!({
            "name": change.place.process,
            "syscall": change.place.syscall,
            "caller": change.place.function,
            "target": change.target,
            "before_per_s": change.before_per_s.map(rounded),
            "after_per_s": change.after_per_s.map(rounded),
        })
    };
    changes.iter().take(LISTED_IN_JSON).map(item).collect()
}

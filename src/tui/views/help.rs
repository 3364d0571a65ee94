//! The keys, the marks, and what each column means.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::scrolled;
use crate::output::columns;
use crate::output::table::labelled;
use crate::tui::app::App;
use crate::tui::keys::KEYS;

const MARKS: [(&str, &str); 5] = [
    (
        "-",
        "not measured; the CPUs and Host views say why, and the cure",
    ),
    (
        "~",
        "sampled in windows, or scaled from a counter that took turns",
    ),
    (">", "partial: the true figure is at least this"),
    ("idle", "too little busy time to give a share of it"),
    (
        "duty, cost",
        "the time that syscalls were counted; what that took of the CPU that paid most",
    ),
];

pub fn draw(app: &mut App, area: Rect, buffer: &mut Buffer) {
    let column_help: Vec<(&str, &str)> = columns::all()
        .map(|column| (column.title, column.help))
        .collect();
    let mut lines = Vec::new();
    for (title, entries) in [("Keys", KEYS), ("Marks", &MARKS), ("Columns", &column_help)] {
        lines.push(Line::from(format!(" {title}")).bold().cyan());
        let wrapped = entries.iter().flat_map(|(label, text)| {
            labelled(&format!("  {label}"), 18, text, usize::from(area.width) - 1)
        });
        lines.extend(wrapped.map(Line::from));
    }
    scrolled(app, lines, area, buffer);
}

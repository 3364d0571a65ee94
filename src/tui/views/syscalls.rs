//! The list of syscalls, and the callers of one.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use super::table;
use crate::analysis::report::Report;
use crate::tui::app::App;

pub fn draw(
    app: &mut App,
    report: &Report,
    opened: Option<&str>,
    mut area: Rect,
    buffer: &mut Buffer,
) {
    let rows = app.listing().rows(report);
    let caption = match opened {
        Some(name) => format!("Processes that call {name}: {}", rows.len()),
        None => format!("Syscalls made: {}. Enter shows who calls one.", rows.len()),
    };
    table::caption(app, caption, &mut area, buffer);
    table::listing(app, report, &rows, None, area, buffer);
}

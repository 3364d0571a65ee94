//! A flame graph that hangs from the top: callers above, and what they call below.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style};
use unicode_width::UnicodeWidthStr;

use crate::analysis::hotspots::flame::{Flame, Kind, Node};
use crate::output::stacks::words::keep_start;
use crate::text::human::printable;
use crate::tui::stacks::{Pane, Stacks};

/// From the 256-colour palette. They are light, so that black text reads on any terminal's theme.
/// Rows take the two shades in turn.
const PROGRAM_SHADES: [u8; 2] = [215, 216];
const LIBRARY_SHADES: [u8; 2] = [222, 223];
const KERNEL_SHADES: [u8; 2] = [150, 151];
const SYSCALL_SHADES: [u8; 2] = [117, 153];
const GREY: u8 = 250;
const MATCH: u8 = 177;
const CHOSEN: u8 = 231;
const BLACK: u8 = 16;
/// The rows that are kept in sight below the cursor, where there are any.
const ROWS_BELOW_CURSOR: usize = 3;

/// Returns where each frame was drawn.
pub fn draw(
    stacks: &Stacks,
    flame: &Flame,
    has_colour: bool,
    area: Rect,
    buffer: &mut Buffer,
) -> Vec<(Rect, usize)> {
    let spans = spans(flame, stacks.zoom, area.width);
    let top = top_depth(flame, &spans, stacks.cursor, area.height.into());
    let mut drawn = Vec::new();
    for (number, left, right) in spans {
        let node = &flame.nodes[number];
        let Some(row) = node
            .depth
            .checked_sub(top)
            .filter(|row| *row < area.height.into())
        else {
            continue;
        };
        let place = Rect::new(area.x + left, area.y + row as u16, right - left, 1);
        let mut style = Style::new().fg(Color::Indexed(BLACK)).bg(shade(node));
        if stacks.is_match(&node.name) {
            style = style.bg(Color::Indexed(MATCH)).underlined();
        }
        if number == stacks.cursor {
            style = chosen(style, stacks.pane, has_colour);
        }
        let text = label(&node.name, place.width.into(), has_colour);
        buffer.set_stringn(place.x, place.y, text, place.width.into(), style);
        drawn.push((place, number));
    }
    drawn
}

fn chosen(style: Style, pane: Pane, has_colour: bool) -> Style {
    match pane {
        Pane::Sites => style.bold(),
        Pane::Flame if has_colour => style.bold().bg(Color::Indexed(CHOSEN)),
        Pane::Flame => style.bold().reversed(),
    }
}

/// Each frame that is a column wide or more, with the columns at which it starts and ends.
fn spans(flame: &Flame, zoom: usize, width: u16) -> Vec<(usize, u16, u16)> {
    let zoomed = &flame.nodes[zoom];
    let column = |offset: f64| {
        let share = (offset - zoomed.start) / zoomed.weight;
        ((share * f64::from(width)).round() as u16).min(width)
    };
    let mut spans: Vec<_> = flame
        .ancestry(zoom)
        .skip(1)
        .map(|above| (above, 0, width))
        .collect();
    let mut waiting = vec![zoom];
    while let Some(number) = waiting.pop() {
        let node = &flame.nodes[number];
        let left = column(node.start);
        let right = column(node.start + node.weight);
        if left < right {
            spans.push((number, left, right));
            waiting.extend(&node.children);
        }
    }
    spans
}

/// Where not all rows fit, the outer frames that every stack shares go first, and then whatever it
/// takes to see the cursor.
fn top_depth(flame: &Flame, spans: &[(usize, u16, u16)], cursor: usize, height: usize) -> usize {
    let depths = || spans.iter().map(|(node, ..)| flame.nodes[*node].depth);
    let rows = depths().max().map_or(0, |deepest| deepest + 1);
    let is_shared = |depth: &usize| depths().filter(|at| at == depth).count() == 1;
    let shared_rows = (0..rows).take_while(is_shared).count();
    let cursor_depth = flame.nodes[cursor].depth;
    let lowest_wanted = cursor_depth + ROWS_BELOW_CURSOR.min(height / 2);
    shared_rows
        .saturating_sub(1)
        .max((lowest_wanted + 1).saturating_sub(height))
        .min(rows.saturating_sub(height))
        .min(cursor_depth)
}

fn shade(node: &Node) -> Color {
    let shades = match node.kind {
        Kind::Process | Kind::Cut => return Color::Indexed(GREY),
        Kind::Program => PROGRAM_SHADES,
        Kind::Library => LIBRARY_SHADES,
        Kind::Kernel => KERNEL_SHADES,
        Kind::Syscall => SYSCALL_SHADES,
    };
    Color::Indexed(shades[node.depth % shades.len()])
}

/// With colour a gap parts the frames, and without it brackets do.
fn label(name: &str, width: usize, has_colour: bool) -> String {
    let room = width.saturating_sub(2);
    let name = if room < 3 {
        String::new()
    } else {
        keep_start(&printable(name), room)
    };
    let padding = " ".repeat(room.saturating_sub(name.width()));
    match (has_colour, width) {
        (true, _) => format!(" {name}{padding}"),
        (false, 1) => "|".into(),
        (false, _) => format!("[{name}{padding}]"),
    }
}

//! A table of rows, with a bar for each row's cost where there is room.

use std::borrow::Cow;

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::Widget;

use super::{cost_style, take_top};
use crate::analysis::report::{Lead, Report, Row};
use crate::output::columns::{self, Column, Columns};
use crate::output::table::{Layout, align};
use crate::tui::app::App;

const LONGEST_BAR: usize = 40;
/// The longest bar stands for at least this much, so that a trifle looks like one.
const LEAST_FULL_SCALE_PCT: f64 = 2.0;

pub struct Table {
    layout: Layout,
    lead: Lead,
    full_scale_pct: f64,
}

pub fn bar(share: f64, width: usize) -> String {
    let eighths = (share.clamp(0.0, 1.0) * width as f64 * 8.0).round() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

impl Table {
    pub fn new<'a>(
        columns: Columns,
        lead: Lead,
        rows: impl IntoIterator<Item = &'a Row>,
        width: u16,
    ) -> Self {
        let full_scale_pct = rows
            .into_iter()
            .filter_map(|row| row.cost_cpu_pct(lead))
            .fold(LEAST_FULL_SCALE_PCT, f64::max);
        Self {
            layout: Layout::fit(columns, width.into()),
            lead,
            full_scale_pct,
        }
    }

    /// Returns where each title is. The sorted one is underlined, and marked in the gap before it.
    pub fn header(
        &self,
        sorted: Option<(&Column, bool)>,
        area: Rect,
        buffer: &mut Buffer,
    ) -> Vec<(Rect, &'static Column)> {
        let mut x = area.x;
        let title = |&(column, width): &(&'static Column, usize)| {
            let place = Rect {
                x,
                width: width as u16,
                ..area
            }
            .intersection(area);
            x = x.saturating_add(width as u16);
            let mut text = align(column, column.title, width);
            let mut style = Style::new().bold();
            if let Some((_, reversed)) = sorted.filter(|(by, _)| by.key == column.key) {
                let arrow = if reversed == column.is_text() {
                    '▼'
                } else {
                    '▲'
                };
                text = text.replacen(
                    &format!(" {}", column.title),
                    &format!("{arrow}{}", column.title),
                    1,
                );
                style = style.cyan();
            }
            Span::styled(text, style).render(place, buffer);
            (place, column)
        };
        self.layout.columns.iter().map(title).collect()
    }

    pub fn row(&self, row: &Row, area: Rect, buffer: &mut Buffer) {
        let cost_pct = row.cost_cpu_pct(self.lead);
        let cost = cost_style(self.lead, cost_pct.unwrap_or(0.0));
        let cell = |&(column, width): &(&Column, usize)| {
            let text = column.cell(row);
            let style = match text.as_str() {
                "-" | "idle" => Style::new().dim(),
                _ if columns::ESTIMATED
                    .iter()
                    .chain(&columns::FOR_ALL_MITIGATIONS)
                    .any(|estimate| estimate.key == column.key) =>
                {
                    cost
                }
                _ if row.process().is_some_and(|process| process.exited) => Style::new().dim(),
                _ => Style::new(),
            };
            Span::styled(align(column, &text, width), style)
        };
        let mut line: Line = self.layout.columns.iter().map(cell).collect();
        let room = usize::from(area.width)
            .saturating_sub(self.layout.width() + 2)
            .min(LONGEST_BAR);
        line.extend(
            cost_pct.map(|pct| {
                Span::styled(format!(" {}", bar(pct / self.full_scale_pct, room)), cost)
            }),
        );
        line.render(area, buffer);
    }
}

/// The view's own list, which takes the keys and the mouse. `pinned` stays above it.
pub fn listing(
    app: &mut App,
    report: &Report,
    rows: &[Cow<Row>],
    pinned: Option<&Row>,
    mut area: Rect,
    buffer: &mut Buffer,
) {
    let table = Table::new(
        app.listing().columns(report),
        report.lead,
        rows.iter().map(|row| &**row),
        area.width,
    );
    let sorted = (app.listing().sorted_by(report), app.listing().reversed);
    app.drawn.titles = table.header(Some(sorted), take_top(&mut area, 1), buffer);
    if let Some(total) = pinned {
        let line = take_top(&mut area, 1);
        table.row(total, line, buffer);
        buffer.set_style(line, Style::new().bold());
    }
    app.drawn.rows = area;
    let listing = app.listing_mut();
    let Some(position) = listing.locate(rows) else {
        let why = if listing.filter.is_empty() {
            " Nothing in this interval."
        } else {
            " Nothing matches the filter; Esc clears it."
        };
        return Line::from(why).dim().render(area, buffer);
    };
    let height = usize::from(area.height).max(1);
    listing.scroll = listing
        .scroll
        .min(rows.len().saturating_sub(height))
        .clamp((position + 1).saturating_sub(height), position);
    for ((at, row), line) in rows
        .iter()
        .enumerate()
        .skip(listing.scroll)
        .zip(area.rows())
    {
        table.row(row, line, buffer);
        if at == position {
            let cells = Rect {
                width: line.width.min(table.layout.width() as u16),
                ..line
            };
            buffer.set_style(
                cells,
                Style::new()
                    .fg(ratatui::style::Color::Reset)
                    .not_dim()
                    .reversed(),
            );
        }
    }
}

/// A line above a list: what it holds, and any filter.
pub fn caption(app: &App, text: String, area: &mut Rect, buffer: &mut Buffer) {
    let filter = &app.listing().filter;
    let filter = (!filter.is_empty())
        .then(|| format!("  filter: {}", crate::text::human::printable(filter)).yellow());
    Line::from_iter([format!(" {text}").dim()].into_iter().chain(filter))
        .render(take_top(area, 1), buffer);
}

//! The first view: history, the curve, the busiest CPUs and the dearest processes.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Widget};

use super::charts::{self, Series};
use super::table::{self, Table, bar};
use super::{cost_style, costs, curve, panel, take_bottom, take_top};
use crate::analysis::report::{Lead, Report, Row};
use crate::output::{columns, text};
use crate::text::human::percent;
use crate::tui::app::App;

pub fn draw(app: &mut App, report: &Report, mut area: Rect, buffer: &mut Buffer) {
    let roomy = area.height >= 34;
    if area.height >= 15 {
        let row = take_top(&mut area, if roomy { 12 } else { 7 });
        let panels = Layout::horizontal(vec![
            Constraint::Fill(1);
            if row.width >= 120 { 3 } else { 2 }
        ])
        .split(row);
        charts::history(app, report, Series::Cost, None, panels[0], buffer);
        let last = panels[panels.len() - 1];
        match report.lead {
            Lead::Mitigations => costs::miniature(report, last, buffer),
            _ => curve::miniature(app, report, last, buffer),
        }
        if let [_, middle, _] = panels[..] {
            charts::history(app, report, Series::Syscalls, None, middle, buffer);
        }
    }
    if roomy {
        let [left, right] = Layout::horizontal([Constraint::Fill(1), Constraint::Fill(2)])
            .areas(take_bottom(&mut area, 7));
        causes(report, left, buffer);
        advice(app, report, right, buffer);
    }
    let cpu_rows = usize::from(area.height / 4).saturating_sub(1);
    busiest_cpus(report, cpu_rows, &mut area, buffer);
    let blank_lines = u16::from(area.height >= 7);
    take_top(&mut area, blank_lines);
    if !app.listing().filter.is_empty() {
        table::caption(app, "Processes".into(), &mut area, buffer);
    }
    table::listing(app, report, &app.listing().rows(report), None, area, buffer);
}

pub fn dearest_cpus(report: &Report) -> Vec<&Row> {
    let mut cpus: Vec<&Row> = report.selected_cpus().collect();
    let weight = |row: &Row| {
        (
            row.cost_cpu_pct(report.lead).unwrap_or(0.0),
            crate::model::value::number(&row.busy_pct).unwrap_or(0.0),
        )
    };
    cpus.sort_by(|a, b| {
        weight(b)
            .0
            .total_cmp(&weight(a).0)
            .then(weight(b).1.total_cmp(&weight(a).1))
    });
    cpus
}

fn busiest_cpus(report: &Report, most: usize, area: &mut Rect, buffer: &mut Buffer) {
    // Where all fit they stay in order, so that rows don't swap.
    let cpus = if report.cpu_count() <= most {
        report.selected_cpus().collect()
    } else {
        dearest_cpus(report)
    };
    let table = Table::new(
        columns::for_cpus(report.lead, &report.total),
        report.lead,
        cpus.iter().copied(),
        area.width,
    );
    table.header(None, take_top(area, 1), buffer);
    let total_line = take_top(area, 1);
    table.row(&report.total, total_line, buffer);
    buffer.set_style(total_line, Style::new().bold());
    cpus.into_iter()
        .take(most)
        .for_each(|row| table.row(row, take_top(area, 1), buffer));
}

fn causes(report: &Report, area: Rect, buffer: &mut Buffer) {
    let inside = panel(
        match report.lead {
            Lead::Today => "KPTI CPU% by cause",
            Lead::Mitigations => "Mitigations CPU% by cause",
            Lead::WhatIf(_) => "What-if KPTI CPU% by cause",
        },
        area,
        buffer,
    );
    let Some(total_pct) = report.total.cost_cpu_pct(report.lead) else {
        return;
    };
    let line = |(cause, pct): (&str, f64)| {
        let bar = bar(
            pct / total_pct.max(0.5),
            usize::from(inside.width).saturating_sub(19),
        );
        Line::from(vec![
            format!(" {cause:11}{:>5} ", percent(pct)).into(),
            Span::styled(bar, cost_style(report.lead, total_pct)),
        ])
    };
    Paragraph::new(text::causes(report.leading_causes()).map(line).to_vec()).render(inside, buffer);
}

fn advice(app: &App, report: &Report, area: Rect, buffer: &mut Buffer) {
    let inside = panel("What would help (all of it is in 6 Host)", area, buffer);
    let advice = app.shown.as_ref().map_or(&[][..], |shown| &shown.advice);
    let lines = text::advice_lines(advice, report.lead, inside.width.into());
    let line = |text: String| {
        if text.starts_with("     ") {
            Line::from(text).dim()
        } else {
            Line::from(text)
        }
    };
    Paragraph::new(lines.into_iter().map(line).collect::<Vec<_>>()).render(inside, buffer);
}

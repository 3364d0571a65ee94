//! Loss against entry rate on log axes, with the live points on it.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Widget};

use super::{demo, overview, panel, take_bottom};
use crate::analysis::report::{Lead, Report, Row};
use crate::cost::curve::{self, Curve};
use crate::model::host::{Arch, Tlb};
use crate::output::calibration::working_set_label;
use crate::output::plot::{Mark, Plot, curve_color, curve_tag};
use crate::text::human::{count, percent, printable};
use crate::tui::app::App;

const SIDE_WIDTH: u16 = 46;

struct LivePoint {
    symbol: &'static str,
    label: String,
    /// Entries for each busy second, and percent lost.
    at: Option<(f64, f64)>,
    is_idle: bool,
}

impl LivePoint {
    fn of(symbol: &'static str, label: String, row: &Row, cpu_count: usize, lead: Lead) -> Self {
        let is_idle = row
            .cost(lead)
            .as_ref()
            .is_ok_and(|cost| cost.loss_pct.is_none());
        Self {
            symbol,
            label,
            at: row.entries_per_busy_s(cpu_count).zip(row.loss_pct(lead)),
            is_idle,
        }
    }

    fn mark(&self) -> Option<Mark> {
        self.at.map(|(per_s, loss_pct)| Mark {
            at: Plot::log_point(per_s, loss_pct),
            text: self.symbol.into(),
            style: Style::reset().bold(),
        })
    }

    fn legend(&self) -> Line<'static> {
        let missing = if self.is_idle { "idle" } else { "-" };
        let figures = self.at.map_or(missing.into(), |(per_s, loss_pct)| {
            format!("{}/s, {}%", count(per_s), percent(loss_pct))
        });
        Line::from(vec![
            format!(" {} ", self.symbol).bold(),
            format!("{}: {figures}", self.label).into(),
        ])
    }
}

fn published(app: &App) -> Vec<Curve> {
    curve::published(&app.host)
        .into_iter()
        .filter(|curve| app.host.arch != Arch::Aarch64 || curve.tlb == Tlb::Kept)
        .collect()
}

pub fn miniature(app: &App, report: &Report, area: Rect, buffer: &mut Buffer) {
    let curves = published(app);
    let mut plot = Plot::of_curves(&curves);
    plot.marks.clear();
    for curve in &curves {
        let (text, at) = if curve.tlb == Tlb::Kept {
            ("PCID", (6.3, -0.6))
        } else {
            ("no PCID", (3.1, 1.9))
        };
        plot.marks.push(Mark {
            at,
            text: text.into(),
            style: Style::new().fg(curve_color(curve, &curves)),
        });
    }
    plot.marks.extend(
        LivePoint::of(
            "●you",
            String::new(),
            &report.total,
            report.cpu_count(),
            report.lead,
        )
        .mark(),
    );
    if area.height < 9 {
        plot.y.ticks.retain(|(power, _)| power % 2.0 == 0.0);
    }
    plot.render(
        panel("Loss against entries/s per CPU", area, buffer),
        buffer,
    );
}

pub fn draw(app: &mut App, mut area: Rect, buffer: &mut Buffer) {
    let mut points = Vec::new();
    if let Some(report) = app.report() {
        let point =
            |symbol, label: String, row: &Row| LivePoint::of(symbol, label, row, 1, report.lead);
        points.push(LivePoint::of(
            "●",
            "host".into(),
            &report.total,
            report.cpu_count(),
            report.lead,
        ));
        points.extend(
            overview::dearest_cpus(&report)
                .first()
                .map(|row| point("C", format!("CPU {}", row.name()), row)),
        );
        points.extend(
            app.chosen_row()
                .map(|row| point("P", printable(&row.name()).into_owned(), &row)),
        );
    }
    let profile = app
        .calibration
        .as_ref()
        .map_or(app.profile.profile.as_ref(), |calibration| {
            calibration.so_far.as_ref()
        });
    let sets = profile.map(curve::working_sets).unwrap_or_default();
    let set = sets.get(app.curve_choice % sets.len().max(1)).copied();
    let mut curves = profile
        .zip(set)
        .map(|(profile, set)| curve::calibrated(profile, set))
        .unwrap_or_default();
    curves.extend(published(app));

    let curve_line = |(at, curve): (usize, &Curve)| {
        Line::from(vec![
            Span::styled(
                format!(" {} ", curve_tag(at)),
                Style::new().fg(curve_color(curve, &curves)).bold(),
            ),
            curve.label().into(),
        ])
    };
    let curve_lines: Vec<Line> = curves.iter().enumerate().map(curve_line).collect();
    let point_lines: Vec<Line> = points.iter().map(LivePoint::legend).collect();
    if area.width >= 120 {
        let [left, mut side] =
            Layout::horizontal([Constraint::Fill(1), Constraint::Length(SIDE_WIDTH)]).areas(area);
        area = left;
        if let Some(running) = &app.demo {
            demo::draw(
                &app.host,
                running,
                take_bottom(&mut side, demo::HEIGHT + 3),
                buffer,
            );
        }
        Paragraph::new(
            [
                curve_lines,
                vec![Line::default()],
                point_lines,
                explanation(set.is_some()),
            ]
            .concat(),
        )
        .render(panel("Legend", side, buffer), buffer);
    } else if let Some(running) = &app.demo {
        demo::draw(
            &app.host,
            running,
            take_bottom(&mut area, demo::HEIGHT),
            buffer,
        );
    } else {
        let legend = [curve_lines, point_lines].concat();
        let (first, second) = legend.split_at(legend.len().div_ceil(2));
        let [left, right] = Layout::horizontal([Constraint::Fill(1); 2])
            .areas(take_bottom(&mut area, first.len() as u16));
        Paragraph::new(first.to_vec()).render(left, buffer);
        Paragraph::new(second.to_vec()).render(right, buffer);
    }
    let what = if app
        .report()
        .is_some_and(|report| report.lead != Lead::Today)
    {
        "What-if loss"
    } else {
        "Loss"
    };
    let set = set.map_or(String::new(), |set| {
        format!(", with {}", working_set_label(set))
    });
    let mut plot = Plot::of_curves(&curves);
    plot.marks.extend(points.iter().filter_map(LivePoint::mark));
    plot.render(
        panel(
            &format!("{what} against entries/s per busy CPU{set}"),
            area,
            buffer,
        ),
        buffer,
    );
}

fn explanation(calibrated: bool) -> Vec<Line<'static>> {
    let lines: &[&str] = match calibrated {
        true => &[
            "",
            " measured: this host does it, and was timed",
            " emulated: timed with a forced TLB flush",
            " modelled: from published switch costs",
        ],
        false => &["", " b times this host and adds its own curves."],
    };
    lines.iter().map(|line| Line::from(*line).dim()).collect()
}

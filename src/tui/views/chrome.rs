//! The lines round every view: the host, the verdict, the tabs, notices and the keys.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Margin, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Clear, Paragraph, Widget, Wrap};
use unicode_width::UnicodeWidthStr;

use super::{Look, panel, severity_style, take_bottom, take_top};
use crate::analysis::report::Lead;
use crate::model::host::KptiState;
use crate::output::table::labelled;
use crate::output::text;
use crate::output::verdict::Verdict;
use crate::text::human::{self, printable};
use crate::tui::app::{App, Mode, View};
use crate::tui::stacks::Pane;

/// From this width the verdict gets one line and not two.
const WIDE: u16 = 150;

/// Returns what is left for the view.
pub fn draw(app: &mut App, mut area: Rect, buffer: &mut Buffer, look: Look) -> Rect {
    let inset = |area: Rect| area.inner(Margin::new(1, 0));
    host_line(app, inset(take_top(&mut area, 1)), buffer, look);
    let verdict_lines = if area.width >= WIDE { 1 } else { 2 };
    Paragraph::new(verdict(app))
        .wrap(Wrap { trim: true })
        .render(inset(take_top(&mut area, verdict_lines)), buffer);
    tabs(app, take_top(&mut area, 1), buffer);
    footer(app, inset(take_bottom(&mut area, 1)), buffer);
    if let Some(notice) = notice(app) {
        let lines: Vec<Line> = labelled("", 0, &notice, usize::from(area.width) - 2)
            .into_iter()
            .take(3)
            .map(Line::from)
            .collect();
        let place = inset(take_bottom(&mut area, lines.len() as u16));
        Paragraph::new(lines).yellow().render(place, buffer);
    }
    area
}

/// Joins as many phrases as fit.
fn fitting<'a>(phrases: impl IntoIterator<Item = Span<'a>>, width: u16) -> Line<'a> {
    let mut line = Line::default();
    for phrase in phrases {
        if line.width() + phrase.width() <= width.into() {
            line.spans.extend([phrase, "  ".into()]);
        }
    }
    line
}

fn host_line(app: &App, area: Rect, buffer: &mut Buffer, look: Look) {
    let report = app.report();
    let clock = report
        .as_ref()
        .map_or(String::new(), |report| look.clock(report.end_unix_ms));
    let scope = report.iter().flat_map(|report| {
        let cpus = report
            .scope
            .cpus
            .as_deref()
            .map(|cpus| format!("CPU {}", human::cpu_list(cpus)));
        report
            .scope
            .processes
            .as_deref()
            .map(|label| printable(label).into_owned())
            .into_iter()
            .chain(cpus)
    });
    let mut phrases = text::host_phrases(&app.host).into_iter().map(Span::from);
    let kpti = phrases.next().map(Span::bold);
    let pcid = phrases.next().map(|phrase| {
        if app.host.flushes_at_each_entry() {
            phrase.yellow()
        } else {
            phrase
        }
    });
    let all = ["kptitop".bold().cyan()]
        .into_iter()
        .chain(kpti)
        .chain(pcid)
        .chain(scope.map(|only| format!("only {only}").yellow()))
        .chain(phrases);
    fitting(all, area.width.saturating_sub(9)).render(area, buffer);
    Line::from(clock).right_aligned().render(area, buffer);
}

fn verdict(app: &App) -> Line<'static> {
    let Some(shown) = &app.shown else {
        let state = if app.host.kpti == KptiState::Unknown {
            "KPTI's state is unknown.".into()
        } else {
            format!("KPTI is {}.", app.host.kpti.name())
        };
        return state.bold().into();
    };
    let verdict = Verdict::new(&app.host, &shown.report, &shown.advice);
    let style = if !shown.report.lead.is_what_if() {
        severity_style(verdict.severity)
    } else {
        Style::new()
    };
    let rest = [verdict.payer, verdict.help]
        .into_iter()
        .flatten()
        .map(|sentence| Span::from(format!(" {sentence}")));
    [Span::styled(
        printable(&verdict.cost).into_owned(),
        style.bold(),
    )]
    .into_iter()
    .chain(rest)
    .collect()
}

fn tabs(app: &mut App, area: Rect, buffer: &mut Buffer) {
    let state = playing_state(app).unwrap_or_default();
    let all_titles: usize = View::ALL.iter().map(|view| view.title().len() + 4).sum();
    // The last title needs no space after it.
    let has_room = all_titles - 1 + state.len() <= area.width.into();
    let mut x = area.x;
    for (view, number) in View::ALL.into_iter().zip(1..) {
        let is_open = view == app.view;
        let label = if is_open || has_room {
            format!(" {number} {} ", view.title())
        } else {
            format!(" {number} ")
        };
        let width = label.len() as u16;
        let place = Rect { x, width, ..area }.intersection(area);
        let style = if is_open {
            Style::new().reversed().bold()
        } else {
            Style::new()
        };
        Span::styled(label, style).render(place, buffer);
        app.drawn.tabs.push((place, view));
        x += place.width;
    }
    Line::from(state.yellow().reversed())
        .right_aligned()
        .render(area, buffer);
}

fn playing_state(app: &App) -> Option<String> {
    let held = app.timeline.range();
    let number = app.shown.as_ref().map_or(0, |shown| shown.number);
    Some(match (app.timeline.is_live(), app.paused) {
        _ if app.calibration.is_some() => " FIGURES HELD ".into(),
        (true, false) => return None,
        (true, true) => {
            format!(" PAUSED {} ", number as i64 + 1 - held.end as i64).replace(" 0 ", " ")
        }
        (false, true) => format!(" PAUSED {}/{} ", number + 1, held.end),
        (false, false) => format!(" PLAY {}/{} x{} ", number + 1, held.end, app.replay_speed),
    })
}

fn notice(app: &App) -> Option<String> {
    if let Some(calibration) = &app.calibration {
        return Some(format!(
            "Calibrating, {:.0}% done. The probe is off, so the figures are held. Esc stops.",
            100.0 * calibration.share_done
        ));
    }
    app.notice
        .clone()
        .or_else(|| text::shortfall(&*app.report()?))
}

fn footer(app: &App, area: Rect, buffer: &mut Buffer) {
    if app.mode == Mode::Filter {
        let words = match app.view {
            View::Stacks => &app.stacks.search,
            _ => &app.listing().filter,
        };
        let typed = Span::from(format!("/{}", printable(words)));
        return Line::from(vec![
            typed,
            " ".reversed(),
            "  Enter keeps, Esc clears".dim(),
        ])
        .render(area, buffer);
    }
    let probe = app
        .report()
        .map_or(String::new(), |report| text::probe_phrase(&report.probe));
    let live = app.timeline.is_live();
    let swap_hint = match app.report() {
        Some(report) if report.lead != Lead::Mitigations => "i all",
        _ if app.host.kpti == KptiState::On => "i KPTI",
        _ => "i what-if",
    };
    let keys: &[&str] = match app.view {
        _ if app.mode == Mode::Help => &["Esc back", "j,k scroll"],
        View::Stacks if app.stacks.pane == Pane::Flame => {
            &["Enter zoom", "Esc back", "/ search", "n next", "e SVG"]
        }
        View::Stacks if !live => &["f flame", "a all", "/ search", "Left,Right step", "e SVG"],
        View::Stacks => &[
            "f flame",
            "a all",
            "c again",
            "m measure",
            "/ search",
            "e SVG",
            "K kernel",
        ],
        _ if !live => &[
            "Space play",
            "Left,Right step",
            "p peak",
            "+,- speed",
            "Enter open",
            "/ filter",
        ],
        _ if app.paused => &["Space resume", "Left,Right step", "S save", "p peak"],
        View::Curve if app.demo.is_some() => {
            &["f flush", "h huge", "[,] rate", "{,} size", "d stop"]
        }
        View::Curve => &["b calibrate", "d demo", "c next set", "j,k process"],
        View::Host => &["j,k scroll", "b calibrate"],
        View::Costs => &["j,k scroll", swap_hint, "b calibrate"],

        _ if app.focus().is_some() => &["Enter code", "Esc back", "w working set", "Space pause"],
        _ => &[
            "7 code",
            "/ filter",
            "s sort",
            swap_hint,
            "b calibrate",
            "Space pause",
            "Enter open",
            "g group",
            "w working set",
            "S save",
        ],
    };
    let room = area.width.saturating_sub(probe.width() as u16 + 1);
    let hints = fitting(
        ["? help", "q quit"]
            .iter()
            .chain(keys)
            .map(|hint| Span::from(*hint)),
        room,
    );
    let emphasised = hints.spans.iter().flat_map(|hint| {
        let (key, meaning) = hint.content.split_at(hint.content.find(' ').unwrap_or(0));
        [key.to_owned().bold(), meaning.to_owned().dim()]
    });
    Line::from_iter(emphasised).render(area, buffer);
    Line::from(probe.dim()).right_aligned().render(area, buffer);
}

pub fn ask(question: &str, area: Rect, buffer: &mut Buffer) {
    let width = area.width.min(64);
    let mut lines: Vec<Line> = labelled("", 0, question, usize::from(width).saturating_sub(4))
        .into_iter()
        .map(Line::from)
        .collect();
    lines.extend([
        Line::default(),
        Line::from(vec!["y".bold(), " yes   ".into(), "n".bold(), " no".into()]),
    ]);
    let place = area.centered(
        Constraint::Length(width),
        Constraint::Length(lines.len() as u16 + 2),
    );
    Clear.render(place, buffer);
    Paragraph::new(lines).render(
        panel("Confirm", place, buffer).inner(Margin::new(1, 0)),
        buffer,
    );
}

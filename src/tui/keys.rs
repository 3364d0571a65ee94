//! What each key and mouse action does.

use std::time::Duration;

use crossterm::event::{
    Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers, MouseButton, MouseEvent, MouseEventKind,
};
use ratatui::layout::Position;

use super::app::{App, Effect, Mode, View};
use super::demo::Demo;
use super::listing::{Listing, Topic};
use crate::analysis::report::GroupBy;
use crate::bench::load::Point;
use crate::text::human::{bytes, printable, seconds};

const INTERVALS_MS: [u64; 9] = [100, 250, 500, 1000, 2000, 3000, 5000, 10_000, 30_000];
const MOST_DEPTH: usize = 8;
const LONGEST_FILTER: usize = 40;
const LIVE_ONLY: &str = "That needs a live host; this is a recording.";

/// For the help screen.
pub const KEYS: &[(&str, &str)] = &[
    (
        "1-8, Tab",
        "choose a view; 7 captures the selected process's stacks",
    ),
    (
        "Up Down j k",
        "move; also PgUp, PgDn, Home, End and the mouse",
    ),
    (
        "Enter, Esc",
        "open a process, a group, or a syscall's callers or code; go back",
    ),
    ("/", "filter by name, pid or cgroup"),
    ("s < >, r", "sort by the next or the last column; reverse"),
    ("g", "group processes by cgroup, by command, or not at all"),
    (
        "i",
        "rank and chart by all mitigations, or by KPTI (if off, its what-if)",
    ),
    ("Space", "pause or play"),
    (
        "Left Right",
        "step through history; with Shift, 60 samples at a time",
    ),
    ("p", "jump to the peak"),
    (
        "+ -",
        "lengthen or shorten the interval; in replay, change speed",
    ),
    ("S", "save the history as a recording"),
    ("b", "calibrate on this host (asks first)"),
    (
        "w",
        "measure the selected process's working set (asks first)",
    ),
    ("c", "Curve view: show the next working set's curves"),
    (
        "d, f h [ ] { }",
        "Curve view: start or stop the demo; switch flushing and huge pages; change its rate and working set",
    ),
    (
        "c, m, K, a",
        "Stacks view: capture again; by another measure; with kernel frames; of all syscalls, then all processes",
    ),
    (
        "f, Enter, /, n, e",
        "Stacks view: go to the flame graph, and move with the arrows; zoom; search; next match; save as SVG",
    ),
    ("Ctrl-L, Ctrl-Z", "repaint; suspend"),
    ("q, Ctrl-C", "quit"),
];

impl App {
    pub fn handle(&mut self, event: Event) -> Option<Effect> {
        let effect = match event {
            Event::Key(key) if key.kind != KeyEventKind::Release => self.press(key),
            Event::Mouse(mouse) => {
                self.point(mouse);
                None
            }
            _ => None,
        };
        self.follow_recorded_stacks();
        effect
    }

    fn press(&mut self, key: KeyEvent) -> Option<Effect> {
        self.notice = None;
        let code = match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
            (KeyCode::Char('c'), true) => return Some(Effect::Quit),
            (KeyCode::Char('z'), true) => return Some(Effect::Suspend),
            (KeyCode::Char('l'), true) => return Some(Effect::Repaint),
            (KeyCode::Char('h'), true) => KeyCode::Backspace,
            (KeyCode::Char('j'), true) => KeyCode::Enter,
            (KeyCode::Char(_), true) => return None,
            (code, _) => code,
        };
        // Esc and a key typed right after it arrive as that key with Alt.
        if key.modifiers.contains(KeyModifiers::ALT) {
            self.press(KeyCode::Esc.into());
        }
        match (std::mem::replace(&mut self.mode, Mode::Normal), code) {
            (Mode::Filter, _) => self.edit_filter(code),
            (_, KeyCode::Char('q')) => return Some(Effect::Quit),
            (Mode::Confirm { effect, .. }, KeyCode::Char('y' | 'Y') | KeyCode::Enter) => {
                return Some(effect);
            }
            (Mode::Confirm { .. }, _) => {}
            (Mode::Help, _) => {
                self.mode = Mode::Help;
                if !self.navigate(code) {
                    (self.mode, self.text_scroll) = (Mode::Normal, 0);
                    return matches!(code, KeyCode::Char('1'..='8'))
                        .then(|| self.command(code, false))
                        .flatten();
                }
            }
            (Mode::Normal, _) if self.navigate(code) => {}
            (Mode::Normal, _) => {
                return self.command(code, key.modifiers.contains(KeyModifiers::SHIFT));
            }
        }
        None
    }

    fn edit_filter(&mut self, code: KeyCode) {
        let is_search = self.view == View::Stacks;
        let filter = if is_search {
            &mut self.stacks.search
        } else {
            &mut self.listing_mut().filter
        };
        match code {
            KeyCode::Enter if is_search => return self.stacks.go_to_next_match(),
            KeyCode::Enter => return,
            KeyCode::Esc => return filter.clear(),
            KeyCode::Backspace => drop(filter.pop()),
            KeyCode::Char(c) if filter.len() < LONGEST_FILTER => filter.push(c),
            _ => {}
        }
        self.mode = Mode::Filter;
    }

    /// Returns whether the key was one that moves.
    fn navigate(&mut self, code: KeyCode) -> bool {
        let page = self.drawn.rows.height.max(2) as isize - 1;
        self.move_by(match code {
            KeyCode::Up | KeyCode::Char('k') => -1,
            KeyCode::Down | KeyCode::Char('j') => 1,
            KeyCode::PageUp => -page,
            KeyCode::PageDown => page,
            KeyCode::Home => isize::MIN,
            KeyCode::End => isize::MAX,
            _ => return false,
        });
        true
    }

    fn move_by(&mut self, lines: isize) {
        if self.mode == Mode::Help || matches!(self.view, View::Host | View::Costs) {
            self.text_scroll = self.text_scroll.saturating_add_signed(lines);
        } else if self.view == View::Stacks {
            self.stacks.move_by(lines);
        } else if let Some(report) = self.report() {
            let rows = self.listing().rows(&report);
            let from = self.listing_mut().locate(&rows).unwrap_or(0);
            self.listing_mut()
                .select(&rows, from.saturating_add_signed(lines));
        }
    }

    fn command(&mut self, code: KeyCode, shifted: bool) -> Option<Effect> {
        let stride = if shifted { 60 } else { 1 };
        let has_table = !matches!(
            self.view,
            View::Curve | View::Host | View::Stacks | View::Costs
        );
        if self.view == View::Stacks
            && let Some(effect) = self.stack_command(code)
        {
            return effect;
        }
        match code {
            KeyCode::Char('7') if has_table => self.open_stacks(None),
            KeyCode::Char('c') if self.focus().is_some() && has_table => {
                self.recapture_opened_process()
            }
            KeyCode::Char(digit @ '1'..='8') => self.open_view(digit as usize - '1' as usize),
            KeyCode::Tab => self.open_view(self.view as usize + 1),
            KeyCode::BackTab => self.open_view(self.view as usize + View::ALL.len() - 1),
            KeyCode::Char('?') | KeyCode::F(1) => (self.mode, self.text_scroll) = (Mode::Help, 0),
            KeyCode::Esc if self.calibration.is_some() => return Some(Effect::StopCalibrating),
            KeyCode::Esc | KeyCode::Backspace => self.go_back(),
            KeyCode::Enter if has_table => self.drill_down(),
            KeyCode::Char('/') if has_table => self.mode = Mode::Filter,
            KeyCode::Char('s' | '>') if has_table => self.sort_by_neighbour(1),
            KeyCode::Char('<') if has_table => self.sort_by_neighbour(-1),
            KeyCode::Char('r') if has_table => self.listing_mut().reversed ^= true,
            KeyCode::Char('g') => self.next_grouping(),
            KeyCode::Char('i') => self.swap_lead(),
            KeyCode::Char(' ') => self.toggle_pause(),
            KeyCode::Left | KeyCode::Char(',') => self.step(|now| Some(now.saturating_sub(stride))),
            KeyCode::Right | KeyCode::Char('.') => self.step(|now| Some(now + stride)),
            KeyCode::Char('p') => {
                let peak = self.timeline.peak();
                self.step(|_| peak);
            }
            KeyCode::Char('+' | '=') => return self.change_pace(true),
            KeyCode::Char('-' | '_') => return self.change_pace(false),
            KeyCode::Char('c') if self.view == View::Curve => {
                self.curve_choice = self.curve_choice.wrapping_add(1)
            }
            KeyCode::Char('b' | 'w' | 'S' | 'd') if !self.timeline.is_live() => {
                self.notice = Some(LIVE_ONLY.into())
            }
            KeyCode::Char('S') => return Some(Effect::SaveHistory),
            KeyCode::Char('b') if self.calibration.is_none() => {
                let question = "Calibrate now? It keeps one CPU busy for about 8 s, and holds the live figures.".into();
                self.mode = Mode::Confirm {
                    question,
                    effect: Effect::Calibrate,
                };
            }
            KeyCode::Char('w') => self.ask_working_set(),
            KeyCode::Char(key) if self.view == View::Curve && self.calibration.is_none() => {
                return self.steer_demo(key);
            }
            _ => {}
        }
        None
    }

    fn open_view(&mut self, number: usize) {
        if self.view != View::Stacks {
            self.view_before_stacks = self.view;
        }
        (self.view, self.text_scroll) = (View::ALL[number % View::ALL.len()], 0);
    }

    fn go_back(&mut self) {
        if !std::mem::take(&mut self.listing_mut().filter).is_empty() {
            return;
        }
        match self.stack().len() {
            1 => (self.listing_mut().selected, self.listing_mut().position) = (None, 0),
            _ => drop(self.stack().pop()),
        }
    }

    fn drill_down(&mut self) {
        let Some(report) = self.report() else { return };
        let rows = self.listing().rows(&report);
        let Some(position) = self.listing_mut().locate(&rows) else {
            return;
        };
        self.listing_mut().select(&rows, position);
        if self.focus().is_some() {
            return self.open_stacks(Some(&rows[position].name()));
        }
        let Some(topic) = self.listing().topic_under(&rows[position]) else {
            return;
        };
        if self.view == View::Overview {
            self.view = View::Processes;
            self.stack().truncate(1);
        }
        self.stack().truncate(MOST_DEPTH - 1);
        self.stack().push(Listing::new(topic));
        if self.focus().is_some() {
            self.capture_opened_process();
        }
    }

    fn sort_by_neighbour(&mut self, step: isize) {
        let Some(report) = self.report() else { return };
        let shown: Vec<_> = self
            .drawn
            .titles
            .iter()
            .map(|(_, column)| *column)
            .collect();
        let now = shown
            .iter()
            .position(|column| column.key == self.listing().sorted_by(&report).key)
            .map_or(-step.max(0), |at| at as isize);
        if !shown.is_empty() {
            self.listing_mut().sort_by(
                shown[(now + step).rem_euclid(shown.len() as isize) as usize],
                false,
            );
        }
    }

    fn next_grouping(&mut self) {
        if self.view != View::Overview {
            self.view = View::Processes;
        }
        let topic = match self.stack()[0].topic {
            Topic::Processes => Topic::Groups(GroupBy::Cgroup),
            Topic::Groups(GroupBy::Cgroup) => Topic::Groups(GroupBy::Command),
            _ => Topic::Processes,
        };
        *self.stack() = vec![Listing::new(topic)];
    }

    fn toggle_pause(&mut self) {
        self.paused ^= true;
        let at_end = self
            .shown
            .as_ref()
            .is_some_and(|shown| shown.number + 1 == self.timeline.range().end);
        match (self.paused, self.timeline.is_live()) {
            (false, true) => self.go_to(usize::MAX),
            (false, false) if at_end => self.go_to(0),
            _ => {}
        }
    }

    fn step(&mut self, to: impl FnOnce(usize) -> Option<usize>) {
        if let Some(number) = self.shown.as_ref().and_then(|shown| to(shown.number)) {
            self.paused = true;
            self.go_to(number);
        }
    }

    fn change_pace(&mut self, more: bool) -> Option<Effect> {
        if !self.timeline.is_live() {
            self.replay_speed =
                (self.replay_speed * if more { 2.0 } else { 0.5 }).clamp(0.25, 64.0);
            return None;
        }
        let mut choices = INTERVALS_MS.into_iter().map(Duration::from_millis);
        let next = if more {
            choices.find(|choice| *choice > self.interval)
        } else {
            choices.rfind(|choice| *choice < self.interval)
        };
        self.interval = next.unwrap_or(self.interval);
        self.notice = Some(format!(
            "The interval is {}.",
            seconds(self.interval.as_secs_f64())
        ));
        Some(Effect::IntervalChanged)
    }

    fn ask_working_set(&mut self) {
        let row = self.chosen_row();
        let measurable = row
            .as_ref()
            .and_then(|row| row.process())
            .filter(|p| !p.exited && !p.who.kernel_thread && !p.who.pid_is_hosts);
        let Some(process) = measurable else {
            return self.notice = Some("Select a running process first.".into());
        };
        let size = process
            .resident_bytes
            .map_or("of unknown size".into(), |size| {
                format!("{} resident", bytes(size as f64))
            });
        let question = format!(
            "Measure the working set of {} (pid {}, {size})? Walking its pages stalls it briefly, more so if it is large, and misleads page reclaim for a while.",
            printable(&process.who.name),
            process.who.pid
        );
        self.mode = Mode::Confirm {
            question,
            effect: Effect::MeasureWorkingSet(process.who.pid),
        };
    }

    fn steer_demo(&mut self, key: char) -> Option<Effect> {
        let change: fn(&mut Point) = match key {
            'd' => {
                self.demo = self.demo.take().xor(Some(Demo::new()));
                return Some(Effect::DemoChanged);
            }
            'f' => |point| point.flush ^= true,
            'h' => |point| point.huge_pages ^= true,
            ']' => |point| point.syscalls_per_s *= 2.0,
            '[' => |point| point.syscalls_per_s /= 2.0,
            '}' => |point| point.working_set_bytes *= 4,
            '{' => |point| point.working_set_bytes /= 4,
            _ => return None,
        };
        self.demo.as_mut()?.change(change);
        Some(Effect::DemoChanged)
    }

    fn point(&mut self, mouse: MouseEvent) {
        let at = Position::new(mouse.column, mouse.row);
        match mouse.kind {
            MouseEventKind::ScrollUp => self.move_by(-3),
            MouseEventKind::ScrollDown => self.move_by(3),
            MouseEventKind::Down(MouseButton::Left)
                if matches!(self.mode, Mode::Normal | Mode::Help) =>
            {
                self.click(at)
            }
            _ => {}
        }
    }

    fn click(&mut self, at: Position) {
        if let Some(&(_, view)) = self.drawn.tabs.iter().find(|(area, _)| area.contains(at)) {
            self.mode = Mode::Normal;
            return self.open_view(view as usize);
        }
        if self.view == View::Stacks {
            return self.click_in_stacks(at);
        }
        let Some(report) = self.report().filter(|_| !self.drawn.titles.is_empty()) else {
            return;
        };
        if let Some(&(_, column)) = self.drawn.titles.iter().find(|(area, _)| area.contains(at)) {
            let again =
                self.listing().sorted_by(&report).key == column.key && !self.listing().reversed;
            self.listing_mut().sort_by(column, again);
        } else if self.drawn.rows.contains(at) {
            let (rows, position) = (
                self.listing().rows(&report),
                self.listing().scroll + usize::from(at.y - self.drawn.rows.y),
            );
            match self.listing().selected.is_some() && self.listing().position == position {
                true => self.drill_down(),
                false if position < rows.len() => self.listing_mut().select(&rows, position),
                false => {}
            }
        }
    }
}

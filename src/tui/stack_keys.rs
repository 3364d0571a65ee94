//! The keys and clicks of the Stacks view, and the ways into it.

use ratatui::layout::{Position, Rect};

use super::app::{App, View};
use super::stacks::{Ask, Pane};
use crate::analysis::report::Row;
use crate::model::sample::Source;
use crate::model::stacks::By;
use crate::model::value::number;

/// A capture older than this is made again when it is asked for.
const FRESH_MS: u64 = 15_000;
/// A syscall with less than this share of its process's calls gets a capture of its own.
const RARE_SHARE: f64 = 0.05;
const RECORDED_ONLY: &str = "A recording has only the stacks that were captured with it.";

/// The pid of a row that a capture can be pointed at.
fn capturable_pid(row: &Row) -> Option<u32> {
    let who = &row.process()?.who;
    (who.pid != 0 && !who.pid_is_hosts && !who.kernel_thread).then_some(who.pid)
}

impl App {
    /// Uses the capture that is held, if it is this one and is recent.
    fn want_stacks(&mut self, ask: Ask) {
        if !self.timeline.is_live() {
            self.stacks.ask = Some(ask);
            self.stacks.replayed = None;
            return;
        }
        let now_ms = self.report().map_or(0, |report| report.end_unix_ms);
        let found = self.stacks.found.as_ref();
        let is_fresh = found
            .is_some_and(|it| now_ms.saturating_sub(it.hotspots.capture.end_unix_ms) < FRESH_MS);
        if self.stacks.ask.as_ref() != Some(&ask) || !(is_fresh || self.stacks.is_capturing) {
            self.stacks.capture(ask);
        }
    }

    /// Opening a process captures it, for its threads' rates and so that its call sites are ready.
    pub(super) fn capture_opened_process(&mut self) {
        let has_bpf = self
            .report()
            .is_some_and(|it| it.probe.source == Source::Bpf);
        let row = self
            .chosen_row()
            .filter(|row| row.process().is_some_and(|it| !it.exited));
        let pid = row.as_ref().and_then(capturable_pid);
        if pid.is_some() && (!self.timeline.is_live() || (has_bpf && !self.paused)) {
            self.want_stacks(Ask {
                pid,
                ..Ask::default()
            });
        }
    }

    pub(super) fn recapture_opened_process(&mut self) {
        let pid = self.focus();
        self.capture_again(|ask| {
            *ask = Ask {
                pid,
                ..Ask::default()
            }
        });
    }

    /// Shows the stacks of the chosen process, or of everything if none is chosen.
    pub(super) fn open_stacks(&mut self, syscall: Option<&str>) {
        let has_processes = matches!(self.view, View::Overview | View::Processes | View::Syscalls);
        let row = self.chosen_row().filter(|_| has_processes);
        // What is left of a process that has ended is its successors.
        let is_gone =
            |row: &Row| self.timeline.is_live() && row.process().is_some_and(|it| it.exited);
        let row = row.filter(|row| !is_gone(row));
        // A row such as read-family stands for several syscalls.
        let syscall = syscall.filter(|name| !name.contains(['-', '(']));
        let is_rare = |name: &&str| {
            let Some(row) = &row else { return true };
            let rate = row.syscalls.iter().find(|rate| rate.name == *name);
            let all_per_s = number(&row.syscalls_per_s).unwrap_or(0.0);
            rate.is_none_or(|rate| rate.per_s < RARE_SHARE * all_per_s)
        };
        self.want_stacks(Ask {
            pid: row.as_ref().and_then(capturable_pid),
            only_syscall: syscall.filter(is_rare).map(String::from),
            ..Ask::default()
        });
        self.stacks.list_only(syscall.map(String::from));
        self.view_before_stacks = self.view;
        self.view = View::Stacks;
    }

    pub(super) fn capture_again(&mut self, change: impl FnOnce(&mut Ask)) {
        let mut ask = self.stacks.ask.clone().unwrap_or_default();
        change(&mut ask);
        if ask.by != By::Syscalls {
            ask.only_syscall = None;
            self.stacks.list_only(None);
        }
        if self.timeline.is_live() {
            self.stacks.capture(ask);
        } else {
            self.notice = Some(RECORDED_ONLY.into());
        }
    }

    /// First to every syscall of the process, and then to every process.
    pub(super) fn widen_stacks(&mut self) {
        let mut ask = self.stacks.ask.clone().unwrap_or_default();
        if self.stacks.syscall.is_none() {
            ask.pid = None;
        }
        ask.only_syscall = None;
        self.stacks.list_only(None);
        self.want_stacks(ask);
    }

    pub(super) fn enter_flame_or_capture(&mut self) {
        if self.stacks.found.is_none() && !self.stacks.is_capturing {
            self.capture_again(|_| {});
        } else {
            self.stacks.pane = Pane::Flame;
        }
    }

    pub(super) fn leave_stacks(&mut self) {
        if !self.stacks.go_back() {
            self.view = self.view_before_stacks;
        }
    }

    pub(super) fn capture_next_measure(&mut self) {
        self.capture_again(|ask| {
            ask.by = By::ALL[(ask.by as usize + 1) % By::ALL.len()];
            ask.kernel_frames &= ask.by != By::Syscalls;
        });
    }

    /// A syscall is sampled as it returns, when its kernel frames are gone.
    pub(super) fn toggle_kernel_frames(&mut self) {
        self.capture_again(|ask| {
            ask.kernel_frames ^= true;
            if ask.by == By::Syscalls {
                ask.by = By::Cpu;
            }
        });
    }

    /// A click chooses a site or a frame, and a second click on a frame zooms to it.
    pub(super) fn click_in_stacks(&mut self, at: Position) {
        let under = |places: &[(Rect, usize)]| {
            let (_, found) = places.iter().find(|(area, _)| area.contains(at))?;
            Some(*found)
        };
        let stacks = &mut self.stacks;
        // A new capture may have come since the last frame was drawn.
        let node_count = stacks
            .found
            .as_ref()
            .map_or(0, |found| found.flame.nodes.len());
        if let Some(position) = under(&self.drawn.sites) {
            stacks.pane = Pane::Sites;
            stacks.select(position);
        } else if let Some(node) = under(&self.drawn.frames).filter(|node| *node < node_count) {
            if stacks.pane == Pane::Flame && stacks.cursor == node {
                stacks.zoom = node;
            }
            stacks.pane = Pane::Flame;
            stacks.put_cursor(node);
        }
    }
}

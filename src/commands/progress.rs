//! How far a long command has got, on stderr.

use std::io::{self, IsTerminal, Write};

/// A terminal's line is redrawn at each percent, and wiped at the end. A log gets a few lines.
pub struct Progress {
    label: &'static str,
    is_terminal: bool,
    shown_pct: Option<u32>,
}

impl Progress {
    pub fn new(label: &'static str) -> Self {
        Self {
            label,
            is_terminal: io::stderr().is_terminal(),
            shown_pct: None,
        }
    }

    pub fn show(&mut self, share_done: f64) {
        let step_pct = if self.is_terminal { 1 } else { 20 };
        let pct = (100.0 * share_done.min(1.0)) as u32 / step_pct * step_pct;
        if self.shown_pct.replace(pct) == Some(pct) {
            return;
        }
        let end = if self.is_terminal { '\r' } else { '\n' };
        let _ = write!(io::stderr(), "{}: {pct:3}%{end}", self.label);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal && self.shown_pct.is_some() {
            let width = self.label.len() + ": 100%".len();
            let _ = write!(io::stderr(), "{:width$}\r", "");
        }
    }
}

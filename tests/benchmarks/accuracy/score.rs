//! Where rounds are kept, and how estimates are judged against the truth.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::{in_repository, json_lines, kptitop, median, number, stdout_of};

#[derive(Clone, Copy, PartialEq)]
pub enum Half {
    BuiltOn,
    HeldOut,
}

impl Half {
    pub fn title(self) -> &'static str {
        match self {
            Self::BuiltOn => "the programs that the model was built on",
            Self::HeldOut => "the held-out programs",
        }
    }
}

pub fn new_round(kind: &str, round: &str) -> PathBuf {
    let folder = in_repository("target/accuracy").join(kind).join(round);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

pub fn kept_rounds(kind: &str) -> Vec<PathBuf> {
    let rounds = fs::read_dir(in_repository("target/accuracy").join(kind));
    let mut folders: Vec<PathBuf> = rounds
        .into_iter()
        .flatten()
        .flatten()
        .map(|it| it.path())
        .collect();
    folders.sort();
    folders
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// With no profile, the recording is priced by the timing that it made at its start.
pub fn replay(recording: &Path, profile: Option<&Path>) -> Vec<Value> {
    let mut command = kptitop("replay --format json");
    command.arg(recording);
    if let Some(profile) = profile {
        command.arg("--profile").arg(profile);
    }
    json_lines(&stdout_of(&mut command))
}

/// The bottom, the best guess and the top.
pub type Range = [f64; 3];

pub fn loss_pct(estimate: &Value) -> Range {
    ["loss_low_pct", "loss_pct", "loss_high_pct"].map(|field| number(&estimate[field]))
}

/// One way of estimating, over several programs.
#[derive(Default)]
pub struct Score {
    errors_pct: Vec<f64>,
    widths: Vec<f64>,
    in_range: usize,
}

impl Score {
    /// Counts one program, and returns its cell of the table.
    pub fn add(&mut self, truth: f64, [low, mid, high]: Range) -> String {
        let error_pct = 100.0 * (mid / truth - 1.0);
        self.errors_pct.push(error_pct);
        self.widths.push(high / low);
        self.in_range += usize::from((low..=high).contains(&truth));
        format!("{mid:.0} ({low:.0}-{high:.0}) {error_pct:+.0}%")
    }

    pub fn print(&self, title: &str) {
        let sizes: Vec<f64> = self.errors_pct.iter().map(|pct| pct.abs()).collect();
        println!(
            "{title}: median error {:.0}%, worst {:.0}%; {} low and {} high; {} in range; median \
             range {:.1} times.",
            median(&sizes),
            sizes.iter().copied().fold(0.0, f64::max),
            self.errors_pct.iter().filter(|pct| **pct < 0.0).count(),
            self.errors_pct.iter().filter(|pct| **pct >= 0.0).count(),
            self.in_range,
            median(&self.widths),
        );
    }
}

pub fn median_range(ranges: &[Range]) -> Range {
    [0, 1, 2].map(|at| median(&ranges.iter().map(|range| range[at]).collect::<Vec<_>>()))
}

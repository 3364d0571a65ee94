//! One file per source, each filling its part of a `Sample`, and the probe's budget.

mod bpf;
pub mod budget;
mod by_cpu;
mod collector;
mod feed;
mod governor;
mod ledger;
mod perf_group;
mod pmu;
mod probe;
mod probe_cost;
mod processes;
mod sharing;
mod software;
mod survey;
mod tap;
mod tracepoint;

use std::time::Duration;

pub use collector::Collector;
pub use feed::{Feed, Request};
pub use survey::{survey, survey_counters};

use crate::estimate::selection::Selection;
use crate::model::sample::Source;

#[derive(Clone, Debug)]
pub struct Settings {
    pub interval: Duration,
    /// Ends the first interval after this long, if that is sooner.
    pub first_within: Option<Duration>,
    /// `None` takes the best source that works.
    pub source: Option<Source>,
    /// The share of any one CPU that the probes may take; `None` never detaches.
    pub budget: Option<f64>,
    /// Attach and detach even on a host with `nohz_full` or isolated CPUs.
    pub cycle_quiet_cpus: bool,
    pub selection: Selection,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            interval: Duration::from_secs(1),
            first_within: None,
            source: None,
            budget: Some(0.01),
            cycle_quiet_cpus: false,
            selection: Selection::default(),
        }
    }
}

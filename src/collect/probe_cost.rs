//! What the probe adds to a syscall on this host, timed just before and just after attaching it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::tracepoint::SAMPLE_PERIOD;
use crate::sys::entries::null_syscall;

/// The cost drifts with what shares the core, so many timings are averaged. The first come at once.
const TIMINGS_KEPT: usize = 30;
const EAGER_TIMINGS: usize = 8;
const RETIME_AFTER: Duration = Duration::from_millis(400);
/// However noisy the timing, no probe is free.
const LEAST_COST_NS: f64 = 30.0;

#[derive(Default)]
pub struct ProbeCost {
    /// A null syscall alone, and what the probe added.
    timings_ns: VecDeque<(f64, f64)>,
    timed_at: Option<Instant>,
    pub call_ns: f64,
    pub null_syscall_ns: f64,
}

impl ProbeCost {
    /// Call before attaching. If a timing is due, pass its result to `finish` after attaching.
    pub fn begin(&self) -> Option<f64> {
        (self.timings_ns.len() < EAGER_TIMINGS || self.timed_at.is_none_or(|at| at.elapsed() > RETIME_AFTER))
            .then(time_null_syscall)
    }

    pub fn finish(&mut self, alone_ns: f64) {
        self.timings_ns.truncate(TIMINGS_KEPT - 1);
        self.timings_ns.push_front((alone_ns, time_null_syscall() - alone_ns));
        self.timed_at = Some(Instant::now());
        self.null_syscall_ns = middle_mean(self.timings_ns.iter().map(|timing| timing.0).collect());
        let added_ns = middle_mean(self.timings_ns.iter().map(|timing| timing.1).collect());
        self.call_ns = added_ns.max(0.05 * self.null_syscall_ns).max(LEAST_COST_NS);
    }
}

/// The mean without the highest and lowest quarter, which an interrupt can put far out.
fn middle_mean(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let cut = (values.len() + 1) / 4;
    values[cut..values.len() - cut].iter().sum::<f64>() / (values.len() - 2 * cut).max(1) as f64
}

/// The least disturbed of a few short batches, about 0.1 ms in all.
fn time_null_syscall() -> f64 {
    let batch_ns = |calls: u32| {
        let start = Instant::now();
        (0..calls).for_each(|_| null_syscall());
        start.elapsed().as_nanos() as f64 / f64::from(calls)
    };
    batch_ns(8);
    // Whole sampling periods, so that with the perf source each batch pays for its samples.
    let periods = if batch_ns(8) > 2000.0 { 1 } else { 2 };
    (0..4).map(|_| batch_ns(periods * SAMPLE_PERIOD as u32)).fold(f64::MAX, f64::min)
}

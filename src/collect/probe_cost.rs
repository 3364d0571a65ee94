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
    /// A null syscall alone, and with the probe on.
    timings_ns: VecDeque<(f64, f64)>,
    timed_at: Option<Instant>,
    pub call_ns: f64,
    pub null_syscall_ns: f64,
}

impl ProbeCost {
    /// Call before attaching. If a timing is due, pass its result to `finish` after attaching.
    pub fn begin(&self) -> Option<f64> {
        (self.timings_ns.len() < EAGER_TIMINGS
            || self.timed_at.is_none_or(|at| at.elapsed() > RETIME_AFTER))
        .then(time_null_syscall)
    }

    pub fn finish(&mut self, alone_ns: f64) {
        self.timed_at = Some(Instant::now());
        self.add(alone_ns, time_null_syscall());
    }

    fn add(&mut self, alone_ns: f64, probed_ns: f64) {
        self.timings_ns.truncate(TIMINGS_KEPT - 1);
        self.timings_ns.push_front((alone_ns, probed_ns));
        let timings = || self.timings_ns.iter();
        self.null_syscall_ns = middle_mean(timings().map(|(alone_ns, _)| *alone_ns).collect());
        let added_ns = middle_mean(
            timings()
                .map(|(alone_ns, probed_ns)| probed_ns - alone_ns)
                .collect(),
        );
        // A pair can be spoilt by a slow moment before attaching; the best of each side seldom is.
        let best_ns = timings().fold((f64::MAX, f64::MAX), |best, timing| {
            (best.0.min(timing.0), best.1.min(timing.1))
        });
        self.call_ns = added_ns
            .max(best_ns.1 - best_ns.0)
            .max(0.05 * self.null_syscall_ns)
            .max(LEAST_COST_NS);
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
    (0..4)
        .map(|_| batch_ns(periods * SAMPLE_PERIOD as u32))
        .fold(f64::MAX, f64::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_moments_before_attaching_do_not_make_the_probe_look_free() {
        let mut cost = ProbeCost::default();
        [(340.0, 350.0), (200.0, 350.0), (360.0, 355.0)]
            .into_iter()
            .for_each(|(alone, probed)| cost.add(alone, probed));
        assert_eq!(cost.call_ns, 150.0);
    }
}

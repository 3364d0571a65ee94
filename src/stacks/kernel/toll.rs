//! What the attached probe adds to each syscall here, timed just before and just after each attach.

use std::time::Instant;

use crate::sys::entries::null_syscall;

const CALLS_PER_BATCH: u32 = 24;
const BATCHES: usize = 4;
const TIMINGS_KEPT: usize = 15;

#[derive(Default)]
pub struct Toll {
    alone_s: Vec<f64>,
    probed_s: Vec<f64>,
}

impl Toll {
    pub fn time_alone(&mut self) {
        add_timing(&mut self.alone_s);
    }

    pub fn time_probed(&mut self) {
        add_timing(&mut self.probed_s);
    }

    pub fn null_syscall_s(&self) -> f64 {
        median(&self.alone_s)
    }

    /// A slow moment before attaching must not make the probe look free, so the best timings of the
    /// two sides are compared as well.
    pub fn per_syscall_s(&self) -> f64 {
        let best = |timings: &[f64]| timings.iter().copied().reduce(f64::min).unwrap_or(0.0);
        (median(&self.probed_s) - median(&self.alone_s))
            .max(best(&self.probed_s) - best(&self.alone_s))
            .max(0.1 * self.null_syscall_s())
    }
}

/// Keeps the least disturbed of a few short batches.
fn add_timing(timings_s: &mut Vec<f64>) {
    let mut best_s = f64::MAX;
    for _ in 0..BATCHES {
        let start = Instant::now();
        for _ in 0..CALLS_PER_BATCH {
            null_syscall();
        }
        best_s = best_s.min(start.elapsed().as_secs_f64() / f64::from(CALLS_PER_BATCH));
    }
    timings_s.insert(0, best_s);
    timings_s.truncate(TIMINGS_KEPT);
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len() / 2).copied().unwrap_or(0.0)
}

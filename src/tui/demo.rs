//! The state of the Curve view's demo: what the load is doing, and what it did before the last change.

use crate::bench::load::{Point, Reading};
use crate::model::host::Host;

const READINGS_KEPT: usize = 12;

#[derive(Clone)]
pub struct Side {
    pub point: Point,
    pub readings: Vec<Reading>,
    pub dtlb_walks_per_s: Option<f64>,
}

impl Side {
    fn new(point: Point) -> Self {
        Self {
            point,
            readings: Vec::new(),
            dtlb_walks_per_s: None,
        }
    }

    /// Mean reads a second, and twice its standard error as a share of it.
    pub fn throughput(&self) -> Option<(f64, f64)> {
        let count = Some(self.readings.len() as f64).filter(|count| *count >= 3.0)?;
        let mean = self
            .readings
            .iter()
            .map(|reading| reading.reads_per_s)
            .sum::<f64>()
            / count;
        let squares: f64 = self
            .readings
            .iter()
            .map(|reading| (reading.reads_per_s / mean - 1.0).powi(2))
            .sum();
        (mean > 0.0).then(|| (mean, 2.0 * (squares / (count - 1.0) / count).sqrt()))
    }
}

pub struct Demo {
    pub before: Option<Side>,
    pub now: Side,
}

impl Demo {
    pub fn new() -> Self {
        Self {
            before: None,
            now: Side::new(Point::DEFAULT),
        }
    }

    pub fn change(&mut self, change: impl FnOnce(&mut Point)) {
        let mut point = self.now.point;
        change(&mut point);
        point.syscalls_per_s = point.syscalls_per_s.clamp(1_562.5, 800_000.0);
        point.working_set_bytes = point.working_set_bytes.clamp(64 << 10, 256 << 20);
        let last = std::mem::replace(&mut self.now, Side::new(point));
        // Keys pressed in quick succession count as one change.
        if last.throughput().is_some() {
            self.before = Some(last);
        }
    }

    pub fn add(&mut self, reading: Reading) {
        let readings = &mut self.now.readings;
        readings.push(reading);
        readings.drain(..readings.len().saturating_sub(READINGS_KEPT));
    }

    /// The load to run. Where every syscall flushes anyway, making no call stands in for PCID.
    pub fn load_for(&self, host: &Host) -> Point {
        match self.now.point {
            point if !host.flushes_at_each_entry() => point,
            point @ Point { flush: true, .. } => Point {
                flush: false,
                ..point
            },
            point => Point {
                syscalls_per_s: 0.0,
                ..point
            },
        }
    }
}

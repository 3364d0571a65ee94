//! The demo's load. Like a real program, it does a fixed amount of work between calls. It spends
//! most of its time on the chosen combination of TLB and page size, and visits the other three every
//! few milliseconds, so that all four are timed under the same neighbours.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::conditions::pin_to_idlest;
use super::load::Point;
use super::memory::{Flusher, Reader};
use super::sweep::{Before, time_reads};
use crate::model::host::Host;
use crate::model::profile::median;

pub const PROCESS_NAME: &std::ffi::CStr = c"demo";

const CHOSEN_TIME: Duration = Duration::from_millis(6);
const VISIT_TIME: Duration = Duration::from_millis(1);

/// What the reads between two calls took.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gaps {
    pub kept_ns: f64,
    pub flushed_ns: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub pid: u32,
    pub cpu: u32,
    pub reads_per_call: u32,
    pub small_pages: Gaps,
    /// `None` if the kernel granted none.
    pub huge_pages: Option<Gaps>,
}

pub struct DemoLoad {
    point: Point,
    /// On small pages, and then on huge ones if there are any.
    readers: Vec<Reader>,
    flusher: Flusher,
    /// What keeps the TLB, and what empties it.
    calls: [Before; 2],
    reads_per_call: u32,
    cpu: u32,
}

impl DemoLoad {
    pub fn new(host: &Host, point: Point, cpus: Option<&[u32]>) -> Result<Self> {
        let cpu = pin_to_idlest(cpus)?;
        let mut readers = vec![point.reader(false)?];
        readers.extend(point.reader(true).ok().filter(Reader::has_huge_pages));
        let mut load = Self {
            point,
            readers,
            flusher: Flusher::new()?,
            // Where every syscall flushes anyway, making no call stands in for PCID.
            calls: match host.flushes_at_each_entry() {
                true => [Before::Nothing, Before::Syscall],
                false => [Before::Syscall, Before::Flush],
            },
            reads_per_call: 4096,
            cpu,
        };
        load.set_pace()?;
        Ok(load)
    }

    /// Finds the work that gives the rate asked for, on small pages with the TLB kept.
    fn set_pace(&mut self) -> Result<()> {
        const ROUNDS: usize = 9;
        let mut timings_ns = Vec::new();
        for _ in 0..ROUNDS {
            timings_ns.push(self.gap_ns(0, false, VISIT_TIME)?);
        }
        let read_ns = median(timings_ns).unwrap_or(1.0) / f64::from(self.reads_per_call);
        let reads = 1e9 / self.point.syscalls_per_s / read_ns;
        self.reads_per_call = (reads as u32).clamp(1, 1 << 24);
        Ok(())
    }

    fn gap_ns(&mut self, reader: usize, flush: bool, time: Duration) -> Result<f64> {
        let reader = &mut self.readers[reader];
        let before = self.calls[usize::from(flush)];
        // The other side has had the caches and the TLB, so the first moments don't count.
        time_reads(
            reader,
            &mut self.flusher,
            before,
            self.reads_per_call,
            time / 5,
        )?;
        Ok(time_reads(
            reader,
            &mut self.flusher,
            before,
            self.reads_per_call,
            time,
        )?)
    }

    pub fn run_for(&mut self, time: Duration) -> Result<Reading> {
        let chosen = (
            usize::from(self.point.huge_pages).min(self.readers.len() - 1),
            self.point.flush,
        );
        let mut timings_ns = vec![[Vec::new(), Vec::new()]; self.readers.len()];
        let start = Instant::now();
        while start.elapsed() < time || timings_ns[0][0].is_empty() {
            for (reader, by_tlb) in timings_ns.iter_mut().enumerate() {
                for flush in [false, true] {
                    let stay = if (reader, flush) == chosen {
                        CHOSEN_TIME
                    } else {
                        VISIT_TIME
                    };
                    // Each timing is as long as a visit, so that all are as likely to be disturbed.
                    for _ in 0..stay.as_micros() / VISIT_TIME.as_micros() {
                        by_tlb[usize::from(flush)].push(self.gap_ns(reader, flush, VISIT_TIME)?);
                    }
                }
            }
        }
        let mut gaps = timings_ns.into_iter().map(|[kept, flushed]| Gaps {
            kept_ns: median(kept).unwrap_or(0.0),
            flushed_ns: median(flushed).unwrap_or(0.0),
        });
        Ok(Reading {
            pid: std::process::id(),
            cpu: self.cpu,
            reads_per_call: self.reads_per_call,
            small_pages: gaps
                .next()
                .ok_or(std::io::Error::other("nothing was timed"))?,
            huge_pages: gaps.next(),
        })
    }
}

//! A perf buffer for each CPU. Besides samples it brings each exec, fork and new mapping, so that
//! a process can be unwound after it has ended.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use perf_event::events::Software;
use perf_event::{Builder, Clock, Counter, SampleFlag, Sampler};

use super::records::{self, Extra, REGISTER_MASK, Record};
use crate::sys::capture::wait_for_any;

/// Enough for a function with a 16 KiB buffer and its callers.
const STACK_BYTES: u32 = 32 << 10;
const BYTES_FOR_ALL_CPUS: usize = 32 << 20;
const SMALLEST_BYTES: usize = 256 << 10;
/// This holds all the samples of a window, so the reader can sleep through it.
const LARGEST_BYTES: usize = 8 << 20;
/// What any user may lock for each CPU, by `kernel.perf_event_mlock_kb`'s default.
const UNPRIVILEGED_BYTES: usize = 512 << 10;

pub struct Rings {
    extra: Extra,
    bytes: usize,
    kernel_frames: bool,
    rings: Vec<(u32, Sampler)>,
}

impl Rings {
    pub(super) fn new(cpu_count: usize, extra: Extra, kernel_frames: bool) -> Self {
        let share = BYTES_FOR_ALL_CPUS / cpu_count.max(1).next_power_of_two();
        Self {
            extra,
            bytes: match extra {
                Extra::Note => share.clamp(SMALLEST_BYTES, LARGEST_BYTES),
                Extra::Period => UNPRIVILEGED_BYTES,
            },
            kernel_frames,
            rings: Vec::new(),
        }
    }

    /// An event whose records `records::parse` can read.
    pub(super) fn builder(&self, event: Software, cpu: u32) -> Builder<'static> {
        let extra = match self.extra {
            Extra::Note => SampleFlag::RAW,
            Extra::Period => SampleFlag::PERIOD,
        };
        let user = SampleFlag::REGS_USER | SampleFlag::STACK_USER;
        let mut builder = Builder::new(event);
        builder
            .one_cpu(cpu as usize)
            .sample(SampleFlag::TID | SampleFlag::TIME | SampleFlag::CALLCHAIN | user | extra)
            .sample_regs_user(REGISTER_MASK)
            .sample_stack_user(STACK_BYTES)
            .exclude_callchain_user(true)
            .exclude_callchain_kernel(!self.kernel_frames)
            .sample_id_all(true)
            .clockid(Clock::MONOTONIC)
            .mmap(true)
            .mmap2(true)
            .comm(true)
            .comm_exec(true)
            .task(true)
            .wakeup_watermark(self.bytes / 2);
        builder
    }

    /// Gives the event a buffer, which becomes the CPU's.
    pub(super) fn add(&mut self, cpu: u32, event: Counter) -> io::Result<RawFd> {
        let ring = event.sampled(self.bytes)?;
        let descriptor = ring.as_raw_fd();
        self.rings.push((cpu, ring));
        Ok(descriptor)
    }

    /// Returns early, with true, if a buffer needs emptying.
    pub fn wait(&self, longest: Duration) -> bool {
        wait_for_any(self.rings.iter().map(|(_, ring)| ring), longest)
    }

    /// Takes what the buffers hold, oldest first.
    pub fn drain(&mut self) -> Vec<Record> {
        let mut all = Vec::new();
        for (cpu, ring) in &mut self.rings {
            // A writer that keeps up with the reader must not hold it here.
            let mut room = self.bytes;
            while let Some(record) = ring.next_record() {
                let body = record.to_contiguous();
                all.extend(records::parse(
                    record.ty(),
                    record.misc(),
                    &body,
                    *cpu,
                    self.extra,
                ));
                room = room.saturating_sub(body.len());
                if room == 0 {
                    break;
                }
            }
        }
        all.sort_by_key(|record| record.time_ns);
        all
    }
}

//! The perf source, for hosts without BPF: the `sys_enter` tracepoint counts each CPU's syscalls,
//! and one call in 31 is sampled for its process and number.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;

use perf_event::data::{Record, Sample};
use perf_event::{SampleFlag, Sampler};

use super::group::{Event, TRACEPOINT};
use super::tracefs::{self, Tracepoint};
use crate::model::observation::{Ending, Watching};
use crate::model::reason::{Facility, Reason};
use crate::model::sample::Source;
use crate::model::syscall::{Abi, SyscallCount, SyscallId, combine_calls};
use crate::sources::denial;
use crate::sources::probe::{Hooks, Limits, Probe, Progress, Work};
use crate::sources::traces::Traces;
use crate::sys::ring;
use crate::text::human::text_from_bytes;

/// A prime, so that a loop of a few calls is not always caught at the same one.
const SAMPLE_PERIOD: u64 = 31;
/// 50 ms of samples at a million calls a second, and within the default locked-memory allowance.
const RING_BYTES: usize = 256 << 10;
/// Asking for any one register brings the task's ABI with it.
const FIRST_REGISTER: u64 = 1;
const REGISTERS_ARE_32_BIT: u64 = 1;

struct CpuRing {
    cpu: u32,
    ring: Sampler,
    /// Of the event's running count, how much has been reported as work, and entered in traces.
    reported_calls: u64,
    entered_calls: u64,
    samples: BTreeMap<(u32, SyscallId), u64>,
}

pub struct PerfProbe {
    tracepoint: Tracepoint,
    online: Vec<u32>,
    /// Empty while detached.
    rings: Vec<CpuRing>,
    watching: Option<Watching>,
    /// From rings that have since been closed.
    unreported_work: Vec<Work>,
    traces: Traces,
}

impl PerfProbe {
    pub fn open() -> Result<Self, Reason> {
        Ok(Self {
            tracepoint: tracefs::find_syscall_entry()?,
            online: Vec::new(),
            rings: Vec::new(),
            watching: None,
            unreported_work: Vec::new(),
            traces: Traces::default(),
        })
    }

    fn open_ring(&self, cpu: u32) -> io::Result<CpuRing> {
        let event = Event {
            kind: TRACEPOINT,
            config: self.tracepoint.id,
        };
        let counter = event
            .on_cpu(cpu)
            .enabled(self.watching.is_some())
            .sample_period(SAMPLE_PERIOD)
            .sample(SampleFlag::TID | SampleFlag::RAW | SampleFlag::REGS_USER)
            .sample_regs_user(FIRST_REGISTER)
            .comm(true)
            .task(true)
            .wakeup_watermark(RING_BYTES - 1)
            .build()?;
        Ok(CpuRing {
            cpu,
            ring: ring::open(counter, RING_BYTES)?,
            reported_calls: 0,
            entered_calls: 0,
            samples: BTreeMap::new(),
        })
    }

    fn attach(&mut self) -> Result<(), Reason> {
        let mut rings = Vec::new();
        for &cpu in &self.online {
            match self.open_ring(cpu) {
                Ok(ring) => rings.push(ring),
                // A CPU can go offline at any moment.
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {}
                Err(error) => return Err(denial::explain(Facility::PerfTracepoint, &error)),
            }
        }
        self.rings = rings;
        Ok(())
    }

    /// A disabled event still slows every syscall; only closing it takes the tracepoint away.
    fn detach(&mut self) {
        self.unreported_work = self.progress().work;
        self.enter_samples();
        self.rings.clear();
    }

    fn enter_samples(&mut self) {
        let Some(watching) = self.watching else {
            return;
        };
        for ring in &mut self.rings {
            let calls = ring.read(self.tracepoint, &mut self.traces);
            ring.share_out(calls, watching, &mut self.traces);
        }
    }
}

fn caller_and_syscall(sample: &Sample, tracepoint: Tracepoint) -> Option<(u32, SyscallId)> {
    let number = sample
        .raw()?
        .get(tracepoint.number_offset..)?
        .first_chunk()?;
    let is_32_bit = sample
        .regs_user()
        .is_some_and(|registers| registers.abi.0 == REGISTERS_ARE_32_BIT);
    let id = SyscallId {
        abi: Abi::of_this_machine(is_32_bit),
        number: i32::from_le_bytes(*number),
    };
    Some((sample.pid()?, id))
}

impl CpuRing {
    /// Empties the ring, and returns the event's running count.
    fn read(&mut self, tracepoint: Tracepoint, traces: &mut Traces) -> u64 {
        let calls = self.ring.read().unwrap_or_else(|error| {
            log::warn!("can't read CPU {}'s syscall count: {error}", self.cpu);
            self.reported_calls.max(self.entered_calls)
        });
        while let Some(record) = self.ring.next_record() {
            match record.parse_record() {
                Ok(Record::Sample(sample)) => {
                    if let Some(key) = caller_and_syscall(&sample, tracepoint) {
                        *self.samples.entry(key).or_default() += 1;
                    }
                }
                Ok(Record::Comm(comm)) if comm.pid == comm.tid && comm.pid != 0 => {
                    let name = text_from_bytes(&comm.comm);
                    let trace = traces.note_exec(comm.pid, &name);
                    trace.name = Some(name.into());
                    trace.named_ns = 1;
                }
                Ok(Record::Fork(fork)) if fork.pid == fork.tid && fork.pid != 0 => {
                    traces.of(fork.pid).parent = Some(fork.ppid);
                }
                Ok(Record::Exit(exit)) if exit.pid == exit.tid && exit.pid != 0 => {
                    traces.of(exit.pid).ending = Some(Ending::Exit);
                }
                Ok(Record::Lost(lost)) => traces.dropped += lost.lost,
                Ok(_) => {}
                Err(error) => log::warn!("a syscall sample is malformed: {error}"),
            }
        }
        calls
    }

    /// Shares the CPU's exact count out among its samples.
    fn share_out(&mut self, running_calls: u64, watching: Watching, traces: &mut Traces) {
        let mut calls_left = running_calls.saturating_sub(self.entered_calls);
        self.entered_calls = running_calls;
        let mut samples_left: u64 = self.samples.values().sum();
        for ((pid, id), samples) in std::mem::take(&mut self.samples) {
            let calls =
                (u128::from(calls_left) * u128::from(samples) / u128::from(samples_left)) as u64;
            calls_left -= calls;
            samples_left -= samples;
            let traced = &mut traces.of(pid).traced;
            let counts = traced.on_cpu(self.cpu).calls_mut(watching);
            counts.push(SyscallCount { id, calls });
            combine_calls(counts);
            if watching == Watching::Window {
                traced.window_work += calls as f64;
            }
        }
        traces.add_unattributed(self.cpu, watching, calls_left);
    }
}

impl Probe for PerfProbe {
    fn source(&self) -> Source {
        Source::Perf
    }

    fn calls_per_sample(&self) -> u64 {
        SAMPLE_PERIOD
    }

    fn set_hooks(&mut self, hooks: Hooks) -> Result<(), Reason> {
        if !hooks.calls {
            self.detach();
        } else if self.rings.is_empty() {
            self.attach()?;
        }
        Ok(())
    }

    fn watch(&mut self, watching: Option<Watching>, _: Limits) {
        for CpuRing { ring, cpu, .. } in &mut self.rings {
            let switched = if watching.is_some() {
                ring.enable()
            } else {
                ring.disable()
            };
            if let Err(error) = switched {
                log::warn!("can't switch CPU {cpu}'s syscall event: {error}");
            }
        }
        self.enter_samples();
        self.watching = watching;
    }

    fn progress(&mut self) -> Progress {
        let mut work = std::mem::take(&mut self.unreported_work);
        for ring in &mut self.rings {
            let running_calls = ring.read(self.tracepoint, &mut self.traces);
            let calls = running_calls.saturating_sub(ring.reported_calls) as f64;
            ring.reported_calls = running_calls;
            work.push(Work {
                cpu: ring.cpu,
                calls,
                ..Work::default()
            });
        }
        Progress {
            work,
            ..Progress::default()
        }
    }

    fn take_traces(&mut self) -> Traces {
        self.enter_samples();
        std::mem::take(&mut self.traces)
    }

    fn follow_cpus(&mut self, online: &[u32], _: &[(u32, RawFd)]) {
        self.online = online.to_vec();
        if !self.rings.is_empty() {
            self.detach();
            if let Err(reason) = self.attach() {
                log::warn!("can't attach to the CPUs that are now online: {reason:?}");
            }
        }
    }
}

//! The perf source, for hosts without BPF: the `sys_enter` tracepoint counts each CPU's syscalls,
//! and one call in 31 is sampled for its process and number.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;

use perf_event::data::Record;
use perf_event::{SampleFlag, Sampler};
use procfs::process::Process;

use super::bpf::NATIVE_ABI;
use super::ledger::Ledger;
use super::perf_group::{Event, TRACEPOINT};
use super::tap::{Activity, Tap};
use crate::model::reason::{Facility, Reason};
use crate::model::syscall::{SyscallCount, SyscallId, combine_calls};
use crate::sources::denial;
use crate::text::human::text_from_bytes;

/// A prime, so that a loop of a few calls is not always caught at the same one.
pub const SAMPLE_PERIOD: u64 = 31;
/// 50 ms of samples at 1.5 million calls a second, and within the default locked-memory allowance.
const RING_BYTES: usize = 256 << 10;

#[derive(Default)]
struct CpuTap {
    ring: Option<Sampler>,
    /// Calls in earlier windows, and in the open one.
    closed_calls: u64,
    open_calls: u64,
    entered_calls: u64,
    samples: BTreeMap<(u32, i32), u64>,
}

pub struct PerfTap {
    event: Event,
    cpus: BTreeMap<u32, CpuTap>,
    online: Vec<u32>,
}

impl PerfTap {
    pub fn open(online: &[u32]) -> Result<Self, Reason> {
        Ok(Self {
            event: Event {
                kind: TRACEPOINT,
                config: tracepoint_id()?,
            },
            cpus: BTreeMap::new(),
            online: online.to_vec(),
        })
    }

    fn open_ring(&self, cpu: u32) -> io::Result<Sampler> {
        let mut builder = self.event.on_cpu(cpu);
        builder
            .enabled(false)
            .sample_period(SAMPLE_PERIOD)
            .sample(SampleFlag::TID | SampleFlag::RAW)
            .comm(true)
            .task(true);
        builder
            .wakeup_watermark(RING_BYTES - 1)
            .build()?
            .sampled(RING_BYTES)
    }
}

fn tracepoint_id() -> Result<u64, Reason> {
    let mounts = Process::myself()
        .and_then(|me| me.mountinfo())
        .map(|mounts| mounts.0)
        .unwrap_or_default();
    let folders = mounts
        .iter()
        .filter_map(|mount| match mount.fs_type.as_str() {
            "tracefs" => Some(mount.mount_point.clone()),
            "debugfs" => Some(mount.mount_point.join("tracing")),
            _ => None,
        });
    let mut problem = Reason::TracefsUnmounted;
    for folder in folders.collect::<Vec<PathBuf>>() {
        problem = match std::fs::read_to_string(folder.join("events/raw_syscalls/sys_enter/id")) {
            Ok(id) => {
                return id.trim().parse().map_err(|_| Reason::NoSyscallTracepoints);
            }
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                denial::explain(Facility::PerfTracepoint, &error)
            }
            Err(_) if denial::is_locked_down() => Reason::Lockdown,
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Reason::TracefsUnreadable(folder.display().to_string().into())
            }
            Err(_) => Reason::NoSyscallTracepoints,
        };
    }
    Err(problem)
}

impl CpuTap {
    fn read(&mut self, ledger: &mut Ledger) {
        let Some(ring) = &mut self.ring else { return };
        self.open_calls = ring.read().unwrap_or(self.open_calls);
        while let Some(record) = ring.next_record() {
            match record.parse_record() {
                Ok(Record::Sample(sample)) => {
                    // The syscall's number follows the 8 bytes that every tracepoint starts with.
                    let number = sample
                        .raw()
                        .and_then(|raw| raw.get(8..12)?.try_into().ok())
                        .map(i32::from_le_bytes);
                    if let Some(key) = sample.pid().zip(number) {
                        *self.samples.entry(key).or_default() += 1;
                    }
                }
                Ok(Record::Comm(comm)) if comm.pid == comm.tid && comm.pid != 0 => {
                    let tally = ledger.process(comm.pid);
                    (tally.name, tally.named_ns, tally.execed) =
                        (Some(text_from_bytes(&comm.comm)), 1, true);
                }
                Ok(Record::Fork(fork)) if fork.pid == fork.tid && fork.pid != 0 => {
                    ledger.process(fork.pid).parent = Some(fork.ppid)
                }
                Ok(Record::Exit(exit)) if exit.pid == exit.tid && exit.pid != 0 => {
                    ledger.process(exit.pid).exited = true
                }
                Ok(Record::Lost(lost)) => ledger.dropped += lost.lost,
                _ => {}
            }
        }
    }

    /// Shares the CPU's exact count out among its samples.
    fn enter(&mut self, cpu: u32, ledger: &mut Ledger) {
        let all_calls = self.closed_calls + self.open_calls;
        let mut calls_left =
            all_calls - std::mem::replace(&mut self.entered_calls, all_calls).min(all_calls);
        let mut samples_left: u64 = self.samples.values().sum();
        for ((pid, number), samples) in std::mem::take(&mut self.samples) {
            let calls =
                (u128::from(calls_left) * u128::from(samples) / u128::from(samples_left)) as u64;
            (calls_left, samples_left) = (calls_left - calls, samples_left - samples);
            let counts = &mut ledger.process(pid).on_cpu(cpu).syscalls;
            counts.push(SyscallCount {
                id: SyscallId {
                    abi: NATIVE_ABI,
                    number,
                },
                calls,
            });
            combine_calls(counts);
        }
        if calls_left > 0 {
            let unsampled = SyscallCount {
                id: SyscallId::UNKNOWN,
                calls: calls_left,
            };
            ledger
                .process(Ledger::UNATTRIBUTED)
                .on_cpu(cpu)
                .syscalls
                .push(unsampled);
        }
    }
}

impl Tap for PerfTap {
    fn attach(&mut self) -> Result<(), Reason> {
        let opened = self.online.iter().map(|&cpu| (cpu, self.open_ring(cpu)));
        // A CPU can go offline at any moment.
        let present = opened.filter(|(_, ring)| {
            !ring
                .as_ref()
                .is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV))
        });
        let rings: io::Result<Vec<_>> = present.map(|(cpu, ring)| Ok((cpu, ring?))).collect();
        for (cpu, mut ring) in
            rings.map_err(|error| denial::explain(Facility::PerfTracepoint, &error))?
        {
            let _ = ring.enable();
            self.cpus.entry(cpu).or_default().ring = Some(ring);
        }
        Ok(())
    }

    fn detach(&mut self, ledger: &mut Ledger) {
        self.cpus
            .values_mut()
            .filter_map(|tap| tap.ring.as_mut())
            .for_each(|ring| drop(ring.disable()));
        self.cpus.values_mut().for_each(|tap| tap.read(ledger));
        // A disabled event still slows every syscall; only closing it takes the tracepoint away.
        for tap in self.cpus.values_mut() {
            tap.closed_calls += std::mem::take(&mut tap.open_calls);
            tap.ring = None;
        }
    }

    fn activity(&mut self, ledger: &mut Ledger) -> Vec<Activity> {
        let activity = |tap: &mut CpuTap| {
            tap.read(ledger);
            Activity {
                calls: tap.closed_calls + tap.open_calls,
                hook_work: 0,
            }
        };
        self.cpus.values_mut().map(activity).collect()
    }

    fn drain(&mut self, ledger: &mut Ledger) {
        for (cpu, tap) in &mut self.cpus {
            tap.read(ledger);
            tap.enter(*cpu, ledger);
        }
    }

    fn follow_cpus(&mut self, online: &[u32], _: &[(u32, RawFd)], ledger: &mut Ledger) {
        self.online = online.to_vec();
        if self.cpus.values().any(|tap| tap.ring.is_some()) {
            self.detach(ledger);
            let _ = self.attach();
        }
    }
}

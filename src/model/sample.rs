//! The counts of one interval, before any rate or cost is worked out.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::counters::{Group, Reading};
use super::syscall::SyscallId;
use super::value::{Quality, Reason};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    pub end_unix_ms: u64,
    /// By the monotonic clock, so a clock step or a suspend changes no rate.
    pub elapsed_ns: u64,
    pub cpus: Vec<CpuSample>,
    pub processes: Vec<ProcessSample>,
    /// The threads of the one process that the screen has opened.
    pub threads: Vec<ThreadSample>,
    /// The host's totals from /proc, for when there is no exact count per CPU.
    pub host_switches: Option<u64>,
    pub host_faults: Option<u64>,
    pub probe: ProbeSample,
    /// Why each missing count is missing.
    pub gaps: BTreeMap<Gap, Arc<str>>,
    pub scope: Scope,
}

impl Sample {
    /// The share of the CPU time that went to processes whose syscalls are unknown.
    pub fn unseen_share(&self) -> f64 {
        let cpu_ns = |process: &ProcessSample| process.cpu_ns.unwrap_or(0) as f64;
        let unseen_ns: f64 = self
            .processes
            .iter()
            .filter(|process| process.syscalls.is_none())
            .map(cpu_ns)
            .sum();
        unseen_ns / self.processes.iter().map(cpu_ns).sum::<f64>().max(1.0)
    }

    pub fn why_missing(&self, gap: Gap) -> Reason {
        self.gaps.get(&gap).map_or(
            Reason::Fixed("it was not counted in this interval"),
            |why| Reason::Found(why.clone()),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    Busy,
    Syscalls,
    SoftwareEvents,
    Interrupts,
    Ipc,
    Walks,
    WalkCycles,
    Llc,
    /// Some processes can't be seen at all.
    Processes,
}

impl Gap {
    pub fn of_group(group: Group) -> Self {
        match group {
            Group::Ipc => Self::Ipc,
            Group::DtlbWalks | Group::ItlbWalks => Self::Walks,
            Group::DtlbCycles | Group::ItlbCycles => Self::WalkCycles,
            Group::Llc | Group::SharedLlc => Self::Llc,
        }
    }
}

/// What a sample has been narrowed to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    pub cpus: Option<Vec<u32>>,
    /// Such as `pid 4211`, when only some processes are in the sample.
    pub processes: Option<String>,
}

impl Scope {
    pub fn has_cpu(&self, cpu: u32) -> bool {
        self.cpus
            .as_ref()
            .is_none_or(|cpus| cpus.binary_search(&cpu).is_ok())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpuSample {
    pub cpu: u32,
    pub busy_ns: Option<u64>,
    /// The part of busy time in user mode, where an interrupt switches page tables.
    pub user_ns: u64,
    pub syscalls: Option<u64>,
    pub switches: Option<u64>,
    pub faults: Option<u64>,
    pub interrupts: Option<u64>,
    pub counters: Vec<Reading>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SyscallCount {
    pub id: SyscallId,
    pub calls: u64,
}

/// Sorts by syscall and adds up repeats.
pub fn combine_calls(counts: &mut Vec<SyscallCount>) {
    counts.sort_unstable_by_key(|count| count.id);
    counts.dedup_by(|repeat, first| {
        let same = repeat.id == first.id;
        if same {
            first.calls = first.calls.saturating_add(repeat.calls);
        }
        same
    });
    counts.retain(|count| count.calls > 0);
}

/// Memory that a process touched while it was measured.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WorkingSet {
    pub referenced_bytes: u64,
    pub data_bytes: u64,
    pub data_huge_bytes: u64,
    pub text_bytes: u64,
    pub text_huge_bytes: u64,
}

impl WorkingSet {
    pub fn data_huge_pct(&self) -> Option<f64> {
        (self.data_bytes > 0).then(|| 100.0 * self.data_huge_bytes as f64 / self.data_bytes as f64)
    }

    pub fn text_huge_pct(&self) -> Option<f64> {
        (self.text_bytes > 0).then(|| 100.0 * self.text_huge_bytes as f64 / self.text_bytes as f64)
    }

    /// The TLB entries that it takes to map the referenced memory.
    pub fn tlb_entries(&self) -> f64 {
        let resident = self.data_bytes as f64 + self.text_bytes as f64;
        let huge_share = ((self.data_huge_bytes as f64 + self.text_huge_bytes as f64)
            / resident.max(1.0))
        .min(1.0);
        self.referenced_bytes as f64 / 4096.0 * (1.0 - huge_share + huge_share / 512.0)
    }
}

/// Who a process is. It changes seldom, so samples share it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    /// 0 for the row that holds what could not be put down to any process.
    pub pid: u32,
    /// The process is outside kptitop's PID namespace, so `pid` is the host's number for it.
    pub pid_is_hosts: bool,
    pub name: Arc<str>,
    pub cgroup: Option<Arc<str>>,
    /// Kernel threads never switch to user page tables, so they pay nothing.
    pub kernel_thread: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProcessSample {
    pub who: Identity,
    pub exited: bool,
    pub cpu_ns: Option<u64>,
    pub switches: Option<u64>,
    pub faults: Option<u64>,
    /// The quality of the three counts above.
    pub accounts: Quality,
    pub syscalls: Option<Vec<SyscallCount>>,
    pub syscall_quality: Quality,
    /// The standard error of sampled syscall counts.
    pub syscall_error_pct: u8,
    /// Bytes read and written, for the busiest few processes.
    pub io_bytes: Option<u64>,
    pub resident_bytes: Option<u64>,
    pub working_set: Option<WorkingSet>,
    /// Used to narrow a live sample; not recorded.
    pub live: LiveDetail,
}

impl ProcessSample {
    pub fn total_calls(&self) -> Option<u64> {
        Some(
            self.syscalls
                .as_ref()?
                .iter()
                .fold(0, |sum, count| count.calls.saturating_add(sum)),
        )
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LiveDetail {
    pub parent: Option<u32>,
    /// Its paths in other cgroup hierarchies than the one that names it.
    pub other_cgroups: Vec<Arc<str>>,
    pub by_cpu: Vec<CpuShare>,
    /// `by_cpu` holds counts, and not just weights.
    pub placed_exactly: bool,
}

/// A process's activity on one CPU.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CpuShare {
    pub cpu: u32,
    pub cpu_ns: u64,
    pub switches: u64,
    pub faults: u64,
    pub syscalls: Vec<SyscallCount>,
}

impl CpuShare {
    /// `shares` is kept in order of CPU.
    pub fn find_or_add(shares: &mut Vec<Self>, cpu: u32) -> &mut Self {
        let at = shares
            .binary_search_by_key(&cpu, |share| share.cpu)
            .unwrap_or_else(|at| {
                shares.insert(
                    at,
                    Self {
                        cpu,
                        ..Self::default()
                    },
                );
                at
            });
        &mut shares[at]
    }

    pub fn calls(&self) -> u64 {
        self.syscalls.iter().map(|count| count.calls).sum()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ThreadSample {
    pub pid: u32,
    pub tid: u32,
    pub name: String,
    pub cpu_ns: u64,
    pub switches: u64,
    pub faults: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    Bpf,
    Perf,
    #[default]
    Proc,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Bpf => "bpf",
            Self::Perf => "perf",
            Self::Proc => "proc",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProbeSample {
    pub source: Source,
    /// How long the syscall probe was counting.
    pub watched_ns: u64,
    /// What the probes cost the CPU that paid most, attaching included.
    pub overhead_ns: u64,
    pub dropped: u64,
    /// The quality of each CPU's syscall count.
    pub quality: Quality,
    /// The same for its switches and faults.
    pub event_quality: Quality,
    /// What the probe adds to one call, and an unwatched null syscall, both timed on this host.
    pub call_cost_ns: Option<u32>,
    pub null_syscall_ns: Option<u32>,
}

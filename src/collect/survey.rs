//! Which sources work on this host, and why the others don't.

use super::collector::{hidden_processes, open_tap, read_interrupts};
use super::perf_group::Linux;
use super::pmu::Pmu;
use super::software::SoftwareEvents;
use crate::host::Root;
use crate::model::host::Host;
use crate::model::reason::{Reason, SystemFile};
use crate::model::sample::{Gap, Source};
use crate::model::status::SourceStatus;
use crate::sources::denial;
use crate::sources::procfs::cpu_time::CpuTimes;
use crate::sources::procfs::pid_files::PidView;

/// Tries each source alone. The taps are attached for an instant.
pub fn survey(host: &Host) -> Vec<SourceStatus> {
    denial::raise_limits();
    let online = CpuTimes::read().map(|times| times.online());
    let cpus = online.as_deref().unwrap_or_default();
    let tap_problem = |source| {
        open_tap(source, PidView::detect(), cpus, &[])
            .and_then(|mut tap| tap.attach())
            .err()
    };
    let proc_problem = online
        .as_ref()
        .err()
        .map(|error| Reason::unreadable(SystemFile::Stat, error));
    let pmu_gaps = Pmu::open(Linux, &Root::live(), host, cpus).gaps;
    let status = |name, gives, problem| SourceStatus {
        name,
        gives,
        problem,
    };
    vec![
        status(
            "bpf",
            "syscalls by process, exactly",
            tap_problem(Source::Bpf),
        ),
        status(
            "perf",
            "syscalls by sampling, if BPF fails",
            tap_problem(Source::Perf),
        ),
        status(
            "software_events",
            "switches and faults per CPU",
            SoftwareEvents::open(cpus).err(),
        ),
        status(
            "proc",
            "busy time, interrupts, processes",
            proc_problem
                .or_else(hidden_processes)
                .or(read_interrupts().err()),
        ),
        status("pmu", "IPC", pmu_gaps.get(&Gap::Ipc).cloned()),
        status(
            "tlb_walks",
            "DTLB and ITLB walks",
            pmu_gaps.get(&Gap::Walks).cloned(),
        ),
        status(
            "tlb_walk_cycles",
            "DTLB% and ITLB%",
            pmu_gaps.get(&Gap::WalkCycles).cloned(),
        ),
        status(
            "llc",
            "the last-level cache's hit ratio",
            pmu_gaps.get(&Gap::Llc).cloned(),
        ),
    ]
}

/// Why not even cycles can be counted, if they can't.
pub fn survey_counters(host: &Host) -> Option<Reason> {
    Pmu::open(
        Linux,
        &Root::live(),
        host,
        &host.online_cpus[..host.online_cpus.len().min(1)],
    )
    .gaps
    .remove(&Gap::Ipc)
}

//! Which sources work on this host, and why the others don't.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::host_counts::{read_interrupts, read_times};
use super::probe;
use crate::host::Root;
use crate::model::counters::Group;
use crate::model::host::Host;
use crate::model::reason::Reason;
use crate::model::sample::{CpuSample, Gap, Source, total_of};
use crate::model::status::SourceStatus;
use crate::sources::denial;
use crate::sources::perf::group::Linux;
use crate::sources::perf::pmu::Pmu;
use crate::sources::perf::software::SoftwareEvents;
use crate::sources::procfs::pid_files::{self, PidView};
use crate::sys::memory::Region;

/// Touching this much fresh memory, and then sleeping, moves any live TLB or cache counter.
const EXERCISE_BYTES: usize = 8 << 20;
const EXERCISE_SLEEP: Duration = Duration::from_millis(2);
const EXERCISE_ROUNDS: usize = 5;

/// Tries each source alone. The probes are attached for an instant.
pub fn survey(host: &Host, use_pmu: bool) -> Vec<SourceStatus> {
    denial::raise_limits();
    let times = read_times();
    let cpus = times
        .as_ref()
        .map(|times| times.online())
        .unwrap_or_default();
    let view = PidView::detect();
    let hidden = pid_files::hides_processes().then_some(Reason::Hidepid);
    let mut counters = if use_pmu {
        counter_gaps(host, &cpus)
    } else {
        Pmu::switched_off(Linux).gaps
    };
    let sources = [
        (
            "bpf",
            "syscalls by process, exactly",
            probe::try_attaching(Source::Bpf, view, &cpus).err(),
        ),
        (
            "perf",
            "syscalls by sampling, if BPF fails",
            probe::try_attaching(Source::Perf, view, &cpus).err(),
        ),
        (
            "software_events",
            "switches and faults per CPU",
            SoftwareEvents::open(&cpus).err(),
        ),
        (
            "proc",
            "busy time, interrupts, processes",
            times.err().or(hidden).or(read_interrupts().err()),
        ),
        ("pmu", "IPC", counters.remove(&Gap::Ipc)),
        (
            "tlb_walks",
            "DTLB and ITLB walks",
            counters.remove(&Gap::Walks),
        ),
        (
            "tlb_walk_cycles",
            "DTLB% and ITLB%",
            counters.remove(&Gap::WalkCycles),
        ),
        (
            "llc",
            "the last-level cache's hit ratio",
            counters.remove(&Gap::Llc),
        ),
    ];
    sources
        .map(|(name, gives, problem)| SourceStatus {
            name,
            gives,
            problem,
        })
        .into()
}

/// Why not even cycles can be counted, if they can't.
pub fn survey_counters(host: &Host) -> Option<Reason> {
    counter_gaps(host, &host.online_cpus).remove(&Gap::Ipc)
}

/// An event can open and never count, so each is watched over some work before it is said to work.
fn counter_gaps(host: &Host, cpus: &[u32]) -> BTreeMap<Gap, Reason> {
    let mut cpus = cpus.to_vec();
    cpus.retain(|cpu| !host.quiet_cpus.contains(cpu));
    let mut pmu = Pmu::open(Linux, &Root::live(), host, &cpus);
    let mut rows: Vec<_> = cpus
        .iter()
        .map(|&cpu| CpuSample {
            cpu,
            ..CpuSample::default()
        })
        .collect();
    let mut still: BTreeMap<Gap, Reason> = BTreeMap::new();
    for _ in 0..EXERCISE_ROUNDS {
        let start = Instant::now();
        for _ in 0..pmu.shift_count() {
            exercise();
            pmu.rotate();
        }
        pmu.read_into(&mut rows, start.elapsed().as_nanos() as u64);
        still = groups_that_stand_still(&rows);
        if still.is_empty() {
            break;
        }
    }
    still.extend(pmu.gaps);
    still
}

fn exercise() {
    match Region::with_page_size(EXERCISE_BYTES, false) {
        Ok(mut memory) => memory.touch(),
        Err(error) => log::warn!("can't get memory to try the counters on: {error}"),
    }
    std::thread::sleep(EXERCISE_SLEEP);
}

fn groups_that_stand_still(cpus: &[CpuSample]) -> BTreeMap<Gap, Reason> {
    let mut still = BTreeMap::new();
    for group in Group::ALL {
        let is_open = cpus
            .iter()
            .flat_map(|cpu| &cpu.counters)
            .any(|reading| reading.group == group);
        match total_of(group, cpus) {
            Some((total, _)) if total.is_dead(0) => {
                still.insert(Gap::of_group(group), Reason::DeadCounter)
            }
            None if is_open => still.insert(Gap::of_group(group), Reason::NeverScheduled),
            _ => None,
        };
    }
    still
}

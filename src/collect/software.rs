//! Page faults and context switches per CPU, from perf's software events. In a storm they count for
//! only part of each interval, and then share out the host's totals from /proc.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::time::Duration;

use super::perf_group::{Event, GroupReader, Linux, LinuxGroup, SOFTWARE};
use super::sharing::scale_to_total;
use crate::model::reason::{Facility, Reason};
use crate::model::sample::{CpuSample, Sample};
use crate::model::value::Quality;
use crate::sources::denial;
use crate::sys::process::monotonic_time;

const PAGE_FAULTS: Event = Event {
    kind: SOFTWARE,
    config: 2,
};
const CONTEXT_SWITCHES: Event = Event {
    kind: SOFTWARE,
    config: 3,
};

/// What counting one event takes, from a profile of a page-fault loop on an AMD EPYC guest.
const EVENT_COST_NS: f64 = 50.0;
/// Past the first part of the budget the events are rationed, to the second.
const RATION_ABOVE: f64 = 0.5;
const RATION: f64 = 0.1;

pub struct SoftwareEvents {
    groups: BTreeMap<u32, GroupReader<LinuxGroup>>,
    rationed: bool,
    /// When this interval's ration runs out.
    pub stop_at: Option<Duration>,
}

pub struct Counted {
    /// What counting cost the CPU that paid most.
    pub cost_ns: u64,
    /// Some CPU's events had to be opened anew.
    pub reopened: bool,
}

fn open_group(cpu: u32) -> std::io::Result<GroupReader<LinuxGroup>> {
    GroupReader::open(&Linux, cpu, &[PAGE_FAULTS, CONTEXT_SWITCHES])
}

fn dearest_cpus_cost_ns(cpus: &[CpuSample]) -> f64 {
    EVENT_COST_NS
        * cpus
            .iter()
            .map(|cpu| cpu.switches.unwrap_or(0) + cpu.faults.unwrap_or(0))
            .max()
            .unwrap_or(0) as f64
}

impl SoftwareEvents {
    pub fn open(cpus: &[u32]) -> Result<Self, Reason> {
        let groups = cpus
            .iter()
            .map(|&cpu| Ok((cpu, open_group(cpu)?)))
            .collect::<std::io::Result<_>>();
        Ok(Self {
            groups: groups.map_err(|error| denial::explain(Facility::PerfCounters, &error))?,
            rationed: false,
            stop_at: None,
        })
    }

    /// The BPF probe reads these to give each process its faults.
    pub fn fault_counters(&self) -> Vec<(u32, RawFd)> {
        self.groups
            .iter()
            .map(|(cpu, group)| (*cpu, group.leader_fd()))
            .collect()
    }

    pub fn is_rationed(&self) -> bool {
        self.rationed
    }

    pub fn step(&mut self) {
        if self
            .stop_at
            .take_if(|due| monotonic_time() >= *due)
            .is_some()
        {
            self.groups
                .values_mut()
                .for_each(|group| group.set_counting(false));
        }
    }

    /// The sample must already hold the host's totals; they are dropped if every event was counted.
    pub fn fill(&mut self, sample: &mut Sample, budget: Option<f64>) -> Counted {
        let cpus = &mut sample.cpus;
        self.groups
            .retain(|cpu, _| cpus.binary_search_by_key(cpu, |online| online.cpu).is_ok());
        let mut reopened = false;
        for cpu in cpus.iter_mut() {
            if let Some(counts) = self.groups.get_mut(&cpu.cpu).and_then(GroupReader::advance) {
                (cpu.faults, cpu.switches) = (
                    counts.values.first().copied(),
                    counts.values.get(1).copied(),
                );
            } else if let Ok(group) = open_group(cpu.cpu) {
                self.groups.insert(cpu.cpu, group);
                reopened = true;
            }
        }
        let cost_ns = dearest_cpus_cost_ns(cpus) as u64;
        if self.rationed {
            scale_to_total(
                cpus.iter_mut().map(|cpu| &mut cpu.switches),
                sample.host_switches,
                f64::INFINITY,
            );
            scale_to_total(
                cpus.iter_mut().map(|cpu| &mut cpu.faults),
                sample.host_faults,
                f64::INFINITY,
            );
            sample.probe.event_quality = Quality::Sampled;
            self.groups
                .values_mut()
                .for_each(|group| group.set_counting(true));
        } else {
            (sample.host_switches, sample.host_faults) = (None, None);
        }
        let elapsed = Duration::from_nanos(sample.elapsed_ns);
        let part_of_budget = budget.map_or(0.0, |budget| {
            dearest_cpus_cost_ns(cpus) / (budget * sample.elapsed_ns.max(1) as f64)
        });
        // The moment between opening and the first interval is too short to judge by.
        self.rationed = part_of_budget > RATION_ABOVE && elapsed >= Duration::from_millis(50);
        self.stop_at = self
            .rationed
            .then(|| monotonic_time() + elapsed.mul_f64(RATION / part_of_budget));
        Counted { cost_ns, reopened }
    }
}

//! Page faults and context switches per CPU, from perf's software events.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use super::denial::{self, Facility};
use super::perf_group::{Event, GroupReader, Linux, LinuxGroup, SOFTWARE};
use crate::model::sample::CpuSample;
use crate::model::status::Problem;

const PAGE_FAULTS: Event = Event { kind: SOFTWARE, config: 2 };
const CONTEXT_SWITCHES: Event = Event { kind: SOFTWARE, config: 3 };

pub struct SoftwareEvents {
    groups: BTreeMap<u32, GroupReader<LinuxGroup>>,
}

fn open_group(cpu: u32) -> std::io::Result<GroupReader<LinuxGroup>> {
    GroupReader::open(&Linux, cpu, &[PAGE_FAULTS, CONTEXT_SWITCHES])
}

impl SoftwareEvents {
    pub fn open(cpus: &[u32]) -> Result<Self, Problem> {
        let groups = cpus.iter().map(|&cpu| Ok((cpu, open_group(cpu)?))).collect::<std::io::Result<_>>();
        Ok(Self { groups: groups.map_err(|error| denial::explain(Facility::PerfCounters, &error))? })
    }

    /// The BPF probe reads these to give each process its faults.
    pub fn fault_counters(&self) -> Vec<(u32, RawFd)> {
        self.groups.iter().map(|(cpu, group)| (*cpu, group.leader_fd())).collect()
    }

    /// Returns whether any CPU's events had to be opened anew.
    pub fn fill(&mut self, cpus: &mut [CpuSample]) -> bool {
        self.groups.retain(|cpu, _| cpus.binary_search_by_key(cpu, |online| online.cpu).is_ok());
        let mut reopened = false;
        for cpu in cpus {
            if let Some(counts) = self.groups.get_mut(&cpu.cpu).and_then(GroupReader::advance) {
                (cpu.faults, cpu.switches) = (counts.values.first().copied(), counts.values.get(1).copied());
            } else if let Ok(group) = open_group(cpu.cpu) {
                self.groups.insert(cpu.cpu, group);
                reopened = true;
            }
        }
        reopened
    }
}

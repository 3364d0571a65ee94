//! Page faults and context switches per CPU, from perf's software events. Each one that is open
//! slows its event a little, even while disabled, so in a storm the collector drops this source.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;

use super::group::{Event, GroupReader, Linux, LinuxGroup, SOFTWARE};
use crate::model::reason::{Facility, Reason};
use crate::model::sample::CpuSample;
use crate::sources::denial;

const PAGE_FAULTS: Event = Event {
    kind: SOFTWARE,
    config: 2,
};
const CONTEXT_SWITCHES: Event = Event {
    kind: SOFTWARE,
    config: 3,
};

pub struct SoftwareEvents {
    groups: BTreeMap<u32, GroupReader<LinuxGroup>>,
}

fn open_group(cpu: u32) -> io::Result<GroupReader<LinuxGroup>> {
    let mut group = GroupReader::open(&Linux, cpu, &[PAGE_FAULTS, CONTEXT_SWITCHES])?;
    group.set_counting(true);
    Ok(group)
}

impl SoftwareEvents {
    pub fn open(cpus: &[u32]) -> Result<Self, Reason> {
        let mut groups = BTreeMap::new();
        for &cpu in cpus {
            match open_group(cpu) {
                Ok(group) => groups.insert(cpu, group),
                Err(error) => {
                    // Finding the reason takes descriptors, which may be what is short.
                    drop(groups);
                    return Err(denial::explain(Facility::PerfCounters, &error));
                }
            };
        }
        Ok(Self { groups })
    }

    /// The BPF probe reads these to give each process its faults.
    pub fn fault_counters(&self) -> Vec<(u32, RawFd)> {
        self.groups
            .iter()
            .map(|(cpu, group)| (*cpu, group.leader_fd()))
            .collect()
    }

    /// Gives each CPU its counts since the last call. Returns false if some CPU's events were lost,
    /// as they are when it goes offline, however briefly.
    pub fn read_into(&mut self, cpus: &mut [CpuSample]) -> bool {
        let mut all_alive = true;
        for cpu in cpus {
            match self.groups.get_mut(&cpu.cpu).and_then(GroupReader::advance) {
                Some(counts) => {
                    cpu.faults = counts.values.first().copied();
                    cpu.switches = counts.values.get(1).copied();
                }
                None => all_alive = false,
            }
        }
        all_alive
    }
}

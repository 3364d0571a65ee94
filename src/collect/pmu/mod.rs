//! Hardware counters per CPU.

mod events;
mod plan;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use super::perf_group::{GroupReader, Kernel, Linux};
use crate::host::Root;
use crate::model::counters::Reading;
use crate::model::host::Host;
use crate::model::reason::{Facility, Reason};
use crate::model::sample::{CpuSample, Gap};
use crate::sources::denial;
use plan::Planned;

const ALL_GAPS: [Gap; 4] = [Gap::Ipc, Gap::Walks, Gap::WalkCycles, Gap::Llc];

pub struct Pmu<K: Kernel = Linux> {
    kernel: K,
    groups: Vec<(Planned, GroupReader<K::Group>)>,
    pub gaps: BTreeMap<Gap, Reason>,
}

impl<K: Kernel> Pmu<K> {
    pub fn open(kernel: K, root: &Root, host: &Host, cpus: &[u32]) -> Self {
        let plan = plan::plan(root, host, cpus);
        let mut pmu = Self {
            kernel,
            groups: Vec::new(),
            gaps: plan.gaps,
        };
        for planned in plan.groups {
            let error = match GroupReader::open(&pmu.kernel, planned.cpu, &planned.events) {
                Ok(reader) => {
                    pmu.groups.push((planned, reader));
                    continue;
                }
                Err(error) => error,
            };
            if let Some(libc::ENOENT | libc::EOPNOTSUPP | libc::EINVAL | libc::ENODEV) =
                error.raw_os_error()
            {
                pmu.gaps
                    .insert(Gap::of_group(planned.group), Reason::EventNotOffered);
                continue;
            }
            // This is no fault of one event, so the rest would fail too, and descriptors may be short.
            pmu.groups.clear();
            let problem = denial::explain(Facility::PerfCounters, &error);
            for gap in ALL_GAPS {
                pmu.gaps.entry(gap).or_insert_with(|| problem.clone());
            }
            break;
        }
        pmu
    }

    pub fn fill(&mut self, cpus: &mut [CpuSample]) {
        for (planned, reader) in &mut self.groups {
            let Ok(at) = cpus.binary_search_by_key(&planned.cpu, |cpu| cpu.cpu) else {
                continue;
            };
            match reader.advance() {
                Some(counts) => cpus[at].counters.push(Reading {
                    group: planned.group,
                    base: counts.values.first().copied().unwrap_or(0),
                    events: counts.values.iter().skip(1).sum(),
                    enabled_ns: counts.enabled_ns,
                    running_ns: counts.running_ns,
                }),
                None => {
                    if let Ok(reopened) =
                        GroupReader::open(&self.kernel, planned.cpu, &planned.events)
                    {
                        *reader = reopened;
                    }
                }
            }
        }
    }
}

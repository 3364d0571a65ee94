//! Keeps each CPU's groups open, runs one shift of them at a time, and reads them.

use std::collections::BTreeMap;

use super::plan::{self, ALL_GAPS, Planned};
use super::shifts;
use crate::host::Root;
use crate::model::counters::{Group, Reading};
use crate::model::host::Host;
use crate::model::reason::{Facility, Reason};
use crate::model::sample::{CpuSample, Gap};
use crate::sources::denial;
use crate::sources::perf::group::{Event, GroupReader, Kernel, Linux, OpenGroup};

struct OpenedGroup<G> {
    planned: Planned,
    reader: GroupReader<G>,
    shift: usize,
}

struct CpuCounters<G> {
    groups: Vec<OpenedGroup<G>>,
    shift: usize,
    /// An isolated CPU keeps its first shift, since changing it takes an interrupt.
    is_quiet: bool,
}

pub struct Pmu<K: Kernel = Linux> {
    pub(super) kernel: K,
    cpus: BTreeMap<u32, CpuCounters<K::Group>>,
    pub gaps: BTreeMap<Gap, Reason>,
}

impl<K: Kernel> Pmu<K> {
    pub fn open(kernel: K, root: &Root, host: &Host, cpus: &[u32]) -> Self {
        let plan = plan::plan(root, host, cpus);
        let mut pmu = Self {
            kernel,
            cpus: BTreeMap::new(),
            gaps: plan.gaps,
        };
        for planned in plan.groups {
            let is_quiet = host.quiet_cpus.contains(&planned.cpu);
            if let Err(error) = pmu.open_group(planned, is_quiet) {
                // This is no fault of one event, so the rest would fail too, and descriptors may be short.
                pmu.cpus.clear();
                let reason = denial::explain(Facility::PerfCounters, &error);
                for gap in ALL_GAPS {
                    pmu.gaps.entry(gap).or_insert_with(|| reason.clone());
                }
                break;
            }
        }
        pmu.arrange_shifts();
        pmu
    }

    pub fn switched_off(kernel: K) -> Self {
        let gaps = ALL_GAPS.map(|gap| (gap, Reason::PmuSwitchedOff)).into();
        Self {
            kernel,
            cpus: BTreeMap::new(),
            gaps,
        }
    }

    fn open_group(&mut self, planned: Planned, is_quiet: bool) -> std::io::Result<()> {
        const NOT_OFFERED: [i32; 4] = [libc::ENOENT, libc::EOPNOTSUPP, libc::EINVAL, libc::ENODEV];
        match GroupReader::open(&self.kernel, planned.cpu, &planned.events) {
            Ok(reader) => {
                let new_cpu = CpuCounters {
                    groups: Vec::new(),
                    shift: 0,
                    is_quiet,
                };
                let cpu = self.cpus.entry(planned.cpu).or_insert(new_cpu);
                cpu.groups.push(OpenedGroup {
                    planned,
                    reader,
                    shift: 0,
                });
            }
            Err(error) if NOT_OFFERED.contains(&error.raw_os_error().unwrap_or(0)) => {
                self.gaps
                    .insert(Gap::of_group(planned.group), Reason::EventNotOffered);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Tries what fits on the first CPU of each kind, and starts each CPU's first shift.
    fn arrange_shifts(&mut self) {
        let mut tried: Vec<(Vec<Vec<Event>>, Vec<usize>)> = Vec::new();
        for cpu in self.cpus.values_mut() {
            let events: Vec<_> = cpu
                .groups
                .iter()
                .map(|group| group.planned.events.clone())
                .collect();
            let shifts = match tried.iter().find(|(like, _)| *like == events) {
                Some((_, shifts)) => shifts.clone(),
                None => cpu.try_what_fits(),
            };
            for (group, &shift) in cpu.groups.iter_mut().zip(&shifts) {
                group.shift = shift;
            }
            if !tried.iter().any(|(like, _)| *like == events) {
                log::info!("hardware counter groups run in these shifts: {shifts:?}");
                tried.push((events, shifts));
            }
            cpu.begin_shift(0);
        }
    }

    /// The most shifts that any CPU goes through.
    pub fn shift_count(&self) -> usize {
        self.cpus
            .values()
            .map(CpuCounters::shift_count)
            .max()
            .unwrap_or(0)
    }

    pub fn cpu_count(&self) -> usize {
        self.cpus.len()
    }

    pub fn rotate(&mut self) {
        for cpu in self.cpus.values_mut() {
            if cpu.shift_count() > 1 {
                cpu.begin_shift((cpu.shift + 1) % cpu.shift_count());
            }
        }
    }

    /// Closes a kind of group on every CPU, which leaves more turns to the others.
    pub fn close_dead(&mut self, dead: Group) {
        log::info!("closing the hardware counters {dead:?}, which never move");
        for cpu in self.cpus.values_mut() {
            cpu.groups.retain(|group| group.planned.group != dead);
        }
        self.gaps.insert(Gap::of_group(dead), Reason::DeadCounter);
        self.arrange_shifts();
    }

    /// Gives each CPU its groups' counts over the `elapsed_ns` since the last call. A group that
    /// was off shift throughout has no running time.
    pub fn read_into(&mut self, cpus: &mut [CpuSample], elapsed_ns: u64) {
        for cpu in cpus {
            let Some(counters) = self.cpus.get_mut(&cpu.cpu) else {
                continue;
            };
            for group in &mut counters.groups {
                let is_always_on = group.reader.has_counted_throughout();
                let Some(counts) = group.reader.advance() else {
                    group.reopen(&self.kernel, counters.shift);
                    continue;
                };
                let has_had_turn = counts.enabled_ns > 0;
                cpu.counters.push(Reading {
                    group: group.planned.group,
                    base: counts.values.first().copied().unwrap_or(0),
                    events: counts.values.iter().skip(1).sum(),
                    enabled_ns: if has_had_turn && !is_always_on {
                        elapsed_ns
                    } else {
                        counts.enabled_ns
                    },
                    running_ns: counts.running_ns,
                });
            }
        }
    }
}

impl<G: OpenGroup> CpuCounters<G> {
    fn try_what_fits(&mut self) -> Vec<usize> {
        let mut readers: Vec<_> = self
            .groups
            .iter_mut()
            .map(|group| &mut group.reader)
            .collect();
        for reader in &mut readers {
            reader.set_counting(false);
        }
        shifts::assign(&mut readers)
    }

    fn shift_count(&self) -> usize {
        let last = self.groups.iter().map(|group| group.shift).max();
        if self.is_quiet {
            1
        } else {
            last.map_or(0, |last| last + 1)
        }
    }

    /// The old shift stops first, so that the two never compete.
    fn begin_shift(&mut self, shift: usize) {
        self.shift = shift;
        for group in self.groups.iter_mut().filter(|group| group.shift != shift) {
            group.reader.set_counting(false);
        }
        for group in self.groups.iter_mut().filter(|group| group.shift == shift) {
            group.reader.set_counting(true);
        }
    }
}

impl<G: OpenGroup> OpenedGroup<G> {
    fn reopen(&mut self, kernel: &impl Kernel<Group = G>, current_shift: usize) {
        let cpu = self.planned.cpu;
        match GroupReader::open(kernel, cpu, &self.planned.events) {
            Ok(reader) => {
                self.reader = reader;
                self.reader.set_counting(self.shift == current_shift);
            }
            Err(error) => log::warn!("can't reopen CPU {cpu}'s hardware counters: {error}"),
        }
    }
}

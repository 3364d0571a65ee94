//! The figures of each CPU and of the host, as differences between two readings of /proc.

use crate::model::observation::Observation;
use crate::model::reason::{Reason, SystemFile};
use crate::model::sample::{CpuSample, Gap};
use crate::sources::procfs::cpu_time::{self, CpuTimes};
use crate::sources::procfs::interrupts::Interrupts;
use crate::sources::procfs::pid_files;

pub struct HostCounts {
    times: CpuTimes,
    is_containers_view: bool,
    faults: Option<u64>,
    interrupts: Result<Interrupts, Reason>,
}

/// In a container's view, the CPUs' real numbers come from what its first process may run on.
pub fn read_times() -> Result<CpuTimes, Reason> {
    if cpu_time::is_containers_view()
        && let Some(cpus) = pid_files::allowed_cpus(1)
    {
        return Ok(CpuTimes::unknown(&cpus));
    }
    CpuTimes::read().map_err(|error| Reason::unreadable(SystemFile::Stat, &error))
}

pub fn read_interrupts() -> Result<Interrupts, Reason> {
    Interrupts::read().map_err(|error| Reason::unreadable(SystemFile::Interrupts, &error))
}

fn moved(now: Option<u64>, then: Option<u64>) -> Option<u64> {
    now?.checked_sub(then?)
}

impl HostCounts {
    pub fn start() -> Result<Self, Reason> {
        Ok(Self {
            times: read_times()?,
            is_containers_view: cpu_time::is_containers_view(),
            faults: cpu_time::host_faults(),
            interrupts: read_interrupts(),
        })
    }

    pub fn is_containers_view(&self) -> bool {
        self.is_containers_view
    }

    pub fn online(&self) -> Vec<u32> {
        self.times.online()
    }

    /// The CPUs that have been busy at all since the interval began.
    pub fn busy_so_far(&self) -> Vec<u32> {
        let Ok(now) = read_times() else {
            return Vec::new();
        };
        let mut cpus = now.online();
        cpus.retain(|cpu| {
            now.shares_since(&self.times, *cpu)
                .is_some_and(|shares| shares.busy > 0.0)
        });
        cpus
    }

    /// Adds a row for each online CPU.
    pub fn read_times_into(&mut self, observation: &mut Observation) {
        self.add_times(read_times(), observation);
    }

    fn add_times(&mut self, now: Result<CpuTimes, Reason>, observation: &mut Observation) {
        let elapsed_ns = observation.elapsed_ns as f64;
        let now = match now {
            Ok(now) => now,
            Err(reason) => {
                observation.gaps.insert(Gap::Busy, reason);
                observation.cpus = self
                    .online()
                    .into_iter()
                    .map(|cpu| CpuSample {
                        cpu,
                        ..CpuSample::default()
                    })
                    .collect();
                return;
            }
        };
        let has_ticks = now.has_ticks();
        if self.is_containers_view {
            observation.gaps.insert(Gap::Busy, Reason::CpusRenumbered);
        } else if !has_ticks {
            observation.gaps.insert(Gap::Busy, Reason::NoTicks);
        }
        for cpu in now.online() {
            let mut row = CpuSample {
                cpu,
                ..CpuSample::default()
            };
            if let Some(shares) = now.shares_since(&self.times, cpu).filter(|_| has_ticks) {
                row.busy_ns = Some((shares.busy * elapsed_ns) as u64);
                row.user_ns = (shares.user * elapsed_ns) as u64;
                row.guest_ns = Some((shares.guest * elapsed_ns) as u64);
                observation.stolen_shares.insert(cpu, shares.stolen);
            }
            observation.cpus.push(row);
        }
        let faults = cpu_time::host_faults();
        observation.host_switches = moved(now.switches, self.times.switches);
        observation.host_faults = moved(faults, self.faults);
        self.times = now;
        self.faults = faults;
    }

    pub fn read_interrupts_into(&mut self, observation: &mut Observation) {
        let earlier = std::mem::replace(&mut self.interrupts, read_interrupts());
        match (&self.interrupts, earlier) {
            (Ok(now), Ok(earlier)) => {
                let taken = now.since(&earlier);
                for cpu in &mut observation.cpus {
                    cpu.interrupts = taken.get(&cpu.cpu).copied();
                }
            }
            (Ok(_), Err(_)) => {}
            (Err(reason), _) => drop(observation.gaps.insert(Gap::Interrupts, reason.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn where_no_tick_is_ever_counted_busy_time_is_missing_and_not_zero() {
        let mut counts = HostCounts {
            times: CpuTimes::unknown(&[0]),
            is_containers_view: false,
            faults: None,
            interrupts: Err(Reason::NotCounted),
        };
        let mut observation = Observation::default();
        counts.add_times(Ok(CpuTimes::unknown(&[0])), &mut observation);
        assert_eq!(observation.cpus[0].busy_ns, None);
        assert_eq!(observation.gaps[&Gap::Busy], Reason::NoTicks);
    }
}

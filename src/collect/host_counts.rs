//! The figures of each CPU and of the host, as differences between two readings of /proc.

use crate::model::observation::Observation;
use crate::model::reason::{Reason, SystemFile};
use crate::model::sample::{CpuSample, Gap};
use crate::sources::procfs::cpu_time::{self, CpuTimes};
use crate::sources::procfs::interrupts::Interrupts;

pub struct HostCounts {
    times: CpuTimes,
    faults: Option<u64>,
    interrupts: Result<Interrupts, Reason>,
}

pub fn read_times() -> Result<CpuTimes, Reason> {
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
            faults: cpu_time::host_faults(),
            interrupts: read_interrupts(),
        })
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
        let elapsed_ns = observation.elapsed_ns as f64;
        let now = match read_times() {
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
        for cpu in now.online() {
            let mut row = CpuSample {
                cpu,
                ..CpuSample::default()
            };
            if let Some(shares) = now.shares_since(&self.times, cpu) {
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

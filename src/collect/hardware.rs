//! Runs the hardware counters within the budget: slow shifts, and none for a dead event.

use std::time::Duration;

use super::budget::{Budget, Instrument};
use super::settings::Settings;
use crate::host::Root;
use crate::model::counters::Group;
use crate::model::host::Host;
use crate::model::observation::Observation;
use crate::model::sample::total_of;
use crate::sources::perf::group::Linux;
use crate::sources::perf::pmu::Pmu;
use crate::sys::process::thread_cpu_time;

/// Each change of shift interrupts every CPU, and under a hypervisor exits to it.
const SHORTEST_SHIFT: Duration = Duration::from_millis(100);
const LONGEST_SHIFT: Duration = Duration::from_secs(1);
/// On a large host, shifts grow so that changing them takes at most one part in this of a CPU.
const SHIFT_OVER_ITS_COST: u32 = 500;
/// An event is given up once the CPUs have been busy for this long while it stood still.
const BUSY_NS_TO_CONDEMN: u64 = 2_000_000_000;

pub struct HardwareCounters {
    pmu: Pmu,
    cpus: Vec<u32>,
    next_shift: Duration,
    /// By `Group`, the busy time for which it has not moved.
    dead_for_ns: [u64; Group::ALL.len()],
}

impl HardwareCounters {
    pub fn open(host: &Host, settings: &Settings, online: &[u32], now: Duration) -> Self {
        let mut cpus = online.to_vec();
        cpus.retain(|cpu| settings.selection.has_cpu(*cpu));
        let pmu = if settings.use_pmu {
            Pmu::open(Linux, &Root::live(), host, &cpus)
        } else {
            Pmu::switched_off(Linux)
        };
        let mut counters = Self {
            pmu,
            cpus,
            next_shift: now,
            dead_for_ns: Default::default(),
        };
        counters.next_shift += counters.shift_length(settings.interval, Duration::ZERO);
        counters
    }

    /// Every group gets a turn in each interval, if that is long enough.
    fn shift_length(&self, interval: Duration, cost: Duration) -> Duration {
        let even_share = interval / self.pmu.shift_count().max(1) as u32;
        even_share
            .clamp(SHORTEST_SHIFT, LONGEST_SHIFT)
            .max(SHIFT_OVER_ITS_COST * cost)
    }

    pub fn next_step(&self) -> Option<Duration> {
        (self.pmu.shift_count() > 1).then_some(self.next_shift)
    }

    pub fn step(&mut self, now: Duration, interval: Duration, budget: &mut Budget) {
        if self.next_step().is_some_and(|due| now >= due) {
            let cost = self.charged(budget, Pmu::rotate);
            self.next_shift = now + self.shift_length(interval, cost);
        }
    }

    /// Each CPU does its part while kptitop waits, so kptitop's own time measures theirs.
    fn charged(&mut self, budget: &mut Budget, work: impl FnOnce(&mut Pmu)) -> Duration {
        let before = thread_cpu_time();
        work(&mut self.pmu);
        let cost = thread_cpu_time().saturating_sub(before);
        if self.pmu.cpu_count() > 0 {
            for &cpu in &self.cpus {
                budget.charge(
                    Instrument::HardwareCounters,
                    cpu,
                    cost.as_secs_f64() / self.pmu.cpu_count() as f64,
                );
            }
        }
        cost
    }

    pub fn read_into(&mut self, observation: &mut Observation, budget: &mut Budget) {
        self.charged(budget, |pmu| {
            pmu.read_into(&mut observation.cpus, observation.elapsed_ns)
        });
        for group in Group::ALL {
            let Some((total, busy_ns)) = total_of(group, &observation.cpus) else {
                continue;
            };
            let dead_for_ns = &mut self.dead_for_ns[group as usize];
            *dead_for_ns = if total.is_dead(busy_ns) {
                *dead_for_ns + busy_ns
            } else {
                0
            };
            if *dead_for_ns >= BUSY_NS_TO_CONDEMN {
                self.pmu.close_dead(group);
            }
        }
        observation.gaps.extend(self.pmu.gaps.clone());
    }
}

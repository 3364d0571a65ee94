//! Busy time per CPU from /proc/stat, and the host's switch and fault totals.
//! procfs drops the CPU numbers, which can be sparse, so the lines are read here.

use std::collections::BTreeMap;
use std::{fs, io};

use rustc_hash::FxHashMap;

/// By CPU number, the share of an interval that the hypervisor took.
pub type StolenShares = FxHashMap<u32, f64>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Ticks {
    /// Guest time is already in the kernel's user time.
    user: u64,
    kernel: u64,
    idle: u64,
    stolen: u64,
}

#[derive(Debug, Default)]
pub struct CpuTimes {
    cpus: BTreeMap<u32, Ticks>,
    pub switches: Option<u64>,
}

/// Shares of one CPU's time between two readings.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CpuShares {
    pub busy: f64,
    pub user: f64,
    pub stolen: f64,
}

impl CpuTimes {
    pub fn read() -> io::Result<Self> {
        Ok(Self::parse(&fs::read_to_string("/proc/stat")?))
    }

    fn parse(text: &str) -> Self {
        let mut times = Self::default();
        for (label, rest) in text.lines().filter_map(|line| line.split_once(' ')) {
            if label == "ctxt" {
                times.switches = rest.trim().parse().ok();
            }
            let Some(cpu) = label
                .strip_prefix("cpu")
                .and_then(|number| number.parse().ok())
            else {
                continue;
            };
            let fields: Vec<u64> = rest
                .split_ascii_whitespace()
                .map_while(|field| field.parse().ok())
                .collect();
            let sum = |at: &[usize]| {
                at.iter()
                    .filter_map(|&at| fields.get(at))
                    .fold(0u64, |sum, n| sum.saturating_add(*n))
            };
            times.cpus.insert(
                cpu,
                Ticks {
                    user: sum(&[0, 1]),
                    kernel: sum(&[2, 5, 6]),
                    idle: sum(&[3, 4]),
                    stolen: sum(&[7]),
                },
            );
        }
        times
    }

    pub fn online(&self) -> Vec<u32> {
        self.cpus.keys().copied().collect()
    }

    /// `None` unless the CPU was online at both readings.
    pub fn shares_since(&self, earlier: &Self, cpu: u32) -> Option<CpuShares> {
        let (now, then) = (self.cpus.get(&cpu)?, earlier.cpus.get(&cpu)?);
        // iowait, and steal on some hypervisors, can run backwards.
        let moved = |field: fn(&Ticks) -> u64| field(now).saturating_sub(field(then)) as f64;
        let (user, kernel, stolen) = (moved(|t| t.user), moved(|t| t.kernel), moved(|t| t.stolen));
        let all = (user + kernel + stolen + moved(|t| t.idle)).max(1.0);
        Some(CpuShares {
            busy: (user + kernel) / all,
            user: user / all,
            stolen: stolen / all,
        })
    }
}

pub fn host_faults() -> Option<u64> {
    let vmstat = fs::read_to_string("/proc/vmstat").ok()?;
    vmstat
        .lines()
        .find_map(|line| line.strip_prefix("pgfault ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_leaves_out_idle_iowait_and_steal_and_counts_guest_time_once() {
        let before = CpuTimes::parse("cpu  0 0 0 0\ncpu3 0 0 0 0 0 0 0 0 0 0\nctxt 5\n");
        let after = CpuTimes::parse("cpu3 30 0 10 20 20 5 5 10 25 0\ncpu9 1 1 1 1\n");
        assert_eq!(
            after.shares_since(&before, 3),
            Some(CpuShares {
                busy: 0.5,
                user: 0.3,
                stolen: 0.1
            })
        );
        assert_eq!(
            (
                after.shares_since(&before, 9),
                after.online(),
                before.switches
            ),
            (None, vec![3, 9], Some(5))
        );
    }
}

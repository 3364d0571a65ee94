//! Busy time per CPU from /proc/stat, and the host's switch and fault totals.
//! procfs drops the CPU numbers, which can be sparse, so the lines are read here.

use std::collections::BTreeMap;
use std::{fs, io};

use nix::sys::statfs::{PROC_SUPER_MAGIC, statfs};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Ticks {
    /// The kernel counts guest time as user time too.
    user: u64,
    guest: u64,
    kernel: u64,
    idle: u64,
    stolen: u64,
}

impl Ticks {
    fn from_fields(fields: &[u64]) -> Self {
        let [
            user,
            nice,
            system,
            idle,
            iowait,
            irq,
            softirq,
            steal,
            guest,
            guest_nice,
        ] = std::array::from_fn(|at| fields.get(at).copied().unwrap_or(0));
        Self {
            user: user.saturating_add(nice),
            guest: guest.saturating_add(guest_nice),
            kernel: system.saturating_add(irq).saturating_add(softirq),
            idle: idle.saturating_add(iowait),
            stolen: steal,
        }
    }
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
    /// Without the time spent running guests.
    pub user: f64,
    pub guest: f64,
    pub stolen: f64,
}

impl CpuTimes {
    pub fn read() -> io::Result<Self> {
        Ok(Self::parse(&fs::read_to_string("/proc/stat")?))
    }

    /// These CPUs, with nothing known of their time.
    pub fn unknown(cpus: &[u32]) -> Self {
        Self {
            cpus: cpus.iter().map(|cpu| (*cpu, Ticks::default())).collect(),
            switches: None,
        }
    }

    /// Whether any tick has been counted since boot. gVisor counts none.
    pub fn has_ticks(&self) -> bool {
        self.cpus.values().any(|ticks| *ticks != Ticks::default())
    }

    fn parse(text: &str) -> Self {
        let mut times = Self::default();
        for (label, rest) in text.lines().filter_map(|line| line.split_once(' ')) {
            if label == "ctxt" {
                times.switches = rest.trim().parse().ok().filter(|count| *count > 0);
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
            times.cpus.insert(cpu, Ticks::from_fields(&fields));
        }
        times
    }

    pub fn online(&self) -> Vec<u32> {
        self.cpus.keys().copied().collect()
    }

    /// `None` unless the CPU was online at both readings.
    pub fn shares_since(&self, earlier: &Self, cpu: u32) -> Option<CpuShares> {
        let now = self.cpus.get(&cpu)?;
        let then = earlier.cpus.get(&cpu)?;
        // iowait, and steal on some hypervisors, can run backwards.
        let user = now.user.saturating_sub(then.user) as f64;
        let guest = (now.guest.saturating_sub(then.guest) as f64).min(user);
        let kernel = now.kernel.saturating_sub(then.kernel) as f64;
        let stolen = now.stolen.saturating_sub(then.stolen) as f64;
        let idle = now.idle.saturating_sub(then.idle) as f64;
        let all = (user + kernel + stolen + idle).max(1.0);
        Some(CpuShares {
            busy: (user + kernel) / all,
            user: (user - guest) / all,
            guest: guest / all,
            stolen: stolen / all,
        })
    }
}

/// lxcfs puts a file of its own over /proc/stat, in which a container's CPUs are numbered from 0.
pub fn is_containers_view() -> bool {
    statfs("/proc/stat").is_ok_and(|it| it.filesystem_type() != PROC_SUPER_MAGIC)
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
                user: 0.05,
                guest: 0.25,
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

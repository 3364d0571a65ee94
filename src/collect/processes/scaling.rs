//! From the calls seen inside windows to the calls made in the whole interval.
//!
//! CPU time is known all the time. So each process gets a density, its calls per unit of CPU time
//! less the probe's own, and that is applied to the time that it ran unwatched. This holds for a
//! saturated process, which the probe slows, for a paced one, which it does not, and for bursts.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::model::sample::{CpuShare, ProcessSample};
use crate::model::syscall::{SyscallCount, SyscallId, combine_calls};

/// Older evidence is kept only as far as the new falls short of this much watched CPU time.
const ENOUGH_NS: f64 = 20e6;
/// With this much new evidence, a density that has doubled or halved is a change and not noise.
const CONVINCING_NS: f64 = 1e6;
const FORGET_AFTER_INTERVALS: u64 = 120;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Subject {
    Process(u32),
    /// The processes of one name, which stand in for a namesake that no window has caught. Those
    /// that ran only for a moment are pooled apart, as they differ from a parent that forks them.
    Kind {
        name: Arc<str>,
        short_lived: bool,
    },
}

/// As last timed. They are applied when evidence is used, so that a better timing mends old evidence.
#[derive(Clone, Copy, Default)]
pub struct Costs {
    pub probe_ns: f64,
    pub null_syscall_ns: f64,
}

#[derive(Default)]
struct Evidence {
    /// By CPU and syscall.
    calls: FxHashMap<(u32, SyscallId), f64>,
    watched_ns: f64,
    probes: f64,
    /// How far each interval's density has been from the running one, as a share of it.
    wobble: f64,
    interval: u64,
}

impl Evidence {
    fn all_calls(&self) -> f64 {
        self.calls.values().sum()
    }

    /// The watched time less the probe's own. No call is much faster than a null one.
    fn work_ns(&self, costs: Costs) -> f64 {
        let least_ns = (0.8 * self.all_calls() * costs.null_syscall_ns)
            .clamp(0.2 * self.watched_ns, self.watched_ns);
        (self.watched_ns - self.probes * costs.probe_ns)
            .max(least_ns)
            .max(1.0)
    }

    fn add_seen(&mut self, shares: &[CpuShare], exposure: &Exposure) {
        for share in shares {
            share.syscalls.iter().for_each(|count| {
                *self.calls.entry((share.cpu, count.id)).or_default() += count.calls as f64
            });
        }
        self.watched_ns += exposure.watched_ns;
        self.probes += exposure.probes;
    }

    fn absorb(&mut self, fresh: Self, interval: u64, costs: Costs, one_window: bool) {
        self.interval = interval;
        if fresh.watched_ns <= 0.0 {
            return;
        }
        let [old, new] =
            [&*self, &fresh].map(|evidence| evidence.all_calls() / evidence.work_ns(costs));
        let change = if self.watched_ns > 0.0 {
            (new - old).abs() / new.max(old).max(f64::MIN_POSITIVE)
        } else {
            0.0
        };
        // One window, however long, may have met a stall or a passing phase. It gets half the say at most.
        let has_changed = !one_window && fresh.watched_ns >= CONVINCING_NS && change > 0.5;
        // Evidence from a long unbroken stretch must not outweigh the windows that follow it.
        let room_ns =
            (ENOUGH_NS - fresh.watched_ns).max(if one_window { fresh.watched_ns } else { 0.0 });
        let keep = if has_changed {
            0.0
        } else {
            (room_ns / self.watched_ns.max(1.0)).min(0.95)
        };
        self.wobble += 0.3 * (change - self.wobble);
        self.calls.retain(|_, calls| {
            *calls *= keep;
            *calls > 0.05
        });
        fresh
            .calls
            .into_iter()
            .for_each(|(key, calls)| *self.calls.entry(key).or_default() += calls);
        self.watched_ns = keep * self.watched_ns + fresh.watched_ns;
        self.probes = keep * self.probes + fresh.probes;
    }

    /// The standard error of the density, as a share of it.
    fn error(&self, costs: Costs) -> f64 {
        let cost_doubt = 0.02 + 0.1 * self.probes * costs.probe_ns / self.work_ns(costs);
        let few_calls = 1.0 / (self.all_calls() + 1.0);
        let little_time = 20_000.0 / self.watched_ns.max(1.0);
        (cost_doubt.powi(2) + few_calls + little_time + (self.wobble / 2.0).powi(2)).sqrt()
    }
}

/// How one process's CPU time fell inside and outside the windows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exposure {
    pub watched_ns: f64,
    /// How many runs of the probe that time includes.
    pub probes: f64,
    pub unwatched_ns: f64,
    pub short_lived: bool,
}

#[derive(Default)]
pub struct Scaler {
    evidence: FxHashMap<Subject, Evidence>,
    interval: u64,
    pub costs: Costs,
}

impl Scaler {
    /// Takes in what was seen of each process, which its `live.by_cpu` holds.
    pub fn learn<'a>(
        &mut self,
        seen: impl Iterator<Item = (&'a ProcessSample, &'a Exposure)>,
        one_window: bool,
    ) {
        self.interval += 1;
        let mut fresh: FxHashMap<Subject, Evidence> = FxHashMap::default();
        for (process, exposure) in seen {
            let kind = Subject::Kind {
                name: process.who.name.clone(),
                short_lived: exposure.short_lived,
            };
            fresh
                .entry(kind)
                .or_default()
                .add_seen(&process.live.by_cpu, exposure);
            if !(process.exited && exposure.short_lived) {
                fresh
                    .entry(Subject::Process(process.who.pid))
                    .or_default()
                    .add_seen(&process.live.by_cpu, exposure);
            }
        }
        fresh.into_iter().for_each(|(subject, fresh)| {
            self.evidence.entry(subject).or_default().absorb(
                fresh,
                self.interval,
                self.costs,
                one_window,
            )
        });
    }

    /// Adds the unwatched calls to `live.by_cpu`. Returns the error of the whole as a share of it,
    /// or `None` if nothing like this process has been seen in a window.
    pub fn extend(&self, process: &mut ProcessSample, exposure: &Exposure) -> Option<f64> {
        let find = |subject: Subject| {
            self.evidence
                .get(&subject)
                .filter(|evidence| evidence.watched_ns > 0.0)
        };
        let own = find(Subject::Process(process.who.pid));
        let is_thin = own.is_none_or(|own| own.watched_ns < CONVINCING_NS);
        let pool = |short_lived| {
            find(Subject::Kind {
                name: process.who.name.clone(),
                short_lived,
            })
        };
        let borrows = is_thin && (exposure.short_lived || own.is_none());
        let kind = borrows
            .then(|| pool(exposure.short_lived).or_else(|| pool(!exposure.short_lived)))
            .flatten();
        let evidence = kind.or(own)?;
        let shares = &mut process.live.by_cpu;
        let home_cpu = shares
            .iter()
            .max_by_key(|share| share.cpu_ns)
            .map(|share| share.cpu)
            .filter(|_| kind.is_some());
        // Carrying the fractions over keeps the sum right where each syscall's part is under one call.
        let (mut owed, work_ns) = (fastrand::f64(), evidence.work_ns(self.costs));
        for (&(cpu, id), seen) in &evidence.calls {
            owed += seen / work_ns * exposure.unwatched_ns;
            let calls = owed as u64;
            owed -= calls as f64;
            if calls > 0 {
                CpuShare::find_or_add(shares, home_cpu.unwrap_or(cpu))
                    .syscalls
                    .push(SyscallCount { id, calls });
            }
        }
        shares
            .iter_mut()
            .for_each(|share| combine_calls(&mut share.syscalls));
        Some(
            evidence.error(self.costs) * exposure.unwatched_ns
                / (exposure.unwatched_ns + exposure.watched_ns).max(1.0),
        )
    }

    pub fn forget(&mut self, exited: impl Iterator<Item = u32>) {
        exited.for_each(|pid| drop(self.evidence.remove(&Subject::Process(pid))));
        self.evidence
            .retain(|_, evidence| evidence.interval + FORGET_AFTER_INTERVALS > self.interval);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::process;

    /// One interval of one process; returns its calls in all.
    fn interval(scaler: &mut Scaler, pid: u32, seen: u64, exposure: Exposure) -> Option<u64> {
        interval_of(scaler, pid, seen, exposure, false)
    }

    fn interval_of(
        scaler: &mut Scaler,
        pid: u32,
        seen: u64,
        exposure: Exposure,
        one_window: bool,
    ) -> Option<u64> {
        let mut seen = process(pid, "worker", 0.0, &[("read", seen)]);
        seen.live.by_cpu = vec![CpuShare {
            syscalls: seen.syscalls.take().unwrap(),
            ..CpuShare::default()
        }];
        seen.exited = exposure.short_lived;
        scaler.learn([(&seen, &exposure)].into_iter(), one_window);
        scaler.extend(&mut seen, &exposure)?;
        Some(
            seen.live
                .by_cpu
                .iter()
                .flat_map(|share| &share.syscalls)
                .map(|count| count.calls)
                .sum(),
        )
    }

    fn ran(watched_ms: f64, unwatched_ms: f64) -> Exposure {
        Exposure {
            watched_ns: watched_ms * 1e6,
            unwatched_ns: unwatched_ms * 1e6,
            ..Exposure::default()
        }
    }

    #[test]
    fn a_burst_between_windows_is_counted_from_an_earlier_one() {
        let mut scaler = Scaler::default();
        assert_eq!(interval(&mut scaler, 7, 0, ran(0.0, 50.0)), None);
        assert_eq!(
            interval(&mut scaler, 7, 40_000, ran(10.0, 40.0)),
            Some(200_000)
        );
        assert_eq!(interval(&mut scaler, 7, 0, ran(0.0, 50.0)), Some(200_000));
    }

    #[test]
    fn a_saturated_process_reads_as_it_runs_unwatched() {
        let mut scaler = Scaler {
            costs: Costs {
                probe_ns: 150.0,
                null_syscall_ns: 200.0,
            },
            ..Scaler::default()
        };
        let slowed = Exposure {
            probes: 25_000.0,
            ..ran(10.0, 990.0)
        };
        assert_eq!(
            interval(&mut scaler, 7, 25_000, slowed),
            Some(25_000 + 990_000_000 / 250)
        );
    }

    #[test]
    fn a_jump_shows_in_the_same_interval() {
        let mut scaler = Scaler::default();
        interval(&mut scaler, 7, 1000, ran(1000.0, 0.0));
        assert_eq!(
            interval(&mut scaler, 7, 20_000, ran(5.0, 995.0)),
            Some(4_000_000)
        );
    }

    #[test]
    fn one_window_in_a_stall_does_not_empty_the_row() {
        let mut scaler = Scaler::default();
        interval(&mut scaler, 7, 40_000, ran(1000.0, 0.0));
        assert_eq!(
            interval_of(&mut scaler, 7, 0, ran(125.0, 875.0), true),
            Some(17_500)
        );
    }

    #[test]
    fn a_restarted_program_is_counted_before_a_window_catches_it() {
        let mut scaler = Scaler::default();
        interval(&mut scaler, 7, 40_000, ran(1000.0, 0.0));
        assert_eq!(interval(&mut scaler, 8, 0, ran(0.0, 500.0)), Some(20_000));
    }

    #[test]
    fn a_parent_that_has_ended_keeps_its_own_syscalls() {
        let mut scaler = Scaler::default();
        let mut rows = [(7, "clone"), (8, "getppid")]
            .map(|(pid, name)| process(pid, "worker", 0.0, &[(name, 100)]));
        for row in &mut rows {
            row.live.by_cpu = vec![CpuShare {
                syscalls: row.syscalls.take().unwrap(),
                ..CpuShare::default()
            }];
            row.exited = true;
        }
        let exposures = [
            ran(10.0, 90.0),
            Exposure {
                short_lived: true,
                ..ran(0.1, 0.0)
            },
        ];
        scaler.learn(rows.iter().zip(&exposures), false);
        scaler.extend(&mut rows[0], &exposures[0]);
        let counts = &rows[0].live.by_cpu[0].syscalls;
        assert_eq!((counts.len(), counts[0].calls), (1, 1000));
    }

    #[test]
    fn a_brief_process_borrows_from_others_of_its_name() {
        let mut scaler = Scaler::default();
        interval(
            &mut scaler,
            7,
            30,
            Exposure {
                short_lived: true,
                ..ran(0.5, 0.0)
            },
        );
        assert_eq!(
            interval(
                &mut scaler,
                8,
                0,
                Exposure {
                    short_lived: true,
                    ..ran(0.0, 0.5)
                }
            ),
            Some(30)
        );
    }
}

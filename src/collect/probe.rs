//! Runs a tap within its budget.

use std::os::fd::RawFd;
use std::time::Duration;

use super::governor::{Governor, Policy, Spending};
use super::ledger::Ledger;
use super::probe_cost::ProbeCost;
use super::tap::{Activity, SwitchHook, Tap};
use crate::model::reason::Reason;
use crate::model::sample::{CpuSample, ProbeSample, Sample, Source};
use crate::model::value::Quality;
use crate::sys::process::{monotonic_time, thread_cpu_time};

/// The switch hook costs about this many syscall probes, measured on a pipe ping-pong.
const SWITCH_HOOK_COST: f64 = 3.0;
/// When credit is short, a switch hook that takes over the first part of the budget is shed. It
/// comes back when it would take under the second.
const SHED_HOOK_ABOVE: f64 = 0.3;
const RESTORE_HOOK_BELOW: f64 = 0.2;

/// The next window comes early once processes that none has caught take this share of the CPU time.
const HURRY_ABOVE_UNSEEN: f64 = 0.1;
/// The probe is timed only when it attaches, so one that stays on keeps the cost that it began
/// with. A few trials at the start keep one spoilt timing, or a cold first attach, from setting it.
const TRIAL_ATTACHES: usize = 3;

/// What the probe saw in one interval.
pub struct Watch {
    pub ledger: Ledger,
    pub sample: ProbeSample,
    pub unbroken: bool,
    /// All that it saw was in a single window.
    pub one_window: bool,
    pub call_cost_ns: f64,
    pub null_syscall_ns: f64,
    /// What a switch costs inside a window and not outside one, in syscall probes.
    pub switch_cost: f64,
}

pub struct Probe {
    tap: Box<dyn Tap>,
    source: Source,
    budget: f64,
    governor: Governor,
    cost: ProbeCost,
    ledger: Ledger,
    /// Since when it has been attached, or since the interval began if that is later.
    attached: Option<Duration>,
    watched: Duration,
    /// Attaches in this interval.
    windows: u32,
    unbroken: bool,
    began_unbroken: bool,
    /// A shed hook is on only inside windows, where it tells who was watched for how long.
    hook_shed: bool,
    activity: Vec<Activity>,
    spent_by_cpu_s: Vec<f64>,
    spent_attaching_s: f64,
}

impl Probe {
    pub fn start(
        tap: Box<dyn Tap>,
        source: Source,
        budget: f64,
        policy: Policy,
    ) -> Result<Self, Reason> {
        let mut probe = Self {
            tap,
            source,
            budget,
            governor: Governor::new(budget, policy, monotonic_time(), fastrand::Rng::new()),
            cost: ProbeCost::default(),
            ledger: Ledger::default(),
            attached: None,
            watched: Duration::ZERO,
            windows: 0,
            unbroken: true,
            began_unbroken: true,
            hook_shed: false,
            activity: Vec::new(),
            spent_by_cpu_s: Vec::new(),
            spent_attaching_s: 0.0,
        };
        let mut attach_cost = Duration::MAX;
        for trial in 0..if policy == Policy::DetachOnce {
            1
        } else {
            TRIAL_ATTACHES
        } {
            if trial > 0 {
                probe.tap.detach(&mut probe.ledger);
            }
            let start = thread_cpu_time();
            probe.attach()?;
            attach_cost = attach_cost.min(thread_cpu_time().saturating_sub(start));
        }
        probe.governor.start_with(attach_cost.as_secs_f64());
        Ok(probe)
    }

    pub fn has_hooks(&self) -> bool {
        self.tap.has_hooks()
    }

    pub fn is_parked(&self) -> bool {
        self.governor.is_parked()
    }

    pub fn hook_is_shed(&self) -> bool {
        self.hook_shed
    }

    pub fn next_step(&self) -> Duration {
        self.governor.next_step()
    }

    /// Settles what the hooks have counted so far. Returns the pids that have run in this interval.
    pub fn trust_hooks(&mut self, trusted: bool) -> Vec<u32> {
        self.tap.drain(&mut self.ledger);
        self.tap.trust_hooks(trusted);
        self.ledger
            .tallies
            .iter()
            .filter(|tally| !tally.exited)
            .map(|tally| tally.local_pid.unwrap_or(tally.pid))
            .collect()
    }

    pub fn follow_cpus(&mut self, online: &[u32], fault_counters: &[(u32, RawFd)]) {
        self.tap
            .follow_cpus(online, fault_counters, &mut self.ledger);
        self.activity = self.tap.activity(&mut self.ledger);
    }

    /// Pays for what has happened since the last step, and attaches or detaches as the budget says.
    pub fn step(&mut self) {
        let activity = self.tap.activity(&mut self.ledger);
        self.spent_by_cpu_s.resize(activity.len(), 0.0);
        let hook_is_windowed =
            self.hook_shed && self.attached.is_some() && !self.governor.is_unbroken();
        let mut dearest = Spending::default();
        for ((now, then), spent_s) in activity
            .iter()
            .zip(&self.activity)
            .zip(&mut self.spent_by_cpu_s)
        {
            let calls_s = now.calls.saturating_sub(then.calls) as f64 * self.cost.call_ns / 1e9;
            let hooks_s =
                now.hook_work.saturating_sub(then.hook_work) as f64 * self.cost.call_ns / 1e9;
            *spent_s += calls_s + hooks_s;
            if calls_s + hooks_s > dearest.windowed_s + dearest.standing_s {
                dearest = match hook_is_windowed {
                    true => Spending {
                        windowed_s: calls_s + hooks_s,
                        standing_s: 0.0,
                    },
                    false => Spending {
                        windowed_s: calls_s,
                        standing_s: hooks_s,
                    },
                };
            }
        }
        self.activity = activity;
        self.governor.step(monotonic_time(), dearest);
        self.hook_shed |= self.has_hooks()
            && self.governor.is_short()
            && self.governor.standing_part_of_budget() > SHED_HOOK_ABOVE;
        self.obey_governor();
    }

    fn obey_governor(&mut self) {
        let (wants_attached, start) = (self.governor.wants_attached(), thread_cpu_time());
        let wants_hook = match self.hook_shed {
            false => SwitchHook::Always,
            true if wants_attached && !self.governor.is_unbroken() => SwitchHook::InWindow,
            true => SwitchHook::Off,
        };
        if let Some(since) = self.attached.take_if(|_| !wants_attached) {
            self.watched += monotonic_time().saturating_sub(since);
            self.unbroken = false;
            self.tap.detach(&mut self.ledger);
            self.tap.hook_switches(wants_hook);
            return self.charge_since(start);
        }
        self.tap.hook_switches(wants_hook);
        if wants_attached && self.attached.is_none() {
            // A window that fails to open is a window missed; the figures are scaled from the others.
            let _ = self.attach();
            self.charge_since(start);
        }
    }

    fn attach(&mut self) -> Result<(), Reason> {
        let alone_ns = self.cost.begin();
        self.tap.attach()?;
        let now = monotonic_time();
        self.attached = Some(now);
        self.windows += 1;
        self.governor.attached_at(now);
        alone_ns
            .into_iter()
            .for_each(|alone_ns| self.cost.finish(alone_ns));
        Ok(())
    }

    fn charge_since(&mut self, start: Duration) {
        let cost_s = thread_cpu_time().saturating_sub(start).as_secs_f64();
        self.spent_attaching_s += cost_s;
        self.governor.charge_switch_over(cost_s);
    }

    /// Ends the interval. `so_far` has what kptitop's other probes cost in it.
    pub fn take_watch(&mut self, so_far: &ProbeSample, elapsed_ns: u64) -> Watch {
        self.step();
        self.tap.drain(&mut self.ledger);
        let now = monotonic_time();
        if let Some(since) = &mut self.attached {
            self.watched += now.saturating_sub(std::mem::replace(since, now));
        }
        self.governor
            .charge_standing(so_far.overhead_ns as f64 / 1e9);
        let spent_s = self.spent_by_cpu_s.drain(..).fold(0.0, f64::max)
            + std::mem::take(&mut self.spent_attaching_s);
        let (ledger, watched) = (
            std::mem::take(&mut self.ledger),
            std::mem::take(&mut self.watched),
        );
        Watch {
            sample: ProbeSample {
                source: self.source,
                watched_ns: if self.unbroken {
                    elapsed_ns
                } else {
                    watched.as_nanos() as u64
                },
                overhead_ns: so_far.overhead_ns + (spent_s * 1e9) as u64,
                dropped: ledger.dropped,
                quality: if self.unbroken {
                    Quality::Exact
                } else {
                    Quality::Sampled
                },
                event_quality: so_far.event_quality,
                call_cost_ns: Some(self.cost.call_ns as u32),
                null_syscall_ns: Some(self.cost.null_syscall_ns as u32),
            },
            ledger,
            unbroken: self.unbroken,
            one_window: std::mem::take(&mut self.windows) <= 1
                && !self.unbroken
                && !self.began_unbroken,
            call_cost_ns: self.cost.call_ns,
            null_syscall_ns: self.cost.null_syscall_ns,
            switch_cost: if self.hook_shed && !self.unbroken {
                SWITCH_HOOK_COST
            } else {
                0.0
            },
        }
    }

    /// Plans the next interval on the finished one's rates.
    pub fn reconsider(&mut self, sample: &Sample) {
        let (cpus, elapsed_ns) = (&sample.cpus, sample.elapsed_ns);
        if sample.unseen_share() > HURRY_ABOVE_UNSEEN {
            self.governor.hurry();
        }
        let dearest_share = |probes: fn(&CpuSample) -> f64| {
            cpus.iter().map(probes).fold(0.0, f64::max) * self.cost.call_ns
                / elapsed_ns.max(1) as f64
        };
        let calls_share = dearest_share(|cpu| cpu.syscalls.unwrap_or(0) as f64);
        let hook_share = dearest_share(|cpu| SWITCH_HOOK_COST * cpu.switches.unwrap_or(0) as f64);
        self.hook_shed &= hook_share >= RESTORE_HOOK_BELOW * self.budget;
        self.governor.reconsider(
            calls_share,
            calls_share + if self.hook_shed { hook_share } else { 0.0 },
        );
        self.obey_governor();
        (self.unbroken, self.began_unbroken) =
            (self.attached.is_some(), self.governor.is_unbroken());
    }
}

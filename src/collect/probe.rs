//! Runs a tap within its budget, and measures what it costs on this host.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::budget::{Governor, Policy, Spending};
use super::ledger::Ledger;
use super::tap::{Activity, Tap};
use crate::model::profile::median;
use crate::model::sample::{CpuSample, ProbeSample, Source};
use crate::model::status::Problem;
use crate::sys::entries::null_syscall;
use crate::sys::process::{monotonic_time, thread_cpu_time};

/// The cost of a scheduler hook, and of a software perf event, in syscall probes. docs/overhead.md.
const HOOK_COST: f64 = 1.5;
const SOFTWARE_EVENT_COST: f64 = 0.2;
/// Past this part of the budget, the switch hook joins the windows; below the second it leaves them.
const WINDOW_HOOK_ABOVE: f64 = 0.35;
const FREE_HOOK_BELOW: f64 = 0.2;
const REMEASURE_EVERY: Duration = Duration::from_millis(700);

/// What the probe saw in one interval.
pub struct Watch {
    pub ledger: Ledger,
    pub sample: ProbeSample,
    pub unbroken: bool,
    pub call_cost_ns: f64,
    /// What a switch costs inside a window and not outside one.
    pub switch_cost_ns: f64,
}

pub struct Probe {
    tap: Box<dyn Tap>,
    source: Source,
    budget: f64,
    governor: Governor,
    ledger: Ledger,
    /// Since when it has been attached, or since the interval began if that is later.
    attached: Option<Duration>,
    watched: Duration,
    unbroken: bool,
    switch_hook_windowed: bool,
    activity: Vec<Activity>,
    spent_by_cpu_s: Vec<f64>,
    spent_attaching_s: f64,
    /// The latest timings of a null syscall: alone, and what the probe adds.
    timings_ns: VecDeque<(f64, f64)>,
    timed_at: Duration,
    call_cost_ns: f64,
}

impl Probe {
    pub fn start(tap: Box<dyn Tap>, source: Source, budget: f64, policy: Policy) -> Result<Self, Problem> {
        let now = monotonic_time();
        let mut probe = Self {
            tap,
            source,
            budget,
            governor: Governor::new(budget, policy, now, fastrand::Rng::new()),
            ledger: Ledger::default(),
            attached: None,
            watched: Duration::ZERO,
            unbroken: true,
            switch_hook_windowed: false,
            activity: Vec::new(),
            spent_by_cpu_s: Vec::new(),
            spent_attaching_s: 0.0,
            timings_ns: VecDeque::new(),
            timed_at: Duration::ZERO,
            call_cost_ns: 0.0,
        };
        probe.attach()?;
        Ok(probe)
    }

    pub fn has_hooks(&self) -> bool {
        self.tap.has_hooks()
    }

    pub fn is_parked(&self) -> bool {
        self.governor.is_parked()
    }

    pub fn switch_hook_windowed(&self) -> bool {
        self.switch_hook_windowed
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
        self.tap.follow_cpus(online, fault_counters, &mut self.ledger);
        self.activity = self.tap.activity(&mut self.ledger);
    }

    /// Pays for what has happened since the last step, and attaches or detaches as the budget says.
    pub fn step(&mut self) {
        let activity = self.tap.activity(&mut self.ledger);
        self.spent_by_cpu_s.resize(activity.len(), 0.0);
        let mut dearest = Spending::default();
        for ((now, then), spent_s) in activity.iter().zip(&self.activity).zip(&mut self.spent_by_cpu_s) {
            let calls_s = now.calls.saturating_sub(then.calls) as f64 * self.call_cost_ns / 1e9;
            let hooks_s = now.hook_runs.saturating_sub(then.hook_runs) as f64 * HOOK_COST * self.call_cost_ns / 1e9;
            *spent_s += calls_s + hooks_s;
            if calls_s + hooks_s > dearest.windowed_s + dearest.standing_s {
                dearest = match self.switch_hook_windowed && self.attached.is_some() {
                    true => Spending { windowed_s: calls_s + hooks_s, standing_s: 0.0 },
                    false => Spending { windowed_s: calls_s, standing_s: hooks_s },
                };
            }
        }
        self.activity = activity;
        self.governor.step(monotonic_time(), dearest);
        let hook_is_dear = self.governor.standing_part_of_budget() > WINDOW_HOOK_ABOVE;
        if self.has_hooks() && hook_is_dear && !self.governor.is_unbroken() {
            self.window_switch_hook(true);
        }
        self.obey_governor();
    }

    fn window_switch_hook(&mut self, windowed: bool) {
        if std::mem::replace(&mut self.switch_hook_windowed, windowed) != windowed {
            self.tap.window_switch_hook(windowed);
        }
    }

    fn obey_governor(&mut self) {
        match (self.governor.wants_attached(), self.attached) {
            // A window that fails to open is a window missed; the figures are scaled from the others.
            (true, None) => drop(self.attach()),
            (false, Some(since)) => {
                self.watched += monotonic_time().saturating_sub(since);
                (self.attached, self.unbroken) = (None, false);
                let start = thread_cpu_time();
                self.tap.detach(&mut self.ledger);
                self.charge_since(start);
            }
            _ => {}
        }
    }

    fn attach(&mut self) -> Result<(), Problem> {
        let alone_ns =
            (self.timings_ns.is_empty() || monotonic_time() > self.timed_at + REMEASURE_EVERY).then(time_null_syscall);
        let start = thread_cpu_time();
        self.tap.attach()?;
        let now = monotonic_time();
        self.attached = Some(now);
        self.charge_since(start);
        self.governor.attached_at(now);
        if let Some(alone_ns) = alone_ns {
            self.timings_ns.truncate(14);
            self.timings_ns.push_front((alone_ns, time_null_syscall() - alone_ns));
            // However noisy the timing, no probe is free.
            self.call_cost_ns =
                median(self.timings_ns.iter().map(|t| t.1).collect()).unwrap_or(0.0).max(0.05 * alone_ns).max(30.0);
            self.timed_at = now;
        }
        Ok(())
    }

    fn charge_since(&mut self, start: Duration) {
        let cost_s = thread_cpu_time().saturating_sub(start).as_secs_f64();
        self.spent_attaching_s += cost_s;
        self.governor.charge_switch_over(cost_s);
    }

    /// Ends the interval. `cpus` holds its switches and faults, which cost a little to count.
    pub fn take_watch(&mut self, cpus: &[CpuSample]) -> Watch {
        self.step();
        self.tap.drain(&mut self.ledger);
        let now = monotonic_time();
        if let Some(since) = &mut self.attached {
            self.watched += now.saturating_sub(std::mem::replace(since, now));
        }
        let events = cpus.iter().map(|cpu| cpu.switches.unwrap_or(0) + cpu.faults.unwrap_or(0)).max().unwrap_or(0);
        let events_s = events as f64 * SOFTWARE_EVENT_COST * self.call_cost_ns / 1e9;
        self.governor.charge_standing(events_s);
        let probes_s = self.spent_by_cpu_s.drain(..).fold(0.0, f64::max);
        let ledger = std::mem::take(&mut self.ledger);
        Watch {
            sample: ProbeSample {
                source: self.source,
                watched_ns: std::mem::take(&mut self.watched).as_nanos() as u64,
                overhead_ns: ((probes_s + events_s + std::mem::take(&mut self.spent_attaching_s)) * 1e9) as u64,
                dropped: ledger.dropped,
                call_cost_ns: Some(self.call_cost_ns as u32),
                null_syscall_ns: median(self.timings_ns.iter().map(|t| t.0).collect()).map(|ns| ns as u32),
                ..ProbeSample::default()
            },
            ledger,
            unbroken: std::mem::replace(&mut self.unbroken, self.attached.is_some()),
            call_cost_ns: self.call_cost_ns,
            switch_cost_ns: if self.switch_hook_windowed { HOOK_COST * self.call_cost_ns } else { 0.0 },
        }
    }

    /// Goes back to counting without a break if the finished interval's rates would fit the budget.
    pub fn reconsider(&mut self, cpus: &[CpuSample], elapsed_ns: u64) {
        let share = |events: Option<u64>| events.unwrap_or(0) as f64 * self.call_cost_ns / elapsed_ns.max(1) as f64;
        let hook_share =
            |cpu: &CpuSample| if self.switch_hook_windowed { HOOK_COST * share(cpu.switches) } else { 0.0 };
        let hook_fits = cpus.iter().all(|cpu| hook_share(cpu) < FREE_HOOK_BELOW * self.budget);
        let unbroken_share = cpus.iter().map(|cpu| share(cpu.syscalls) + hook_share(cpu)).fold(0.0, f64::max);
        self.governor.reconsider(unbroken_share);
        if hook_fits || self.governor.is_unbroken() {
            self.window_switch_hook(false);
        }
        self.obey_governor();
        self.unbroken = self.attached.is_some();
    }
}

/// The median of a few short batches, about 0.2 ms in all.
fn time_null_syscall() -> f64 {
    let batch_ns = |calls: u32| {
        let start = Instant::now();
        (0..calls).for_each(|_| null_syscall());
        start.elapsed().as_nanos() as f64 / f64::from(calls)
    };
    batch_ns(8);
    // A whole number of the perf source's sampling periods, so that each batch pays for its samples.
    let period = super::tracepoint::SAMPLE_PERIOD as u32;
    let (calls, batches) = if batch_ns(8) > 2000.0 { (period, 3) } else { (3 * period, 7) };
    median((0..batches).map(|_| batch_ns(calls)).collect()).unwrap_or(0.0)
}

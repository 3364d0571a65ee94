//! When the syscall probe may be attached. It is told the time and the spending, and does no I/O.
//!
//! Credit builds up at the budget's rate and the probes spend it. While there is credit the probe
//! stays on. When it runs out, the probe is attached only in windows sized to fit, at random times.

use std::time::Duration;

/// How long a jump in load can go unnoticed.
const CHECK_EVERY: Duration = Duration::from_millis(50);
/// Each attach interrupts every CPU, so there are at most four a second on average.
const SHORTEST_PERIOD_S: f64 = 0.25;
const SHORTEST_WINDOW_S: f64 = 0.001;
/// Windows aim below the budget, since their cost is known only afterwards.
const WINDOW_AIM: f64 = 0.7;
/// The most of that aim that attaching and detaching may take.
const ATTACH_SHARE: f64 = 0.5;
/// Counting resumes without a break once it would take less than this of the budget.
const RESUME_BELOW: f64 = 0.9;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    NeverDetach,
    Windows,
    /// For hosts whose CPUs must not be interrupted again and again.
    DetachOnce,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Unbroken,
    Waiting { until: Duration },
    Window { until: Duration },
    Parked,
}

/// What the dearest CPU paid since the last step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spending {
    /// For probes that come and go with the windows.
    pub windowed_s: f64,
    /// For those that are always on.
    pub standing_s: f64,
}

pub struct Governor {
    budget: f64,
    policy: Policy,
    state: State,
    credit_s: f64,
    last_step: Duration,
    /// Fading sums, whose ratio is the share of a CPU that the probe takes while attached.
    recent_spent_s: f64,
    recent_watched_s: f64,
    standing_share: f64,
    cycle_cost_s: f64,
    window_s: f64,
    random: fastrand::Rng,
}

impl Governor {
    pub fn new(budget: f64, policy: Policy, now: Duration, random: fastrand::Rng) -> Self {
        Self {
            budget,
            policy,
            state: State::Unbroken,
            credit_s: 0.0,
            last_step: now,
            recent_spent_s: 0.0,
            recent_watched_s: 0.0,
            standing_share: 0.0,
            cycle_cost_s: 0.0,
            window_s: 0.0,
            random,
        }
    }

    /// A second's worth rides out a short burst; where there is no way back, ten seconds' worth.
    /// Where attaching is dear, detaching to save less than a few attaches would save nothing.
    fn most_credit_s(&self) -> f64 {
        (self.budget
            * if self.policy == Policy::DetachOnce {
                10.0
            } else {
                1.0
            })
        .max(4.0 * self.cycle_cost_s)
    }

    pub fn wants_attached(&self) -> bool {
        matches!(self.state, State::Unbroken | State::Window { .. })
    }

    pub fn is_unbroken(&self) -> bool {
        self.state == State::Unbroken
    }

    /// Whether the probes are spending more than they may.
    pub fn is_short(&self) -> bool {
        self.policy != Policy::NeverDetach
            && (!self.is_unbroken() || self.credit_s < 0.6 * self.most_credit_s())
    }

    pub fn is_parked(&self) -> bool {
        self.state == State::Parked
    }

    /// The share of a CPU that the always-on probes take, over that of the budget.
    pub fn standing_part_of_budget(&self) -> f64 {
        self.standing_share / self.budget
    }

    pub fn next_step(&self) -> Duration {
        match self.state {
            // At first the load is unknown, so look early.
            State::Unbroken if self.recent_watched_s == 0.0 => self.last_step + CHECK_EVERY / 5,
            State::Unbroken | State::Parked => self.last_step + CHECK_EVERY,
            State::Window { until } => until.min(self.last_step + CHECK_EVERY),
            State::Waiting { until } => until.min(self.last_step + 5 * CHECK_EVERY),
        }
    }

    /// The attaches at the start are not charged, but they tell what later ones will cost.
    pub fn start_with(&mut self, attach_cost_s: f64) {
        self.cycle_cost_s = 2.0 * attach_cost_s;
        self.credit_s = self.most_credit_s();
    }

    /// Charges the CPU time of attaching or of detaching.
    pub fn charge_switch_over(&mut self, cost_s: f64) {
        self.credit_s -= cost_s;
        self.cycle_cost_s = 0.8 * self.cycle_cost_s + 0.4 * cost_s;
    }

    /// Charges a standing cost that is known only once an interval has ended.
    pub fn charge_standing(&mut self, cost_s: f64) {
        self.credit_s -= cost_s.min(0.5 * self.most_credit_s());
    }

    pub fn step(&mut self, now: Duration, spending: Spending) {
        let elapsed_s = now.saturating_sub(self.last_step).as_secs_f64();
        self.last_step = now;
        let income_s = elapsed_s * self.budget * if self.is_unbroken() { 1.0 } else { WINDOW_AIM };
        let most_s = self.most_credit_s();
        self.credit_s = (self.credit_s + income_s - spending.windowed_s - spending.standing_s)
            .clamp(-3.0 * most_s, most_s);
        let weight = (elapsed_s / 0.2).min(1.0);
        self.standing_share +=
            weight * (spending.standing_s / elapsed_s.max(1e-6) - self.standing_share);
        if self.wants_attached() {
            let keep = if self.is_unbroken() { 0.0 } else { 0.8 };
            self.recent_spent_s = keep * self.recent_spent_s + spending.windowed_s;
            self.recent_watched_s = keep * self.recent_watched_s + elapsed_s;
        }
        self.state = match (self.state, self.policy) {
            (State::Unbroken, Policy::Windows) if self.credit_s < 0.0 => self.wait(now),
            (State::Unbroken, Policy::DetachOnce) if self.credit_s < 0.0 => State::Parked,
            (State::Window { until }, _) if now >= until || self.credit_s <= -2.0 * most_s => {
                self.wait(now)
            }
            (State::Waiting { until }, _) if now >= until => State::Window {
                until: now + Duration::from_secs_f64(self.window_s),
            },
            (state, _) => state,
        };
    }

    /// Starts the open window's time afresh, since attaching can take longer than the window.
    pub fn attached_at(&mut self, now: Duration) {
        if let State::Window { until } = &mut self.state {
            *until = now + Duration::from_secs_f64(self.window_s);
        }
        self.last_step = now;
    }

    fn wait(&mut self, now: Duration) -> State {
        let aim = self.budget * WINDOW_AIM;
        let allowance = (aim - self.standing_share).max(0.25 * aim);
        let period_s = SHORTEST_PERIOD_S
            .max(self.cycle_cost_s / (ATTACH_SHARE * allowance))
            .min(60.0);
        let in_debt = (1.0 + 0.5 * self.credit_s / self.most_credit_s()).clamp(0.3, 1.2);
        let spend_s = (period_s * allowance - self.cycle_cost_s).max(0.0) * in_debt;
        let load = (self.recent_spent_s / self.recent_watched_s.max(1e-6)).max(1e-6);
        self.window_s = (spend_s / load).clamp(SHORTEST_WINDOW_S, 0.9 * period_s);
        // Random gaps keep windows from falling in step with a periodic workload.
        let gap_s = (period_s - self.window_s) * (0.2 + 1.6 * self.random.f64());
        State::Waiting {
            until: now + Duration::from_secs_f64(gap_s),
        }
    }

    /// Brings the next window forward, unless that would deepen a debt.
    pub fn hurry(&mut self) {
        let may_borrow = self.credit_s > -self.most_credit_s();
        if let (State::Waiting { until }, true) = (&mut self.state, may_borrow) {
            *until = (*until).min(self.last_step + Duration::from_secs_f64(SHORTEST_PERIOD_S));
        }
    }

    /// Called between intervals, with the share of a CPU that the probe would have taken over the
    /// last one: counting without a break, and with what it needs inside windows.
    pub fn reconsider(&mut self, unbroken_share: f64, windowed_share: f64) {
        // The interval's mean is a better guide to a bursty load than the last few windows are.
        self.recent_watched_s = self
            .recent_watched_s
            .clamp(SHORTEST_WINDOW_S, SHORTEST_PERIOD_S);
        self.recent_spent_s = self.recent_watched_s * windowed_share.min(0.8);
        let in_windows = matches!(self.state, State::Waiting { .. } | State::Window { .. });
        if in_windows
            && self.credit_s > -self.most_credit_s()
            && unbroken_share + self.standing_share < RESUME_BELOW * self.budget
        {
            self.credit_s = self.credit_s.max(0.25 * self.most_credit_s());
            self.state = State::Unbroken;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Outcome {
        spent_share: f64,
        duty: f64,
        attaches_per_s: f64,
    }

    /// Runs a minute in which, at second `t`, an attached probe takes `load(t)` of a CPU.
    fn simulate(policy: Policy, attach_s: f64, load: impl Fn(f64) -> f64) -> Outcome {
        let mut governor = Governor::new(0.01, policy, Duration::ZERO, fastrand::Rng::with_seed(1));
        governor.start_with(attach_s / 2.0);
        let (mut now, mut spent_s, mut watched_s, mut attaches) = (Duration::ZERO, 0.0, 0.0, 0.0);
        while now.as_secs() < 60 {
            let (was_attached, next) = (governor.wants_attached(), governor.next_step());
            let (from_s, span_s) = (
                now.as_secs_f64(),
                if was_attached {
                    (next - now).as_secs_f64()
                } else {
                    0.0
                },
            );
            let windowed_s = (0..50)
                .map(|i| load(from_s + span_s * f64::from(i) / 50.0))
                .sum::<f64>()
                * span_s
                / 50.0;
            governor.step(
                next,
                Spending {
                    windowed_s,
                    standing_s: 0.0,
                },
            );
            if next.as_secs() > now.as_secs() {
                let mean_load = (0..100)
                    .map(|i| load(from_s - f64::from(i) / 100.0))
                    .sum::<f64>()
                    / 100.0;
                governor.reconsider(mean_load, mean_load);
            }
            if governor.wants_attached() != was_attached {
                governor.charge_switch_over(attach_s / 2.0);
                spent_s += attach_s / 2.0;
                attaches += 0.5;
            }
            (now, spent_s, watched_s) = (next, spent_s + windowed_s, watched_s + span_s);
        }
        Outcome {
            spent_share: spent_s / 60.0,
            duty: watched_s / now.as_secs_f64(),
            attaches_per_s: attaches / 60.0,
        }
    }

    #[test]
    fn a_load_that_fits_is_counted_without_a_break() {
        let outcome = simulate(Policy::Windows, 0.0005, |_| 0.0095);
        assert!(outcome.duty > 0.9999 && outcome.attaches_per_s == 0.0);
    }

    #[test]
    fn steady_bursty_and_jumping_loads_all_stay_in_budget() {
        let loads: [fn(f64) -> f64; 4] = [
            |_| 0.4,
            |_| 0.02,
            |t| if t.fract() < 0.07 { 0.4 } else { 0.0 },
            |t| if t % 20.0 < 10.0 { 0.001 } else { 0.4 },
        ];
        for (load, attach_s) in loads
            .into_iter()
            .flat_map(|load| [(load, 0.0005), (load, 0.0043)])
        {
            let outcome = simulate(Policy::Windows, attach_s, load);
            assert!(
                (0.003..0.01).contains(&outcome.spent_share),
                "spent {}",
                outcome.spent_share
            );
            assert!(
                outcome.attaches_per_s < 4.5,
                "{} attaches a second",
                outcome.attaches_per_s
            );
        }
    }

    #[test]
    fn counting_resumes_when_the_load_falls() {
        assert!(
            simulate(Policy::Windows, 0.0005, |t| if t < 6.0 {
                0.4
            } else {
                0.002
            })
            .duty
                > 0.86
        );
    }

    #[test]
    fn the_other_policies_never_cycle() {
        assert!(simulate(Policy::NeverDetach, 0.0005, |_| 0.4).duty > 0.9999);
        assert!(simulate(Policy::DetachOnce, 0.0005, |_| 0.4).attaches_per_s * 60.0 <= 0.5);
    }
}

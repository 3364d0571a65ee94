//! One budget for every instrument. It is told the time and the spending, and does no I/O.
//!
//! Each CPU earns credit at the budget's rate, up to a small reserve that rides out bursts, and
//! pays for what any instrument does on it. The CPU with the least credit speaks for them all.

use std::collections::BTreeMap;
use std::time::Duration;

/// Recent spending is averaged over about this long.
const RECENT_S: f64 = 0.2;
/// A debt is forgiven beyond this many reserves, so that one accident does not blind it for long.
const DEEPEST_DEBT: f64 = 4.0;

/// Whatever takes time from the workload. A new one needs only a name here and calls to `charge`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Instrument {
    /// The probe on every syscall.
    Calls,
    /// The hooks and software events on every switch and fault.
    Events,
    /// Attaching and detaching those two.
    Attaching,
    /// The hooks on timers, forks, execs and exits.
    Lifecycle,
    ClockSamples,
    HardwareCounters,
}

#[derive(Default)]
struct CpuAccount {
    credit_s: f64,
    unsettled_s: f64,
    this_interval_s: f64,
}

#[derive(Default)]
struct InstrumentAccount {
    unsettled_by_cpu_s: BTreeMap<u32, f64>,
    recent_share: f64,
}

pub struct Budget {
    share: f64,
    reserve_s: f64,
    settled_at: Duration,
    cpus: BTreeMap<u32, CpuAccount>,
    instruments: BTreeMap<Instrument, InstrumentAccount>,
}

impl Budget {
    /// `share` is of any one CPU.
    pub fn new(share: f64, opening_credit_s: f64, cpus: &[u32], now: Duration) -> Self {
        let mut budget = Self {
            share,
            reserve_s: opening_credit_s,
            settled_at: now,
            cpus: BTreeMap::new(),
            instruments: BTreeMap::new(),
        };
        for &cpu in cpus {
            budget.cpus.entry(cpu).or_default().credit_s = opening_credit_s;
        }
        budget
    }

    pub fn share(&self) -> f64 {
        self.share
    }

    pub fn set_share(&mut self, share: f64) {
        self.share = share;
    }

    /// The most credit that a CPU can save up.
    pub fn reserve_s(&self) -> f64 {
        self.reserve_s
    }

    pub fn set_reserve(&mut self, reserve_s: f64) {
        self.reserve_s = reserve_s;
    }

    pub fn charge(&mut self, instrument: Instrument, cpu: u32, cost_s: f64) {
        self.cpus.entry(cpu).or_default().unsettled_s += cost_s;
        let account = self.instruments.entry(instrument).or_default();
        *account.unsettled_by_cpu_s.entry(cpu).or_default() += cost_s;
    }

    /// For work that interrupts every CPU, or that could have run on any.
    pub fn charge_every_cpu(&mut self, instrument: Instrument, cost_s: f64) {
        for cpu in self.cpus.keys().copied().collect::<Vec<_>>() {
            self.charge(instrument, cpu, cost_s);
        }
    }

    /// Pays out what has been earned since the last call, and takes what has been charged.
    pub fn settle(&mut self, now: Duration) {
        let elapsed_s = now.saturating_sub(self.settled_at).as_secs_f64();
        self.settled_at = now;
        for cpu in self.cpus.values_mut() {
            let spent_s = std::mem::take(&mut cpu.unsettled_s);
            let credit_s = cpu.credit_s + elapsed_s * self.share - spent_s;
            cpu.credit_s = credit_s.clamp(-DEEPEST_DEBT * self.reserve_s, self.reserve_s);
            cpu.this_interval_s += spent_s;
        }
        let span_s = elapsed_s.max(RECENT_S);
        for instrument in self.instruments.values_mut() {
            let spent = std::mem::take(&mut instrument.unsettled_by_cpu_s);
            let dearest_s = spent.into_values().fold(0.0, f64::max);
            instrument.recent_share *= 1.0 - elapsed_s / span_s;
            instrument.recent_share += dearest_s / span_s;
        }
    }

    /// What the poorest CPU has left. It is negative in debt.
    pub fn credit_s(&self) -> f64 {
        self.cpus
            .values()
            .map(|cpu| cpu.credit_s)
            .fold(self.reserve_s, f64::min)
    }

    /// The share of its dearest CPU that an instrument has taken of late.
    pub fn recent_share(&self, instrument: Instrument) -> f64 {
        self.instruments
            .get(&instrument)
            .map_or(0.0, |account| account.recent_share)
    }

    /// What the dearest CPU has paid since the last call.
    pub fn take_spending(&mut self) -> Duration {
        let spent = self
            .cpus
            .values_mut()
            .map(|cpu| std::mem::take(&mut cpu.this_interval_s));
        Duration::from_secs_f64(spent.fold(0.0, f64::max))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn instruments_on_one_cpu_add_up_and_those_on_different_cpus_do_not() {
        let mut budget = Budget::new(0.01, 0.005, &[0, 1], Duration::ZERO);
        budget.charge(Instrument::Calls, 0, 0.008);
        budget.charge(Instrument::ClockSamples, 0, 0.003);
        budget.charge(Instrument::Events, 1, 0.009);
        budget.charge_every_cpu(Instrument::Attaching, 0.001);
        budget.settle(SECOND);
        assert!((budget.credit_s() - 0.003).abs() < 1e-9);
        assert_eq!(budget.take_spending().as_micros(), 12_000);
        assert_eq!(budget.recent_share(Instrument::Events), 0.009);
    }

    #[test]
    fn neither_credit_nor_debt_grows_without_end() {
        let mut budget = Budget::new(0.01, 0.005, &[0], Duration::ZERO);
        budget.settle(100 * SECOND);
        assert_eq!(budget.credit_s(), 0.005);
        budget.charge(Instrument::Calls, 0, 60.0);
        budget.settle(101 * SECOND);
        assert_eq!(budget.credit_s(), -0.02);
    }
}

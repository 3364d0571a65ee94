//! The cost model: kernel entries and busy time in, time lost to KPTI out. docs/model.md explains it.

mod calibrated;
pub mod curve;
mod prices;
mod published;
mod refill;
mod span;
#[cfg(test)]
mod tests;

pub use prices::{Charge, Prices, Workload};
pub use span::Span;

use crate::model::entry::PerEntry;
use crate::model::host::{Host, KptiState, Tlb};
use crate::model::profile::Profile;
use crate::model::value::Quality;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Published,
    Calibrated,
    Paired,
}

impl Basis {
    pub fn name(self) -> &'static str {
        match self {
            Self::Published => "published",
            Self::Calibrated => "calibrated",
            Self::Paired => "paired",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    /// The share of CPU time that KPTI takes.
    pub cpu_pct: f64,
    /// Its share of busy time; `None` where there is too little to divide by.
    pub loss_pct: Option<Span>,
    pub basis: Basis,
    pub quality: Quality,
}

/// What one workload pays today, and would pay in each what-if.
#[derive(Clone, Copy, Debug, Default)]
pub struct Charges {
    pub today: Charge,
    pub if_kept: Charge,
    pub if_flushed: Charge,
}

#[derive(Clone, Debug)]
pub struct CostModel {
    pub kpti: KptiState,
    pub tlb: Tlb,
    kept: Prices,
    flushed: Prices,
    /// What each kind of entry takes in all on this host, where it was calibrated.
    pub whole_entry_ns: Option<PerEntry<f64>>,
}

impl CostModel {
    pub fn new(host: &Host, profile: Option<&Profile>) -> Self {
        let prices = |tlb| {
            profile.map_or_else(
                || published::prices(tlb),
                |profile| calibrated::prices(profile, tlb),
            )
        };
        Self {
            kpti: host.kpti,
            tlb: host.tlb(),
            kept: prices(Tlb::Kept),
            flushed: prices(Tlb::Flushed),
            whole_entry_ns: profile.map(calibrated::whole_entry_ns),
        }
    }

    pub fn prices(&self, tlb: Tlb) -> &Prices {
        match tlb {
            Tlb::Kept => &self.kept,
            Tlb::Flushed => &self.flushed,
        }
    }

    /// Where KPTI's state is unknown, the what-ifs take the workload as running without it.
    pub fn charges(&self, workload: &Workload) -> Charges {
        let is_on = self.kpti == KptiState::On;
        let today = if is_on {
            self.prices(self.tlb).already_paid(workload)
        } else {
            Charge::default()
        };
        let what_if = |tlb| match is_on && tlb == self.tlb {
            true => today,
            false => self.prices(tlb).would_pay(workload, today.ns),
        };
        Charges {
            today,
            if_kept: what_if(Tlb::Kept),
            if_flushed: what_if(Tlb::Flushed),
        }
    }

    /// Moves today's cost, within its range, toward what measured walk cycles say of it.
    pub fn weigh_walks(&self, cost_ns: Span, entries: f64, busy_ns: f64, walk_pct: f64) -> Span {
        if self.kpti != KptiState::On || self.prices(self.tlb).basis == Basis::Paired {
            return cost_ns;
        }
        let from_walks_ns = published::cost_from_walks_ns(entries, busy_ns * walk_pct / 100.0);
        Span {
            mid: (cost_ns.mid * from_walks_ns)
                .sqrt()
                .max(cost_ns.low)
                .min(cost_ns.high),
            ..cost_ns
        }
    }
}

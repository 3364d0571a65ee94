//! A host's two price lists, and what a workload pays by them today and in each what-if.

use super::charge::{Charge, Unburdened};
use super::prices::{Basis, Prices};
use super::tariff::Tariff;
use super::workload::{Code, TimedRefill, Workload};
use super::{calibrated, published};
use crate::model::entry::Entry;
use crate::model::host::{Host, KptiState, Tlb};
use crate::model::profile::Profile;
use crate::model::span::Span;

#[derive(Clone, Copy, Debug, Default)]
pub struct Charges {
    pub today: Charge,
    pub if_kept: Charge,
    pub if_flushed: Charge,
}

impl Charges {
    pub fn what_if(&self, tlb: Tlb) -> Charge {
        match tlb {
            Tlb::Kept => self.if_kept,
            Tlb::Flushed => self.if_flushed,
        }
    }
}

#[derive(Clone, Debug)]
pub struct CostModel {
    pub kpti: KptiState,
    pub tlb: Tlb,
    kept: Prices,
    flushed: Prices,
    /// The prices of the other mitigations.
    pub tariff: Tariff,
    /// What a null syscall takes in all on this host, where that was timed.
    pub null_syscall_ns: Option<f64>,
    /// How many times that it usually takes.
    pub usual_slowness: f64,
    /// The pid of the demo's load, and what it has timed of itself.
    pub demo: Option<(u32, TimedRefill)>,
}

impl CostModel {
    pub fn new(host: &Host, profile: Option<&Profile>) -> Self {
        let [kept, flushed] = [Tlb::Kept, Tlb::Flushed].map(|tlb| match profile {
            Some(profile) => calibrated::prices(profile, tlb),
            None => published::prices(tlb),
        });
        let kpti_ns = match (host.kpti, host.tlb()) {
            (KptiState::On, Tlb::Kept) => kept.entry_ns[Entry::Null],
            (KptiState::On, Tlb::Flushed) => flushed.entry_ns[Entry::Null],
            _ => Span::default(),
        };
        Self {
            tariff: Tariff::new(host, profile, kpti_ns),
            kpti: host.kpti,
            tlb: host.tlb(),
            kept,
            flushed,
            null_syscall_ns: profile.and_then(|profile| profile.entry_ns(Entry::Null)),
            usual_slowness: profile.map_or(1.0, |profile| profile.usual_slowness().mid),
            demo: None,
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
        let unburdened = Unburdened::new(workload, self.prices(self.tlb), is_on);
        let mut charges = Charges {
            today: Charge::default(),
            if_kept: unburdened.charge(&self.kept),
            if_flushed: unburdened.charge(&self.flushed),
        };
        if is_on {
            charges.today = charges.what_if(self.tlb);
        }
        charges
    }

    /// What a workload would lose at one list's prices. `is_paying` says that its rates were seen
    /// while it paid them.
    pub fn charge_at(&self, tlb: Tlb, workload: &Workload, is_paying: bool) -> Charge {
        let prices = self.prices(tlb);
        Unburdened::new(workload, prices, is_paying).charge(prices)
    }

    /// A loop of null syscalls and timed work, as this host would run it for `busy_ns`. The demo's
    /// own rates won't do, since its forced flushes and its clock are no part of what it shows.
    pub fn timed_workload(&self, timed: TimedRefill, busy_ns: f64) -> Workload {
        let mut period_ns =
            timed.warm_ns + self.null_syscall_ns.unwrap_or(0.0) * self.usual_slowness;
        if self.kpti == KptiState::On && self.tlb == Tlb::Flushed {
            period_ns += timed.added_ns.mid;
        }
        Workload {
            busy_ns,
            code: Some(Code {
                kernel_share: 0.0,
                user_pages: Span::default(),
                kernel_pages: Span::default(),
            }),
            timed: Some(timed),
            ..Workload::of_syscalls(busy_ns / period_ns)
        }
    }

    /// Moves today's cost, within its range, toward what measured walk cycles say of it. With PCID
    /// the walks are the program's own, and say nothing of KPTI.
    pub fn weigh_walks(&self, cost_ns: Span, entries: f64, busy_ns: f64, walk_pct: f64) -> Span {
        let flushes = self.kpti == KptiState::On && self.tlb == Tlb::Flushed;
        if !flushes || self.flushed.basis == Basis::Paired {
            return cost_ns;
        }
        let from_walks_ns = published::cost_from_walks_ns(entries, busy_ns * walk_pct / 100.0);
        let mid = (cost_ns.mid * from_walks_ns).sqrt();
        Span {
            mid: mid.max(cost_ns.low).min(cost_ns.high),
            ..cost_ns
        }
    }
}

//! A price list for one TLB behaviour, and the arithmetic that charges a workload by it.

use super::published::FASTEST_SYSCALL_NS;
use super::{Basis, Span};
use crate::model::entry::{Entry, PerEntry};

/// A range wider than this would tell nobody anything, so its top is cut there.
const WIDEST_RANGE: f64 = 4.5;
/// No loss reaches 100%, however wrong the rates that were typed in.
const MOST_LOSS: f64 = 0.97;

/// What ran in some stretch of busy time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workload {
    pub entries: PerEntry<f64>,
    pub busy_ns: f64,
    /// The TLB entries that its working set takes, where that is known.
    pub tlb_entries: Option<f64>,
    /// The standard error of sampled counts, as a share of them.
    pub count_error: f64,
}

impl Workload {
    /// One busy second with so many syscalls in it.
    pub fn of_syscalls(per_s: f64) -> Self {
        let mut workload = Self { busy_ns: 1e9, ..Self::default() };
        workload.entries[Entry::Null] = per_s;
        workload
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Charge {
    /// The part of the workload's busy time that goes to KPTI.
    pub ns: Span,
    /// The best guess splits so: an entry pays `list_share` of its list price, and `refill_ns`.
    pub list_share: f64,
    pub refill_ns: f64,
}

/// The cost of getting a program's own pages back into the TLB after an entry. It grows with the
/// time between entries, since more pages are touched, until the TLB or the working set is covered.
#[derive(Clone, Copy, Debug)]
pub struct Refill {
    /// The few code and data pages that are touched at once.
    pub near_ns: Span,
    /// The rest, as a share of a long gap, and its ceiling.
    pub far_share: Span,
    pub far_ns: Span,
    pub per_page_ns: f64,
    /// The gap at which half of `far_share` applies. Any longer, and a loss could fall as the rate rises.
    pub knee_ns: f64,
}

impl Refill {
    /// Touching a page and missing it takes at most this much longer than the work on it.
    const NEAR_SHARE: Span = Span::new(0.03, 0.3, 0.9);

    fn after(&self, gap_ns: Span, tlb_entries: Option<f64>) -> Span {
        let near = Self::NEAR_SHARE.zip(gap_ns, |share, gap| share * gap).zip(self.near_ns, f64::min);
        let far = self.far_share.zip(gap_ns, |share, gap| share * gap * gap / (gap + self.knee_ns).max(1.0));
        let refill = near + far.zip(self.far_ns, f64::min);
        match tlb_entries {
            Some(entries) => refill.zip(Span::new(0.5, 1.0, 2.0) * (entries * self.per_page_ns), f64::min),
            None => refill,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Prices {
    pub entry_ns: PerEntry<Span>,
    pub refill: Refill,
    pub basis: Basis,
}

impl Prices {
    /// KPTI's part of a workload that was measured with KPTI on: `c * r1`.
    pub fn already_paid(&self, workload: &Workload) -> Charge {
        let Some((entries, list_ns)) = self.mean_price(workload) else { return Charge::default() };
        let period_ns = workload.busy_ns / entries;
        // The gap without KPTI depends on the cost and the cost on the gap; this settles in a few steps.
        let mut refill_ns = Span::default();
        for _ in 0..3 {
            let gap_ns = (period_ns - list_ns.mid - refill_ns.mid).max(0.0);
            refill_ns = self.refill.after(Span::exactly(gap_ns), workload.tlb_entries);
        }
        let loss = (list_ns + refill_ns).map(|cost| (cost / period_ns).min(cost / (cost + FASTEST_SYSCALL_NS)));
        charge(workload, loss, entries, list_ns.mid, refill_ns.mid)
    }

    /// What a workload would lose at these prices, once `paid_ns` is taken out: `c*r0 / (1 + c*r0)`.
    pub fn would_pay(&self, workload: &Workload, paid_ns: Span) -> Charge {
        let Some((entries, list_ns)) = self.mean_price(workload) else { return Charge::default() };
        let gap_ns = paid_ns.map(|paid| (workload.busy_ns - paid).max(0.0) / entries);
        let refill_ns = self.refill.after(gap_ns, workload.tlb_entries);
        let loss = (list_ns + refill_ns).zip(gap_ns, |cost, gap| cost / (cost + gap.max(FASTEST_SYSCALL_NS)));
        charge(workload, loss, entries, list_ns.mid, refill_ns.mid)
    }

    fn mean_price(&self, workload: &Workload) -> Option<(f64, Span)> {
        let entries = workload.entries.sum();
        let total_ns = workload.entries.iter().fold(Span::default(), |sum, (entry, n)| sum + self.entry_ns[entry] * n);
        (entries > 0.0 && workload.busy_ns > 0.0).then(|| (entries, total_ns.map(|ns| (ns / entries).max(0.0))))
    }
}

fn charge(workload: &Workload, loss: Span, entries: f64, list_ns: f64, refill_ns: f64) -> Charge {
    let mut loss = loss.ordered();
    loss.low = loss.low.max(loss.mid / WIDEST_RANGE);
    loss.high = loss.high.min(loss.low * WIDEST_RANGE);
    let spread = 1.0 + workload.count_error;
    let ns = Span::new(loss.low / spread, loss.mid, loss.high * spread).map(|l| l.min(MOST_LOSS)) * workload.busy_ns;
    let list_share = ns.mid / (entries * (list_ns + refill_ns)).max(f64::MIN_POSITIVE);
    Charge { ns, list_share, refill_ns: refill_ns * list_share }
}

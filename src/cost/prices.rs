//! A price list for one TLB behaviour, and the arithmetic that charges a workload by it.

use super::published::FASTEST_SYSCALL_NS;
use super::refill::{ColdCode, Refill};
use super::{Basis, Span};
use crate::model::entry::{Entry, PerEntry};

/// A range wider than this would tell nobody anything, so it is cut to this.
const WIDEST_RANGE: f64 = 4.5;
/// Sampling error widens it, but past this only where that error alone needs the room.
const WIDEST_SAMPLED_RANGE: f64 = 4.95;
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
        let mut workload = Self {
            busy_ns: 1e9,
            ..Self::default()
        };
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

#[derive(Clone, Debug)]
pub struct Prices {
    pub entry_ns: PerEntry<Span>,
    pub refill: Refill,
    /// Known only from a calibration.
    pub cold_code: Option<ColdCode>,
    pub basis: Basis,
}

/// A workload's average entry.
struct Average<'a> {
    prices: &'a Prices,
    workload: &'a Workload,
    entries: f64,
    list_ns: Span,
}

impl Prices {
    /// KPTI's part of a workload that was measured with KPTI on: `c * r1`.
    pub fn already_paid(&self, workload: &Workload) -> Charge {
        let Some(average) = self.average(workload) else {
            return Charge::default();
        };
        let period_ns = workload.busy_ns / average.entries;
        let refill_after = average.refill_by_gap();
        // The gap without KPTI and the refill that it brings must together fill what is left of the period.
        let left_ns = (period_ns - average.list_ns.mid).max(0.0);
        let (mut short_ns, mut long_ns) = (
            (left_ns - refill_after(Span::exactly(left_ns)).mid).max(0.0),
            left_ns,
        );
        while long_ns - short_ns > 1e-3 * long_ns.max(1.0) {
            let gap_ns = (short_ns + long_ns) / 2.0;
            *if gap_ns + refill_after(Span::exactly(gap_ns)).mid > left_ns {
                &mut long_ns
            } else {
                &mut short_ns
            } = gap_ns;
        }
        let refill_ns = refill_after(Span::exactly(long_ns));
        let loss = (average.list_ns + refill_ns)
            .map(|cost| (cost / period_ns).min(cost / (cost + FASTEST_SYSCALL_NS)));
        average.charge(loss, refill_ns.mid)
    }

    /// What a workload would lose at these prices, once `paid_ns` is taken out: `c*r0 / (1 + c*r0)`.
    pub fn would_pay(&self, workload: &Workload, paid_ns: Span) -> Charge {
        let Some(average) = self.average(workload) else {
            return Charge::default();
        };
        let gap_ns = paid_ns
            .map(|paid| ((workload.busy_ns - paid) / average.entries).max(FASTEST_SYSCALL_NS));
        let refill_ns = average.refill_by_gap()(gap_ns);
        average.charge(
            (average.list_ns + refill_ns).zip(gap_ns, |cost, gap| cost / (cost + gap)),
            refill_ns.mid,
        )
    }

    fn average<'a>(&'a self, workload: &'a Workload) -> Option<Average<'a>> {
        let entries = workload.entries.sum();
        let total_ns = workload
            .entries
            .iter()
            .fold(Span::default(), |sum, (entry, n)| {
                sum + self.entry_ns[entry] * n
            });
        let list_ns = total_ns.map(|ns| (ns / entries).max(0.0));
        (entries > 0.0 && workload.busy_ns > 0.0).then_some(Average {
            prices: self,
            workload,
            entries,
            list_ns,
        })
    }
}

impl Average<'_> {
    /// Refill per entry, given the time between entries without KPTI.
    fn refill_by_gap(&self) -> impl Fn(Span) -> Span {
        let cold_code = self
            .prices
            .cold_code
            .as_ref()
            .map(|cold| cold.by_gap(&self.workload.entries));
        move |gap_ns| {
            let gap_ns = gap_ns.map(|gap| gap.max(FASTEST_SYSCALL_NS));
            let code_ns = cold_code
                .as_ref()
                .map_or(Span::default(), |after| after(gap_ns));
            self.prices
                .refill
                .after(gap_ns, code_ns, self.workload.tlb_entries)
        }
    }

    fn charge(&self, loss: Span, refill_ns: f64) -> Charge {
        let mut loss = loss.ordered();
        loss.low = loss.low.max(loss.mid / WIDEST_RANGE);
        loss.high = loss.high.min(loss.low * WIDEST_RANGE);
        let spread = 1.0 + self.workload.count_error;
        let widen = spread.min((WIDEST_SAMPLED_RANGE * loss.low / loss.high).sqrt());
        let (low, high) = (
            (loss.low / widen).min(loss.mid / spread),
            (loss.high * widen).max(loss.mid * spread),
        );
        let ns =
            Span::new(low, loss.mid, high).map(|loss| loss.min(MOST_LOSS)) * self.workload.busy_ns;
        let list_share =
            ns.mid / (self.entries * (self.list_ns.mid + refill_ns)).max(f64::MIN_POSITIVE);
        Charge {
            ns,
            list_share,
            refill_ns: refill_ns * list_share,
        }
    }
}

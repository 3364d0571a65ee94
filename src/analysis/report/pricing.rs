//! Charging processes and CPUs by the cost model, and adding up what they pay.

use std::borrow::Cow;
use std::ops::AddAssign;

use super::{Causes, Cost, Lead, Row, SyscallRate};
use crate::cost::{Charge, Charges, CostModel, Estimate, Span, Workload};
use crate::model::entry::{Entry, PerEntry};
use crate::model::host::{Arch, Host, KptiState, Tlb};
use crate::model::reason::Reason;
use crate::model::sample::ProcessSample;
use crate::model::syscall::{self, SyscallId};
use crate::model::value::{Quality, measured};

/// Time lost in one interval: today, and in each what-if.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bill {
    pub today_ns: Span,
    pub if_kept_ns: Span,
    pub if_flushed_ns: Span,
    /// What the entries take in all, where the host is calibrated.
    pub whole_ns: f64,
}

impl AddAssign for Bill {
    fn add_assign(&mut self, more: Self) {
        self.today_ns += more.today_ns;
        self.if_kept_ns += more.if_kept_ns;
        self.if_flushed_ns += more.if_flushed_ns;
        self.whole_ns += more.whole_ns;
    }
}

impl Bill {
    /// This bill's part of `total`, where the bills of all its like add up to `sum`.
    pub fn apportioned(self, sum: Self, total: Self) -> Self {
        let share = |part: Span, sum: Span, total: Span| {
            part.zip(
                total.zip(sum, |total, sum| if sum > 0.0 { total / sum } else { 1.0 }),
                |ns, by| ns * by,
            )
            .ordered()
        };
        Self {
            today_ns: share(self.today_ns, sum.today_ns, total.today_ns),
            if_kept_ns: share(self.if_kept_ns, sum.if_kept_ns, total.if_kept_ns),
            if_flushed_ns: share(self.if_flushed_ns, sum.if_flushed_ns, total.if_flushed_ns),
            ..self
        }
    }
}

/// What a row's percentages are shares of.
#[derive(Clone, Copy)]
pub struct Shares {
    pub capacity_ns: f64,
    pub busy_ns: f64,
    pub idle: bool,
    pub quality: Quality,
}

struct Known {
    name: Cow<'static, str>,
    /// Its kind for a caller without sockets, and for one with them.
    entry: [Entry; 2],
    suggests_sockets: bool,
}

/// Prices one interval, keeping the running totals of everything that it is told to count.
pub struct Pricer<'a> {
    host: &'a Host,
    model: &'a CostModel,
    pub lead: Lead,
    elapsed_ns: f64,
    known: rustc_hash::FxHashMap<SyscallId, Known>,
    pub total: Bill,
    pub entries: PerEntry<f64>,
    by_entry_ns: PerEntry<f64>,
    refill_ns: f64,
}

impl<'a> Pricer<'a> {
    pub fn new(host: &'a Host, model: &'a CostModel, elapsed_ns: f64) -> Self {
        Self {
            host,
            model,
            lead: Lead::for_host(model.kpti, model.tlb),
            elapsed_ns,
            known: Default::default(),
            total: Bill::default(),
            entries: PerEntry::default(),
            by_entry_ns: PerEntry::default(),
            refill_ns: 0.0,
        }
    }

    /// Charges a process by its own mix of syscalls, and counts it toward the total.
    pub fn count_process(
        &mut self,
        process: &ProcessSample,
        busy_ns: f64,
    ) -> (Bill, Vec<SyscallRate>) {
        let counts = process.syscalls.as_deref().unwrap_or_default();
        let (mut all_calls, mut socket_calls) = (0.0, 0.0);
        for count in counts {
            let known = self.known.entry(count.id).or_insert_with(|| {
                let name = count.id.name();
                let entry = [false, true].map(|sockets| syscall::entry_for(&name, sockets));
                Known {
                    entry,
                    suggests_sockets: syscall::suggests_sockets(&name),
                    name,
                }
            });
            all_calls += count.calls as f64;
            socket_calls += if known.suggests_sockets {
                count.calls as f64
            } else {
                0.0
            };
        }
        let uses_sockets = usize::from(socket_calls > all_calls * 0.005);
        let mut workload = Workload {
            busy_ns,
            tlb_entries: process.working_set.map(|set| set.tlb_entries()),
            count_error: f64::from(process.syscall_error_pct) / 100.0,
            ..Workload::default()
        };
        if !process.who.kernel_thread {
            for count in counts {
                workload.entries[self.known[&count.id].entry[uses_sockets]] += count.calls as f64;
            }
            workload.entries[Entry::Switch] = process.switches.unwrap_or(0) as f64;
            workload.entries[Entry::Fault] = process.faults.unwrap_or(0) as f64;
        }
        let (bill, charge) = self.count(&workload);
        let prices = self.model.prices(self.model.tlb);
        let rate = |count: &crate::model::syscall::SyscallCount| {
            let known = &self.known[&count.id];
            let each_ns = prices.entry_ns[known.entry[uses_sockets]].mid * charge.list_share
                + charge.refill_ns;
            let per_ns = count.calls as f64 / self.elapsed_ns;
            SyscallRate {
                name: known.name.clone(),
                per_s: per_ns * 1e9,
                cost_cpu_pct: 100.0 * per_ns * each_ns,
            }
        };
        let mut rates: Vec<_> = counts.iter().map(rate).collect();
        rates.sort_by(|a, b| b.per_s.total_cmp(&a.per_s));
        (bill, rates)
    }

    /// Counts a workload toward the total. Also returns its charge in the leading estimate.
    pub fn count(&mut self, workload: &Workload) -> (Bill, Charge) {
        let charges = self.model.charges(workload);
        let bill = self.bill_of(workload, &charges);
        let charge = if self.model.tlb == Tlb::Kept {
            charges.if_kept
        } else {
            charges.if_flushed
        };
        let prices = self.model.prices(self.model.tlb);
        for (entry, count) in workload.entries.iter().filter(|(_, count)| *count > 0.0) {
            self.entries[entry] += count;
            self.by_entry_ns[entry] += count * prices.entry_ns[entry].mid * charge.list_share;
            self.refill_ns += count * charge.refill_ns;
        }
        self.total += bill;
        (bill, charge)
    }

    /// Charges a workload without counting it.
    pub fn quote(&self, workload: &Workload) -> Bill {
        self.bill_of(workload, &self.model.charges(workload))
    }

    fn bill_of(&self, workload: &Workload, charges: &Charges) -> Bill {
        // Only the way in and out is counted, which a null syscall times; a switch is not an entry.
        let entries = workload.entries.sum() - workload.entries[Entry::Switch];
        let whole_ns = self
            .model
            .whole_entry_ns
            .map_or(0.0, |ns| (entries * ns[Entry::Null]).min(workload.busy_ns));
        Bill {
            today_ns: charges.today.ns,
            if_kept_ns: charges.if_kept.ns,
            if_flushed_ns: charges.if_flushed.ns,
            whole_ns,
        }
    }

    /// Applies measured walk cycles to today's cost, and to the what-if that describes today.
    pub fn with_walks(
        &self,
        bill: Bill,
        entries: f64,
        busy_ns: f64,
        walk_pct: Option<f64>,
    ) -> Bill {
        match walk_pct {
            Some(pct) => self.with_today(
                bill,
                self.model
                    .weigh_walks(bill.today_ns, entries, busy_ns, pct)
                    .mid,
            ),
            None => bill,
        }
    }

    pub fn with_today(&self, mut bill: Bill, mid_ns: f64) -> Bill {
        bill.today_ns.mid = mid_ns.max(bill.today_ns.low).min(bill.today_ns.high);
        match (self.model.kpti, self.model.tlb) {
            (KptiState::On, Tlb::Kept) => bill.if_kept_ns = bill.today_ns,
            (KptiState::On, Tlb::Flushed) => bill.if_flushed_ns = bill.today_ns,
            _ => {}
        }
        bill
    }

    /// The counted workloads' leading estimate by cause, scaled to add up to `cpu_pct`.
    pub fn causes(&self, cpu_pct: f64) -> Causes {
        Causes::sharing(cpu_pct, &self.by_entry_ns, self.refill_ns)
    }

    /// Fills in a row's estimates, or else the reason that it has none.
    pub fn fill(&self, row: &mut Row, priced: Result<(Bill, Shares), Reason>) {
        let estimate = |tlb: Tlb, lost_ns: fn(&Bill) -> Span| -> Cost {
            let (bill, shares) = priced.as_ref().map_err(Reason::clone)?;
            let lost_ns = lost_ns(bill).map(|ns| ns.min(0.97 * shares.busy_ns));
            Ok(Estimate {
                cpu_pct: 100.0 * lost_ns.mid / shares.capacity_ns,
                loss_pct: (!shares.idle).then(|| lost_ns * (100.0 / shares.busy_ns)),
                basis: self.model.prices(tlb).basis,
                quality: shares.quality,
            })
        };
        row.kpti = match self.model.kpti {
            KptiState::On => estimate(self.model.tlb, |bill| bill.today_ns),
            KptiState::Off => Ok(Estimate {
                cpu_pct: 0.0,
                loss_pct: Some(Span::default()),
                basis: self.model.prices(self.model.tlb).basis,
                quality: Quality::Exact,
            }),
            KptiState::Unknown => Err(Reason::KptiUnknown),
        };
        row.if_pcid = estimate(Tlb::Kept, |bill| bill.if_kept_ns);
        row.if_no_pcid = match self.host.arch {
            Arch::Aarch64 => Err(Reason::ArmHasAsids),
            _ => estimate(Tlb::Flushed, |bill| bill.if_flushed_ns),
        };
        row.entry_cpu_pct = match self.model.whole_entry_ns {
            Some(_) => priced.and_then(|(bill, shares)| {
                measured(100.0 * bill.whole_ns / shares.capacity_ns, shares.quality)
            }),
            None => Err(Reason::NeedsCalibration),
        };
    }
}

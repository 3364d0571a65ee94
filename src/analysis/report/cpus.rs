//! The CPUs' rows. Each is priced on its own rates, and then scaled so that they add up to the total.

use super::Row;
use super::build::{Builder, IDLE_CPU_SHARE, Priced, entry_quality, walk_pct};
use super::mitigations::Assessor;
use super::pricing::{Bill, Pricer, Shares};
use crate::cost::{Levy, Usage, Workload};
use crate::model::entry::Entry;
use crate::model::sample::CpuSample;

struct Draft {
    row: Row,
    bill: Bill,
    levy: Levy,
    busy_ns: f64,
    is_selected: bool,
}

impl Draft {
    /// Without its syscalls, a CPU's bill is no guide to its share of the total.
    fn is_scaled(&self) -> bool {
        self.is_selected && self.row.syscalls_per_s.is_ok()
    }
}

impl Builder<'_> {
    pub(super) fn cpu_rows(&self, pricer: &Pricer, assessor: &Assessor, total: Bill) -> Vec<Row> {
        let mut drafts = Vec::new();
        let mut sum = Bill::default();
        for cpu in &self.sample.cpus {
            let draft = self.draft(cpu, pricer, assessor);
            if draft.is_selected {
                sum += draft.bill;
            }
            drafts.push(draft);
        }
        let scaled = drafts.iter_mut().filter(|draft| draft.is_scaled());
        let mut levies: Vec<_> = scaled.map(|it| (&mut it.levy, it.busy_ns)).collect();
        assessor.apportion(&mut levies);

        let mut rows = Vec::new();
        for mut draft in drafts {
            if draft.is_scaled() {
                draft.bill = draft.bill.apportioned(sum, total);
            }
            let priced = self.priced(&draft);
            pricer.fill(&mut draft.row, priced.clone());
            assessor.fill(&mut draft.row, &draft.levy, &priced);
            rows.push(draft.row);
        }
        rows
    }

    fn draft(&self, cpu: &CpuSample, pricer: &Pricer, assessor: &Assessor) -> Draft {
        let mut row = self.cpu_rates(cpu);
        row.counters = Some(Box::new(self.counters.figures(&[cpu])));
        let workload = self.cpu_workload(cpu, pricer);
        let bill = pricer.with_walks(
            pricer.quote(&workload),
            workload.entries.sum(),
            workload.busy_ns,
            walk_pct(&row),
        );
        Draft {
            row,
            bill,
            levy: assessor.quote_cpu(cpu, Usage::of(&workload), bill),
            busy_ns: workload.busy_ns,
            is_selected: self.sample.scope.has_cpu(cpu.cpu),
        }
    }

    /// Its syscalls are taken to have the whole sample's mix.
    fn cpu_workload(&self, cpu: &CpuSample, pricer: &Pricer) -> Workload {
        let mut workload = Workload {
            busy_ns: cpu.busy_ns.unwrap_or(0) as f64,
            ..Workload::default()
        };
        let calls = cpu.syscalls.unwrap_or(0) as f64;
        let all_calls = pricer.entries.syscalls();
        for (entry, count) in pricer.entries.iter().filter(|(it, _)| it.is_syscall()) {
            let share = if all_calls > 0.0 {
                count / all_calls
            } else {
                f64::from(entry == Entry::Null)
            };
            workload.entries[entry] = calls * share;
        }
        workload.entries[Entry::Switch] = cpu.switches.unwrap_or(0) as f64;
        workload.entries[Entry::Fault] = cpu.faults.unwrap_or(0) as f64;
        workload.entries[Entry::Interrupt] = self.user_interrupts(cpu);
        workload
    }

    fn priced(&self, draft: &Draft) -> Priced {
        draft.row.busy_pct.clone()?;
        let shares = Shares {
            capacity_ns: self.elapsed_ns,
            busy_ns: draft.busy_ns,
            idle: draft.busy_ns < IDLE_CPU_SHARE * self.elapsed_ns,
            quality: entry_quality(&draft.row)?,
        };
        Ok((draft.bill, shares))
    }
}

//! One interval's rates and costs: what the screen, the batch formats and the exporter all show.

mod build;
mod group;
mod pricing;
mod sums;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

pub use group::{GroupBy, GroupKey};
pub use pricing::Breakdown;

use crate::analysis::counters::Counters;
use crate::cost::{Estimate, Workload};
use crate::model::host::{KptiState, Tlb};
use crate::model::reason::Reason;
use crate::model::sample::{Identity, Scope, Source, WorkingSet};
use crate::model::seen::Footprint;
use crate::model::value::{Quality, Value, number};

#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    pub end_unix_ms: u64,
    pub interval_s: f64,
    pub scope: Scope,
    pub lead: Lead,
    pub total: Row,
    pub cpus: Vec<Row>,
    /// Dearest first.
    pub processes: Vec<Row>,
    pub threads: Vec<Row>,
    /// The leading estimate of the total, by cause.
    pub causes: Causes,
    /// How many times slower the host is than the published ones, if it is priced as one of them.
    pub published_misfit: Option<f64>,
    pub probe: Probe,
    /// Why `processes` is not all of them, if it isn't.
    pub processes_missing: Option<Reason>,
}

/// Which estimate ranks and colours the rows: today's cost, or else the what-if for this host's PCID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lead {
    Today,
    WhatIf(Tlb),
}

impl Lead {
    pub fn for_host(kpti: KptiState, tlb: Tlb) -> Self {
        if kpti == KptiState::On {
            Self::Today
        } else {
            Self::WhatIf(tlb)
        }
    }
}

/// Shares of all the selected CPUs' time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Causes {
    pub syscalls_cpu_pct: f64,
    pub switches_cpu_pct: f64,
    pub faults_cpu_pct: f64,
    pub interrupts_cpu_pct: f64,
    pub refill_cpu_pct: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Probe {
    pub source: Source,
    pub duty_pct: f64,
    pub overhead_pct: f64,
    pub dropped: u64,
    pub call_cost_ns: Option<u32>,
    pub null_syscall_ns: Option<u32>,
    /// Why syscalls are not all counted, and the cure.
    pub shortfall: Option<Reason>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Total,
    Cpu {
        cpu: u32,
        selected: bool,
    },
    Process(Process),
    Thread {
        pid: u32,
        tid: u32,
        name: String,
    },
    Group {
        key: GroupKey,
        name: String,
        members: usize,
    },
    Syscall {
        name: Cow<'static, str>,
        top_caller: String,
        callers: usize,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub who: Identity,
    pub exited: bool,
    /// The part of its syscalls that was counted and not estimated, where that is known.
    pub counted_syscalls_per_s: Option<f64>,
    pub io_bytes_per_s: Option<f64>,
    pub io_quality: Quality,
    pub footprint: Option<Footprint>,
    pub resident_bytes: Option<u64>,
    pub working_set: Option<WorkingSet>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SyscallRate {
    pub name: Cow<'static, str>,
    pub per_s: f64,
    /// Its part of the leading estimate, as a share of one CPU.
    pub cost_cpu_pct: f64,
}

pub type Cost = Result<Estimate, Reason>;

/// The figures of the host, a CPU, a process, a thread, a group of processes or a syscall.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub subject: Subject,
    /// Of all the selected CPUs for the total; of one CPU for anything else.
    pub busy_pct: Value,
    pub syscalls_per_s: Value,
    pub cswch_per_s: Value,
    pub faults_per_s: Value,
    pub irqs_per_s: Value,
    pub counters: Option<Box<Counters>>,
    pub kpti: Cost,
    pub if_pcid: Cost,
    pub if_no_pcid: Cost,
    /// The way into the kernel and out, plus all that KPTI costs today, on the same scale as `busy_pct`.
    pub entry_cpu_pct: Value,
    /// Most frequent first.
    pub syscalls: Vec<SyscallRate>,
    /// What the model priced, for the total and for a process: it gives their curves.
    pub workload: Option<Box<Workload>>,
}

impl Row {
    pub fn empty(subject: Subject) -> Self {
        Self {
            subject,
            busy_pct: Err(Reason::NotForThisRow),
            syscalls_per_s: Err(Reason::NotForThisRow),
            cswch_per_s: Err(Reason::NotForThisRow),
            faults_per_s: Err(Reason::NotForThisRow),
            irqs_per_s: Err(Reason::NotForThisRow),
            counters: None,
            kpti: Err(Reason::NotForThisRow),
            if_pcid: Err(Reason::NotForThisRow),
            if_no_pcid: Err(Reason::NotForThisRow),
            entry_cpu_pct: Err(Reason::NotForThisRow),
            syscalls: Vec::new(),
            workload: None,
        }
    }

    pub fn cost(&self, lead: Lead) -> &Cost {
        match lead {
            Lead::Today => &self.kpti,
            Lead::WhatIf(Tlb::Kept) => &self.if_pcid,
            Lead::WhatIf(Tlb::Flushed) => &self.if_no_pcid,
        }
    }

    pub fn cost_cpu_pct(&self, lead: Lead) -> Option<f64> {
        self.cost(lead)
            .as_ref()
            .ok()
            .map(|estimate| estimate.cpu_pct)
    }

    pub fn loss_pct(&self, lead: Lead) -> Option<f64> {
        Some(self.cost(lead).as_ref().ok()?.loss_pct?.mid)
    }

    pub fn process(&self) -> Option<&Process> {
        match &self.subject {
            Subject::Process(process) => Some(process),
            _ => None,
        }
    }

    pub fn name(&self) -> Cow<'_, str> {
        match &self.subject {
            Subject::Total => "all".into(),
            Subject::Cpu { cpu, .. } => cpu.to_string().into(),
            Subject::Process(process) => process.who.title(),
            Subject::Thread { name, .. } | Subject::Group { name, .. } => name.into(),
            Subject::Syscall { name, .. } => Cow::Borrowed(name),
        }
    }

    /// Syscalls, switches and faults for each second that one CPU is busy with this row.
    pub fn entries_per_busy_s(&self, cpu_count: usize) -> Option<f64> {
        let busy_cpus = number(&self.busy_pct)? / 100.0 * cpu_count as f64;
        let rates = [&self.syscalls_per_s, &self.cswch_per_s, &self.faults_per_s];
        (busy_cpus > 0.0).then(|| rates.into_iter().filter_map(number).sum::<f64>() / busy_cpus)
    }
}

impl Report {
    pub fn selected_cpus(&self) -> impl Iterator<Item = &Row> {
        self.cpus
            .iter()
            .filter(|row| matches!(row.subject, Subject::Cpu { selected: true, .. }))
    }

    /// How many CPUs the total's percentages are shares of.
    pub fn cpu_count(&self) -> usize {
        self.selected_cpus().count().max(1)
    }

    pub fn is_idle(&self) -> bool {
        self.total
            .cost(self.lead)
            .as_ref()
            .is_ok_and(|estimate| estimate.loss_pct.is_none())
    }
}

/// How much a cost matters, by the share of CPU time that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Slight,
    Notable,
    Heavy,
}

impl Severity {
    pub fn of(cpu_pct: f64) -> Self {
        match cpu_pct {
            pct if pct >= 5.0 => Self::Heavy,
            pct if pct >= 1.0 => Self::Notable,
            _ => Self::Slight,
        }
    }
}

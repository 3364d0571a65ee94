//! What would help, ranked by its estimated gain on this workload.

mod host_rules;
mod memory_rules;
mod syscall_rules;
#[cfg(test)]
mod tests;

use crate::analysis::report::{Lead, Report, Row};
use crate::model::host::{Host, KptiState};
use crate::model::value::{Quality, number};
use crate::text::human::percent;

/// A process or cause that costs less than this share of one CPU is not worth anyone's time.
const WORTH_CPU_PCT: f64 = 0.5;
/// How many past intervals the rules look at.
pub const TREND_LENGTH: usize = 120;

#[derive(Clone, Debug, PartialEq)]
pub struct Advice {
    pub id: &'static str,
    /// Short enough to end the verdict line.
    pub headline: String,
    pub evidence: String,
    pub command: Option<String>,
    /// The share of all the selected CPUs' time that it would win back. With KPTI off, a what-if.
    pub gain_cpu_pct: Option<f64>,
}

/// What the rules need to know of a past interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TrendPoint {
    pub syscalls_per_s: f64,
    pub llc_hit_pct: f64,
}

impl TrendPoint {
    pub fn of(report: &Report) -> Option<Self> {
        let llc_hit_pct = number(&report.total.counters.as_ref()?.llc_hit_pct)?;
        Some(Self {
            syscalls_per_s: number(&report.total.syscalls_per_s)?,
            llc_hit_pct,
        })
    }
}

/// Without a report, as for a captured host, only the host's settings are judged.
pub fn advise(host: &Host, report: Option<&Report>, trend: &[TrendPoint]) -> Vec<Advice> {
    let mut advice = host_rules::advise(host, report);
    if let Some(report) = report.filter(|report| !report.is_idle()) {
        advice.extend(syscall_rules::advise(host, report));
        advice.extend(memory_rules::advise(host, report, trend));
    }
    advice.sort_by(|a, b| {
        b.gain_cpu_pct
            .unwrap_or(-1.0)
            .total_cmp(&a.gain_cpu_pct.unwrap_or(-1.0))
    });
    advice.splice(0..0, not_the_cause(host, report));
    advice.extend(report.and_then(|report| security_trade(host, report)));
    advice
}

/// The few processes whose cost is worth a look, with that cost as a share of all the CPUs.
fn payers(report: &Report) -> impl Iterator<Item = (&Row, f64)> {
    let costs = report
        .processes
        .iter()
        .take(3)
        .filter_map(|row| Some((row, row.cost_cpu_pct(report.lead)?)));
    costs
        .filter(|(_, pct)| *pct >= WORTH_CPU_PCT)
        .map(|(row, pct)| (row, pct / report.cpu_count() as f64))
}

/// The arguments that point perf at a row's process, or at the whole host if that is gone.
fn perf_target(row: &Row) -> String {
    let running = row
        .process()
        .filter(|process| !process.exited && process.who.pid != 0);
    running.map_or("-a".into(), |process| format!("-p {}", process.who.pid))
}

fn not_the_cause(host: &Host, report: Option<&Report>) -> Option<Advice> {
    let evidence = match host.kpti {
        KptiState::Off if host.hypervisor.as_deref() == Some("Xen PV") => return None,
        KptiState::Off => {
            "KPTI is off, so it costs nothing. Other mitigations, the hypervisor or the work itself may have changed."
                .into()
        }
        KptiState::Unknown => return None,
        KptiState::On => {
            let report = report?;
            let estimate = report.total.kpti.as_ref().ok().filter(|estimate| estimate.quality != Quality::Partial)?;
            let loss = estimate.loss_pct.filter(|loss| {
                loss.mid < 1.0 && payers(report).all(|(row, _)| row.loss_pct(Lead::Today) < Some(2.0))
            })?;
            format!("KPTI takes {}% of busy time, and {}% at most.", percent(loss.mid), percent(loss.high))
        }
    };
    let command = Some("perf record -a -g -- sleep 5 && perf report --stdio".into());
    Some(Advice {
        id: "not_the_cause",
        headline: "KPTI is not the cause".into(),
        evidence,
        command,
        gain_cpu_pct: None,
    })
}

fn security_trade(host: &Host, report: &Report) -> Option<Advice> {
    (host.meltdown_affected != Some(false) && report.total.cost_cpu_pct(Lead::Today)? >= 2.0).then(|| Advice {
        id: "security_decision",
        headline: "Keep KPTI on".into(),
        evidence: "Without it, any process on this CPU can read kernel memory. That trade is a security decision, not \
                   tuning. A CPU that Meltdown does not affect ends the cost safely."
            .into(),
        command: Some("grep . /sys/devices/system/cpu/vulnerabilities/*".into()),
        gain_cpu_pct: None,
    })
}

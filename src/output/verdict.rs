//! The one line that says what KPTI costs, who pays it, and what would help.

use crate::analysis::advice::Advice;
use crate::analysis::report::{GroupBy, Lead, Report, Severity};
use crate::cost::Estimate;
use crate::model::host::{Arch, Host, KptiState, Tlb};
use crate::model::value::Quality;
use crate::text::human::{percent, printable};

pub struct Verdict {
    pub cost: String,
    pub payer: Option<String>,
    pub help: Option<String>,
    pub severity: Severity,
}

impl Verdict {
    pub fn new(host: &Host, report: &Report, advice: &[Advice]) -> Self {
        let state = match host.kpti {
            KptiState::On => "KPTI is on",
            KptiState::Off => "KPTI is off and costs 0",
            KptiState::Unknown => "KPTI's state is unknown",
        };
        let plain = |cost: String| Self {
            cost,
            payer: None,
            help: None,
            severity: Severity::Slight,
        };
        let estimate = match report.total.cost(report.lead) {
            Ok(estimate) => estimate,
            Err(why) => return plain(format!("{state}. No estimate: {why}.")),
        };
        let Some(loss) = loss_with_range(estimate) else {
            let subject = report
                .scope
                .processes
                .as_deref()
                .map_or("The host".into(), printable);
            return plain(format!("{state}. {subject} is idle."));
        };
        let mut cost = match report.lead {
            Lead::Today => format!("KPTI loss {loss}."),
            Lead::WhatIf(_) if host.arch == Arch::Aarch64 => {
                format!("{state}. What-if on: {loss}.")
            }
            Lead::WhatIf(tlb) => {
                let (this, other, other_tlb) = match tlb {
                    Tlb::Kept => ("with PCID", "without", Tlb::Flushed),
                    Tlb::Flushed => ("without PCID", "with", Tlb::Kept),
                };
                let other_loss = report.total.loss_pct(Lead::WhatIf(other_tlb));
                let other =
                    other_loss.map_or(String::new(), |pct| format!(", {}% {other}", percent(pct)));
                format!("{state}. What-if on: {loss} {this}{other}.")
            }
        };
        if let Some(times) = report.published_misfit {
            cost += &format!(
                " Likely far too low: this host is {times:.0}x slower than the published ones."
            );
        }
        let help = advice
            .first()
            .filter(|_| host.kpti == KptiState::On)
            .map(|best| format!("{}.", best.headline));
        let severity = if report.lead == Lead::Today {
            Severity::of(estimate.cpu_pct)
        } else {
            Severity::Slight
        };
        Self {
            cost,
            payer: payer(report, estimate),
            help,
            severity,
        }
    }

    pub fn line(&self) -> String {
        let parts = [Some(&self.cost), self.payer.as_ref(), self.help.as_ref()];
        parts
            .into_iter()
            .flatten()
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join(" ")
    }
}

/// `5.1% (3.9-9.6, calibrated)`, or `None` when idle.
pub fn loss_with_range(estimate: &Estimate) -> Option<String> {
    let (loss, basis) = (estimate.loss_pct?, estimate.basis.name());
    Some(match estimate.quality {
        Quality::Partial => format!("at least {}% (partial, {basis})", percent(loss.low)),
        _ => format!(
            "{}% ({}-{}, {basis})",
            percent(loss.mid),
            percent(loss.low),
            percent(loss.high)
        ),
    })
}

/// Names the command that pays most; many short processes of one name count as one payer.
fn payer(report: &Report, total: &Estimate) -> Option<String> {
    let all_pct = total.cpu_pct * report.cpu_count() as f64;
    let (name, cpu_pct) = top_command(report)?;
    let verb = if report.lead == Lead::Today {
        "pays"
    } else {
        "would pay"
    };
    (cpu_pct > 0.0).then(|| {
        format!(
            "{} {verb} {:.0}%.",
            printable(&name),
            (100.0 * cpu_pct / all_pct).min(100.0)
        )
    })
}

fn top_command(report: &Report) -> Option<(String, f64)> {
    let dearest = report.groups(GroupBy::Command).into_iter().next()?;
    Some((
        dearest.name().into_owned(),
        dearest.cost_cpu_pct(report.lead)?,
    ))
}

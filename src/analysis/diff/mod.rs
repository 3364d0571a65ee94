//! Compares two recordings: how much more CPU the work takes, and how much of that KPTI explains.

mod movers;
mod summary;
#[cfg(test)]
mod tests;
mod work;

pub use movers::{Pair, ProcessMove, SyscallMove};
pub use summary::{Summarizer, Summary};
pub use work::Work;

use crate::cost::Span;
use crate::model::host::HostChange;
use crate::model::sample::Source;
use crate::text::human::{count, percent, printable};

/// Two runs of one load differ by this much for no reason that a recording shows, so a smaller
/// change counts only where the host changed or the user measured the throughput.
const DRIFT: f64 = 0.25;
const LEAST_CHANGE: f64 = 0.03;
/// A change this large is not called none just because the noise is larger.
const LEAST_TO_DOUBT: f64 = 0.1;
/// A change of less than this share of one CPU is nothing.
const LEAST_CPUS: f64 = 0.03;
/// A host's own chores can come and go by this much.
const HOUSEKEEPING_CPUS: f64 = 0.1;
const LEAST_CALLS_PER_S: f64 = 500.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    NoChange,
    Kpti,
    /// A program makes other syscalls for the same work.
    Program,
    AmountOfWork,
    Unexplained,
    CannotTell,
}

pub struct Diff {
    pub verdict: String,
    pub cause: Cause,
    pub work: Option<Work>,
    /// KPTI's share of the change in CPU time per unit of work.
    pub kpti_explains_pct: Option<Span>,
    pub host_changes: Vec<HostChange>,
    pub processes: Vec<ProcessMove>,
    pub syscalls: Vec<SyscallMove>,
}

impl Diff {
    pub fn new(before: &Summary, after: &Summary, throughput: Option<(f64, f64)>) -> Self {
        let (mut processes, mut syscalls) = movers::find(before, after);
        let partial = [before, after].map(|side| side.report.probe.source == Source::Proc);
        if partial[0] != partial[1] {
            syscalls.clear();
            processes
                .iter_mut()
                .for_each(|moved| moved.syscalls_per_s = Pair::default());
        }
        let mut diff = Self {
            verdict: String::new(),
            cause: Cause::NoChange,
            work: work::find(before, after, throughput),
            kpti_explains_pct: None,
            host_changes: host_changes(before, after),
            processes,
            syscalls,
        };
        let cpus_busy = |side: &Summary| {
            Some(summary::total(&side.steps)).map(|sum| sum.cpu_s / sum.elapsed_s.max(1e-9))
        };
        let cpus = Pair {
            before: cpus_busy(before),
            after: cpus_busy(after),
        };
        let kpti_loss = kpti_losses(before, after);
        (diff.cause, diff.verdict) = match diff.work.take() {
            Some(work) => {
                let judged = diff.judge(&work, cpus, kpti_loss);
                diff.work = Some(work);
                judged
            }
            None => diff.judge_without_unit(cpus, kpti_loss),
        };
        let is_misfit = [before, after]
            .iter()
            .any(|side| side.report.published_misfit.is_some());
        if is_misfit && diff.kpti_change().is_some() {
            diff.verdict +=
                " The published figures don't fit this host, so KPTI's part is likely far larger.";
            if diff.cause == Cause::Unexplained {
                diff.cause = Cause::CannotTell;
            }
        }
        if partial.contains(&true) {
            diff.verdict += " A recording made without a probe has only reads and writes, so its syscalls and KPTI cost are partial.";
        }
        diff
    }

    fn kpti_change(&self) -> Option<String> {
        let change = self
            .host_changes
            .iter()
            .find(|change| change.what == "KPTI");
        let change = change.or_else(|| {
            self.host_changes
                .iter()
                .find(|change| change.what == "PCID")
        })?;
        Some(format!(
            "{} went from {} to {}",
            change.what,
            change.before.replace("PCID ", ""),
            change.after.replace("PCID ", "")
        ))
    }

    /// Names the program whose calls for each unit of work changed most, by a ratio that `counts`.
    fn changed_program(&self, amount_ratio: f64, counts: impl Fn(f64) -> bool) -> Option<String> {
        let per_work = |moved: &SyscallMove| Pair {
            after: moved.per_s.after.map(|rate| rate / amount_ratio),
            ..moved.per_s
        };
        let busiest = self
            .syscalls
            .iter()
            .map(|moved| {
                moved
                    .per_s
                    .before
                    .unwrap_or(0.0)
                    .max(moved.per_s.after.unwrap_or(0.0))
            })
            .fold(0.0, f64::max);
        let mut moved = self.syscalls.iter().filter(|moved| {
            let calls = per_work(moved);
            calls.has_moved(LEAST_CALLS_PER_S.max(0.2 * busiest))
                && counts(calls.ratio().unwrap_or(f64::INFINITY))
        });
        let first = moved.next()?;
        let also = moved
            .find(|next| next.process == first.process)
            .map_or(String::new(), |next| format!(" and {}", next.name));
        let (name, calls) = (printable(&first.process), format!("{}{also}", first.name));
        let rates = format!(
            "{}/s to {}/s",
            count(first.per_s.before?),
            count(first.per_s.after?)
        );
        Some(match per_work(first).ratio() {
            Some(ratio) if amount_ratio != 1.0 && ratio > 1.0 => {
                format!(
                    "{name} calls {calls} {} times as often for the same work ({rates}).",
                    percent(ratio)
                )
            }
            _ => format!("{name}'s {calls} calls went from {rates}."),
        })
    }

    fn judge(&mut self, work: &Work, cpus: Pair, kpti_loss: Option<[Span; 2]>) -> (Cause, String) {
        let program = self.changed_program(work.amount_ratio, |_| true);
        let floor = if self.host_changes.is_empty() && work.assumed {
            DRIFT
        } else {
            LEAST_CHANGE
        };
        let size = |ratio: f64| ratio.max(1.0 / ratio) - 1.0;
        let is_real = |ratio: f64, noise: f64| size(ratio) > floor.max(3.0 * noise);
        let extra_cpus = cpus.after.unwrap_or(0.0) * (1.0 - 1.0 / work.cost_ratio);
        let matters = extra_cpus.abs() >= LEAST_CPUS;
        let cost_changed = matters && is_real(work.cost_ratio, work.cost_noise);
        let amount = is_real(work.amount_ratio, work.amount_noise)
            .then(|| format!("{} work is done", more_or_less(work.amount_ratio)));
        let unit = format!(
            "The unit of work{} is {}.",
            if work.assumed { " assumed" } else { "" },
            work.unit
        );
        if matters
            && !cost_changed
            && program.is_none()
            && size(work.cost_ratio) > floor.max(LEAST_TO_DOUBT)
        {
            let seems = format!(
                "The same work seems to take {} CPU",
                more_or_less(work.cost_ratio)
            );
            let amount = amount.map_or(String::new(), |amount| format!(", and {amount}"));
            let noise = format!(
                "The load varies too much to be sure (by {:.0}%)",
                300.0 * work.cost_noise
            );
            return (
                Cause::CannotTell,
                format!("{seems}{amount}. {noise}; record for longer. {unit}"),
            );
        }
        if !cost_changed {
            let within = format!(
                "CPU time per unit of work is the same, within noise ({:+.0}%).",
                100.0 * (work.cost_ratio - 1.0)
            );
            return match (program, amount) {
                (Some(program), _) => (Cause::Program, format!("{within} {program} {unit}")),
                (None, Some(amount)) => (
                    Cause::AmountOfWork,
                    format!("The work is no dearer, but {amount}. {within} {unit}"),
                ),
                (None, None) => (Cause::NoChange, format!("No change: {within} {unit}")),
            };
        }
        let share_pct = |before: f64, after: f64| {
            (100.0 * (after * work.cost_ratio - before) / (work.cost_ratio - 1.0)).clamp(0.0, 100.0)
        };
        self.kpti_explains_pct =
            kpti_loss.map(|[before, after]| before.zip(after, share_pct).ordered());
        let kpti = match self.kpti_explains_pct {
            None => "Whether KPTI explains it is unknown, as its state is.".into(),
            Some(share) if share.high < 0.5 => "KPTI explains none of that.".into(),
            Some(share) => {
                format!(
                    "KPTI explains about {:.0}% of that ({:.0}-{:.0}%).",
                    share.mid, share.low, share.high
                )
            }
        };
        let could_be_kpti = self
            .kpti_explains_pct
            .is_some_and(|share| share.high >= 50.0);
        let others: Vec<&str> = self
            .host_changes
            .iter()
            .map(|change| change.what.as_str())
            .filter(|what| !["KPTI", "PCID"].contains(what))
            .collect();
        let kpti_change = self.kpti_change().filter(|_| could_be_kpti);
        // To take the blame from KPTI, calls must move as the cost did, and by more than sampling can.
        let rivals_kpti = |ratio: f64| {
            if work.cost_ratio > 1.0 {
                ratio >= 2.0
            } else {
                ratio <= 0.5
            }
        };
        let program = if kpti_change.is_some() {
            self.changed_program(work.amount_ratio, rivals_kpti)
        } else {
            program
        };
        let (cause, blame) = match (kpti_change, program) {
            (Some(change), None) => (Cause::Kpti, format!("KPTI is the likely cause: {change}.")),
            (_, Some(program)) => (Cause::Program, program),
            (None, None) if self.kpti_change().is_some() => (
                Cause::Unexplained,
                "The syscalls are much the same, though KPTI or PCID changed too.".into(),
            ),
            (None, None) => (
                Cause::Unexplained,
                "The syscalls are much the same, so look at the work itself.".into(),
            ),
        };
        let others = if others.is_empty() {
            String::new()
        } else {
            format!(" Also changed: {}.", printable(&others.join(", ")))
        };
        let amount = amount.map_or(String::new(), |amount| format!(", and {amount}"));
        (
            cause,
            format!(
                "The same work takes {} CPU{amount}. {kpti} {blame}{others} {unit}",
                more_or_less(work.cost_ratio)
            ),
        )
    }

    fn judge_without_unit(&self, cpus: Pair, kpti_loss: Option<[Span; 2]>) -> (Cause, String) {
        let busy = format!(
            "CPUs busy went from {:.2} to {:.2}.",
            cpus.before.unwrap_or(0.0),
            cpus.after.unwrap_or(0.0)
        );
        let busy_moved =
            cpus.difference().abs() >= HOUSEKEEPING_CPUS.max(DRIFT * cpus.before.unwrap_or(0.0));
        let program = self.changed_program(1.0, |_| true);
        let no_unit = "These recordings share no unit of work, so they can't tell more work from dearer work; pass --throughput BEFORE,AFTER.";
        if !busy_moved && program.is_none() && self.host_changes.is_empty() {
            return (
                Cause::NoChange,
                format!("No change in the host, its rates or its busy time. {busy} {no_unit}"),
            );
        }
        let kpti = kpti_loss.map_or(String::new(), |[before, after]| {
            format!(
                " KPTI's share of busy time went from {}% to {}%.",
                percent(100.0 * before.mid),
                percent(100.0 * after.mid)
            )
        });
        let cause = if program.is_some() {
            Cause::Program
        } else {
            Cause::CannotTell
        };
        let changes = [self.kpti_change().map(|change| change + "."), program]
            .into_iter()
            .flatten()
            .map(|text| text + " ");
        (
            cause,
            format!("{}{busy}{kpti} {no_unit}", changes.collect::<String>()),
        )
    }
}

fn more_or_less(ratio: f64) -> String {
    match ratio {
        _ if ratio >= 3.0 => format!("{} times as much", percent(ratio)),
        _ if ratio >= 1.0 => format!("{}% more", percent(100.0 * (ratio - 1.0))),
        _ => format!("{}% less", percent(100.0 * (1.0 - ratio))),
    }
}

fn host_changes(before: &Summary, after: &Summary) -> Vec<HostChange> {
    let (before, after) = (&before.host, &after.host);
    let cpu_counts = [before, after].map(|host| host.online_cpus.len().to_string());
    let mut changes = Vec::from_iter(HostChange::between(
        "KPTI",
        Some(before.kpti.name()),
        Some(after.kpti.name()),
    ));
    changes.extend(before.cost_changes(after));
    changes.extend(HostChange::between(
        "CPUs online",
        Some(&cpu_counts[0]),
        Some(&cpu_counts[1]),
    ));
    changes.extend(HostChange::between(
        "hypervisor",
        before.hypervisor.as_deref(),
        after.hypervisor.as_deref(),
    ));
    changes.extend(HostChange::between(
        "huge pages",
        before.huge_pages.transparent.as_deref(),
        after.huge_pages.transparent.as_deref(),
    ));
    changes.extend(HostChange::between(
        "clock source",
        before.clocksource.as_deref(),
        after.clocksource.as_deref(),
    ));
    changes
}

/// KPTI's share of busy time on each side, as that side's table shows it.
fn kpti_losses(before: &Summary, after: &Summary) -> Option<[Span; 2]> {
    let [before, after] = [before, after].map(|side| {
        let estimate = side.report.total.kpti.as_ref().ok()?;
        Some(estimate.loss_pct.unwrap_or_default() * 0.01)
    });
    Some([before?, after?])
}

//! Weighs what changed between two recordings, and says what is to blame.

use super::movers::{Pair, SyscallMove};
use super::work::{HOUSEKEEPING_CPUS, Work};
use crate::cost::Span;
use crate::model::host::HostChange;
use crate::text::human::{count, percent, printable};

/// Two runs of one load differ by this much for no reason that a recording shows, so a smaller
/// change counts only where the host changed or the user measured the throughput.
const DRIFT: f64 = 0.25;
const LEAST_CHANGE: f64 = 0.03;
/// A change this large is not called none just because the noise is larger.
const LEAST_TO_DOUBT: f64 = 0.1;
/// A change is real from this many standard errors.
const STANDARD_ERRORS: f64 = 3.0;
/// A change of less than this share of one CPU is nothing.
const LEAST_CPUS: f64 = 0.03;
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

pub struct Verdict {
    pub cause: Cause,
    pub text: String,
    pub kpti_explains_pct: Option<Span>,
}

impl Verdict {
    fn new(cause: Cause, text: String) -> Self {
        Self {
            cause,
            text,
            kpti_explains_pct: None,
        }
    }
}

pub struct Evidence<'a> {
    pub host_changes: &'a [HostChange],
    pub syscalls: &'a [SyscallMove],
    pub cpus_busy: Pair,
    /// KPTI's share of busy time before and after, as the table shows it.
    pub kpti_loss: Option<[Span; 2]>,
    /// That share rests on published figures that don't fit the host.
    pub is_misfit: bool,
}

impl Evidence<'_> {
    pub fn judge(&self, work: &Work) -> Verdict {
        let floor = match self.host_changes.is_empty() && work.assumed {
            true => DRIFT,
            false => LEAST_CHANGE,
        };
        let extra_cpus = self.cpus_busy.after.unwrap_or(0.0) * (1.0 - 1.0 / work.cost_ratio);
        let matters = extra_cpus.abs() >= LEAST_CPUS;
        let cost_size = size_of_change(work.cost_ratio);
        let amount = (size_of_change(work.amount_ratio)
            > floor.max(STANDARD_ERRORS * work.amount_noise))
        .then(|| format!("{} work is done", more_or_less(work.amount_ratio)));
        let and_amount = amount
            .as_ref()
            .map_or(String::new(), |it| format!(", and {it}"));
        let program = self.changed_program(work.amount_ratio, |_| true);
        let cost = more_or_less(work.cost_ratio);

        let mut verdict = if matters && cost_size > floor.max(STANDARD_ERRORS * work.cost_noise) {
            let mut verdict = self.blame(work);
            verdict.text = format!(
                "The same work takes {cost} CPU{and_amount}. {}",
                verdict.text
            );
            verdict
        } else if matters && program.is_none() && cost_size > floor.max(LEAST_TO_DOUBT) {
            let text = format!(
                "The same work seems to take {cost} CPU{and_amount}. The load varies too much to \
                 be sure (by {:.0}%); record for longer.",
                100.0 * STANDARD_ERRORS * work.cost_noise
            );
            Verdict::new(Cause::CannotTell, text)
        } else {
            same_cost(work, program, amount)
        };
        let assumed = if work.assumed { " assumed" } else { "" };
        verdict.text += &format!(" The unit of work{assumed} is {}.", work.unit);
        verdict
    }

    /// For work whose cost has really changed.
    fn blame(&self, work: &Work) -> Verdict {
        let explains_pct = self
            .kpti_loss
            .map(|loss| share_explained_pct(loss, work.cost_ratio));
        let could_be_kpti = explains_pct.is_some_and(|share| share.high >= 50.0);
        let suspect = self.kpti_change().filter(|_| could_be_kpti);
        let program = self.changed_program(work.amount_ratio, |calls_ratio| {
            suspect.is_none() || rivals_kpti(calls_ratio, work.cost_ratio)
        });
        let (cause, blame) = match (suspect, program, self.kpti_change()) {
            (_, Some(program), _) => (Cause::Program, program),
            (Some(change), ..) => (Cause::Kpti, format!("KPTI is the likely cause: {change}.")),
            (.., Some(change)) if self.is_misfit => (
                Cause::CannotTell,
                format!("But {change}, and the published figures are far too low for this host."),
            ),
            (.., Some(change)) => (
                Cause::Unexplained,
                format!("The syscalls are much the same, and {change}, so look at the work too."),
            ),
            _ => (
                Cause::Unexplained,
                "The syscalls are much the same, so look at the work itself.".into(),
            ),
        };
        Verdict {
            cause,
            text: format!(
                "{} {blame}{}",
                kpti_share_words(explains_pct),
                self.other_changes()
            ),
            kpti_explains_pct: explains_pct,
        }
    }

    pub fn judge_without_unit(&self) -> Verdict {
        const NO_UNIT: &str = "These recordings share no unit of work, so they can't tell more \
                               work from dearer work; pass --throughput BEFORE,AFTER.";
        let before = self.cpus_busy.before.unwrap_or(0.0);
        let after = self.cpus_busy.after.unwrap_or(0.0);
        let busy = format!("CPUs busy went from {before:.2} to {after:.2}.");
        let busy_moved = (after - before).abs() >= HOUSEKEEPING_CPUS.max(DRIFT * before);
        let program = self.changed_program(1.0, |_| true);
        if !busy_moved && program.is_none() && self.host_changes.is_empty() {
            let text =
                format!("No change in the host, its rates or its busy time. {busy} {NO_UNIT}");
            return Verdict::new(Cause::NoChange, text);
        }
        let cause = if program.is_some() {
            Cause::Program
        } else {
            Cause::CannotTell
        };
        let mut sentences = Vec::from_iter(self.kpti_change().map(|change| change + "."));
        sentences.extend(program);
        sentences.push(busy);
        if let Some(loss) = self.kpti_loss {
            let [before, after] = loss.map(|share| percent(100.0 * share.mid));
            sentences.push(format!(
                "KPTI's share of busy time went from {before}% to {after}%."
            ));
        }
        sentences.push(NO_UNIT.into());
        Verdict::new(cause, sentences.join(" "))
    }

    fn kpti_change(&self) -> Option<String> {
        let change = ["KPTI", "PCID"]
            .into_iter()
            .find_map(|what| self.host_changes.iter().find(|change| change.what == what))?;
        let [before, after] = [&change.before, &change.after].map(|it| it.replace("PCID ", ""));
        Some(format!("{} went from {before} to {after}", change.what))
    }

    fn other_changes(&self) -> String {
        let others: Vec<&str> = self
            .host_changes
            .iter()
            .map(|change| change.what.as_str())
            .filter(|what| !["KPTI", "PCID"].contains(what))
            .collect();
        match others.is_empty() {
            true => String::new(),
            false => format!(" Also changed: {}.", printable(&others.join(", "))),
        }
    }

    /// Names the program whose calls for each unit of work changed most, by a ratio that `counts`.
    fn changed_program(&self, amount_ratio: f64, counts: impl Fn(f64) -> bool) -> Option<String> {
        let rates_per_s = self
            .syscalls
            .iter()
            .flat_map(|it| [it.per_s.before, it.per_s.after]);
        let busiest_per_s = rates_per_s.flatten().fold(0.0, f64::max);
        let mut moved = self.syscalls.iter().filter(|moved| {
            let calls = for_the_same_work(moved, amount_ratio);
            calls.has_moved(LEAST_CALLS_PER_S.max(0.2 * busiest_per_s))
                && counts(calls.ratio().unwrap_or(f64::INFINITY))
        });
        let first = moved.next()?;
        let calls = match moved.find(|next| next.process == first.process) {
            Some(second) => format!("{} and {}", first.name, second.name),
            None => first.name.clone(),
        };
        let name = printable(&first.process);
        let rates = format!(
            "{}/s to {}/s",
            count(first.per_s.before?),
            count(first.per_s.after?)
        );
        Some(match for_the_same_work(first, amount_ratio).ratio() {
            Some(ratio) if amount_ratio != 1.0 && ratio > 1.0 => format!(
                "{name} calls {calls} {} times as often for the same work ({rates}).",
                percent(ratio)
            ),
            _ => format!("{name}'s {calls} calls went from {rates}."),
        })
    }
}

fn same_cost(work: &Work, program: Option<String>, amount: Option<String>) -> Verdict {
    let within = format!(
        "CPU time per unit of work is the same, within noise ({:+.0}%).",
        100.0 * (work.cost_ratio - 1.0)
    );
    match (program, amount) {
        (Some(program), _) => Verdict::new(Cause::Program, format!("{within} {program}")),
        (None, Some(amount)) => {
            let text = format!("The work is no dearer, but {amount}. {within}");
            Verdict::new(Cause::AmountOfWork, text)
        }
        (None, None) => Verdict::new(Cause::NoChange, format!("No change: {within}")),
    }
}

fn for_the_same_work(moved: &SyscallMove, amount_ratio: f64) -> Pair {
    Pair {
        after: moved.per_s.after.map(|per_s| per_s / amount_ratio),
        ..moved.per_s
    }
}

/// To take the blame from KPTI, calls must move as the cost did, and by more than sampling can.
fn rivals_kpti(calls_ratio: f64, cost_ratio: f64) -> bool {
    if cost_ratio > 1.0 {
        calls_ratio >= 2.0
    } else {
        calls_ratio <= 0.5
    }
}

/// The change in KPTI's time for a unit of work, as a share of the change in all of its time.
fn share_explained_pct([before, after]: [Span; 2], cost_ratio: f64) -> Span {
    before
        .zip(after, |before, after| {
            (after * cost_ratio - before) / (cost_ratio - 1.0)
        })
        .map(|share| 100.0 * share.clamp(0.0, 1.0))
        .ordered()
}

fn kpti_share_words(explains_pct: Option<Span>) -> String {
    match explains_pct {
        None => "Whether KPTI explains it is unknown, as its state is.".into(),
        Some(share) if share.high < 0.5 => "KPTI explains none of that.".into(),
        Some(Span { low, mid, high }) => {
            format!("KPTI explains about {mid:.0}% of that ({low:.0}-{high:.0}%).")
        }
    }
}

/// A doubling and a halving are changes of one size.
fn size_of_change(ratio: f64) -> f64 {
    ratio.max(1.0 / ratio) - 1.0
}

fn more_or_less(ratio: f64) -> String {
    match ratio {
        _ if ratio >= 3.0 => format!("{} times as much", percent(ratio)),
        _ if ratio >= 1.0 => format!("{}% more", percent(100.0 * (ratio - 1.0))),
        _ => format!("{}% less", percent(100.0 * (1.0 - ratio))),
    }
}

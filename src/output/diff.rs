//! A comparison of two recordings, as plain text that pastes into a ticket and as JSON.

use serde_json::{Value as Json, json};

use super::columns::{self, Column, Unit};
use super::json::{SCHEMA, rounded};
use super::table::{labelled, shorten};
use crate::analysis::diff::{Diff, Pair, Summary};
use crate::model::value::{Quality, number};
use crate::text::human::{self, printable};

const WIDTH: usize = 80;

fn compared() -> impl Iterator<Item = &'static Column> {
    columns::COUNTED
        .into_iter()
        .chain([&columns::LOSS, &columns::KPTI_TIME])
}

fn pair(column: &Column, before: &Summary, after: &Summary) -> Pair {
    Pair {
        before: number(&column.value(&before.report.total)),
        after: number(&column.value(&after.report.total)),
    }
}

fn line(label: &str, before: &str, after: &str, change: &str) -> String {
    format!(
        "  {:<44}{before:>10} {after:>10} {change:>9}",
        shorten(&printable(label), 43)
    )
    .trim_end()
    .into()
}

fn figures(label: &str, pair: Pair, unit: Unit) -> String {
    let side = |figure: Option<f64>| figure.map_or("-".into(), |figure| unit.format(figure));
    let change = match pair.ratio() {
        Some(ratio) if ratio >= 3.0 => format!("x{}", human::percent(ratio)),
        Some(ratio) => format!("{:+.0}%", 100.0 * (ratio - 1.0) + 0.0),
        None if pair.difference() > 0.0 => "new".into(),
        None => String::new(),
    };
    line(label, &side(pair.before), &side(pair.after), &change)
}

pub fn text(diff: &Diff, before: &Summary, after: &Summary) -> String {
    let mut lines = labelled("", 0, &diff.verdict, WIDTH);
    lines.push(String::new());
    for (label, side) in [("Before", before), ("After", after)] {
        let (name, report) = (
            side.host.hostname.as_deref().unwrap_or("a host"),
            &side.report,
        );
        let span = format!(
            "{} of {name}, to {}; KPTI {}",
            human::seconds(report.interval_s),
            human::timestamp(report.end_unix_ms),
            side.host.kpti.name()
        );
        lines.extend(labelled(label, 8, &span, WIDTH));
    }
    lines.push(
        if diff.host_changes.is_empty() {
            "\nHost: no changes"
        } else {
            "\nHost changes"
        }
        .into(),
    );
    for change in &diff.host_changes {
        lines.extend(labelled(
            "",
            2,
            &format!("{}: {} -> {}", change.what, change.before, change.after),
            WIDTH,
        ));
    }
    let heading = |title: &str| {
        format!(
            "\n{}",
            &line(title, "BEFORE", "AFTER", "CHANGE").replacen(
                &format!("  {title}"),
                &format!("{title}  "),
                1
            )
        )
    };
    lines.push(heading("Rates and counters"));
    let mut uncounted = Vec::new();
    for column in compared() {
        match (pair(column, before, after), column.get) {
            (
                Pair {
                    before: None,
                    after: None,
                },
                _,
            ) => uncounted.push(column.title),
            (pair, columns::Getter::Number(unit, _)) => {
                let is_partial = |side: &Summary| {
                    column
                        .value(&side.report.total)
                        .is_ok_and(|figure| figure.quality == Quality::Partial)
                };
                let mark = if is_partial(before) || is_partial(after) {
                    " (partial)"
                } else {
                    ""
                };
                lines.push(figures(&format!("{}{mark}", column.title), pair, unit));
            }
            _ => {}
        }
    }
    lines.push(figures(
        "null syscall, ns",
        Pair {
            before: before.null_syscall_ns,
            after: after.null_syscall_ns,
        },
        Unit::Count,
    ));
    lines
        .extend((!uncounted.is_empty()).then(|| format!("  Not counted: {}", uncounted.join(" "))));
    lines.extend((!diff.processes.is_empty()).then(|| heading("Processes that moved most")));
    for moved in &diff.processes {
        let cgroup = moved
            .cgroup
            .as_ref()
            .filter(|cgroup| *cgroup != "/" && **cgroup != moved.name);
        let name = cgroup.map_or(moved.name.clone(), |cgroup| {
            format!("{} in {cgroup}", moved.name)
        });
        lines.push(figures(
            &format!("{name}: CPU%"),
            moved.cpu_pct,
            Unit::Percent,
        ));
        lines.push(figures(
            &format!("{name}: SYSC/s"),
            moved.syscalls_per_s,
            Unit::PerSecond,
        ));
    }
    lines
        .extend((!diff.syscalls.is_empty()).then(|| heading("Syscalls that moved most, a second")));
    lines.extend(diff.syscalls.iter().map(|moved| {
        figures(
            &format!("{}: {}", moved.process, moved.name),
            moved.per_s,
            Unit::PerSecond,
        )
    }));
    lines.join("\n") + "\n"
}

pub fn json(diff: &Diff, before: &Summary, after: &Summary) -> Json {
    let side = |side: &Summary| {
        json!({
            "hostname": side.host.hostname,
            "kpti_state": side.host.kpti.name(),
            "end": human::timestamp(side.report.end_unix_ms),
            "duration_s": rounded(side.report.interval_s),
            "samples": side.samples,
            "null_syscall_ns": side.null_syscall_ns,
        })
    };
    let work = diff.work.as_ref();
    let change_pct = |ratio: f64| rounded(100.0 * (ratio - 1.0));
    json!({
        "schema": SCHEMA,
        "verdict": diff.verdict,
        "cause": diff.cause,
        "unit_of_work": work.map(|work| &work.unit),
        "unit_assumed": work.map(|work| work.assumed),
        "work_change_pct": work.map(|work| change_pct(work.amount_ratio)),
        "cpu_per_work_change_pct": work.map(|work| change_pct(work.cost_ratio)),
        "noise_pct": work.map(|work| rounded(100.0 * work.cost_noise)),
        "kpti_explains_pct": diff.kpti_explains_pct.map(|share| rounded(share.mid)),
        "kpti_explains_low_pct": diff.kpti_explains_pct.map(|share| rounded(share.low)),
        "kpti_explains_high_pct": diff.kpti_explains_pct.map(|share| rounded(share.high)),
        "before": side(before),
        "after": side(after),
        "host_changes": diff.host_changes,
        "total": compared().map(|column| (column.key.to_owned(), json!(pair(column, before, after)))).collect::<serde_json::Map<_, _>>(),
        "processes": diff.processes,
        "syscalls": diff.syscalls,
    })
}

//! The processes and syscalls that changed most, matched by name and cgroup.

use std::collections::BTreeMap;

use serde::Serialize;

use super::summary::Summary;
use crate::analysis::report::Row;
use crate::model::cgroup;
use crate::model::value::number;

const MOST_SHOWN: usize = 8;
/// Kernel workers and sleeping daemons come and go by less than this share of a CPU.
const LEAST_CPU_MOVE_PCT: f64 = 1.0;
const LEAST_CALLS_MOVE_PER_S: f64 = 50.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Pair {
    pub before: Option<f64>,
    pub after: Option<f64>,
}

impl Pair {
    /// A process that was absent from one side did nothing there.
    const ABSENT: Self = Self {
        before: Some(0.0),
        after: Some(0.0),
    };

    pub fn difference(self) -> f64 {
        self.after
            .zip(self.before)
            .map_or(0.0, |(after, before)| after - before)
    }

    pub fn ratio(self) -> Option<f64> {
        Some(self.after? / self.before?).filter(|ratio| ratio.is_finite())
    }

    fn add(&mut self, is_after: bool, amount: Option<f64>) {
        let side = if is_after {
            &mut self.after
        } else {
            &mut self.before
        };
        *side = side.zip(amount).map(|(sum, amount)| sum + amount);
    }

    /// Moved by at least half as much again, and by `least` in all.
    pub fn has_moved(self, least: f64) -> bool {
        self.difference().abs() >= least
            && self
                .ratio()
                .is_none_or(|ratio| !(1.0 / 1.5..1.5).contains(&ratio))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct ProcessMove {
    pub name: String,
    pub cgroup: Option<String>,
    pub cpu_pct: Pair,
    pub syscalls_per_s: Pair,
}

#[derive(Clone, Debug, Serialize)]
pub struct SyscallMove {
    pub process: String,
    pub name: String,
    pub per_s: Pair,
}

/// A login session or a container gets a new cgroup each time, so a name's cgroups are told apart
/// only where the same ones are on both sides.
fn cgroup_on_both_sides(
    row: &Row,
    other: &rustc_hash::FxHashSet<(String, String)>,
) -> Option<String> {
    let key = name_and_cgroup(row)?;
    other.contains(&key).then_some(key.1)
}

fn name_and_cgroup(row: &Row) -> Option<(String, String)> {
    Some((
        row.name().into_owned(),
        cgroup::short_name(row.process()?.who.cgroup.as_deref()?),
    ))
}

/// Kernel workers take turns at the same work, under names such as `kworker/0:1-events`.
fn lasting_name(row: &Row) -> String {
    let name = row.name();
    let is_worker =
        row.process().is_some_and(|it| it.who.kernel_thread) && name.starts_with("kworker/");
    if is_worker {
        "kworker".into()
    } else {
        name.into_owned()
    }
}

pub fn find(before: &Summary, after: &Summary) -> (Vec<ProcessMove>, Vec<SyscallMove>) {
    let mut processes: BTreeMap<(String, Option<String>), (Pair, Pair)> = BTreeMap::new();
    let mut syscalls: BTreeMap<(String, &str), Pair> = BTreeMap::new();
    for (side, other, is_after) in [(before, after, false), (after, before, true)] {
        let others = other
            .report
            .processes
            .iter()
            .filter_map(name_and_cgroup)
            .collect();
        for row in &side.report.processes {
            let key = (lasting_name(row), cgroup_on_both_sides(row, &others));
            let (cpu_pct, calls) = processes.entry(key).or_insert((Pair::ABSENT, Pair::ABSENT));
            cpu_pct.add(is_after, number(&row.busy_pct));
            calls.add(is_after, number(&row.syscalls_per_s));
            for rate in &row.syscalls {
                syscalls
                    .entry((row.name().into_owned(), &rate.name))
                    .or_insert(Pair::ABSENT)
                    .add(is_after, Some(rate.per_s));
            }
        }
    }
    let mut process_moves = Vec::new();
    for ((name, cgroup), (cpu_pct, syscalls_per_s)) in processes {
        process_moves.push(ProcessMove {
            name,
            cgroup,
            cpu_pct,
            syscalls_per_s,
        });
    }
    process_moves.retain(|moved| {
        moved.cpu_pct.difference().abs() >= LEAST_CPU_MOVE_PCT
            || moved.syscalls_per_s.difference().abs() >= LEAST_CALLS_MOVE_PER_S
    });
    let mut syscall_moves = Vec::new();
    for ((process, name), per_s) in syscalls {
        syscall_moves.push(SyscallMove {
            process,
            name: name.into(),
            per_s,
        });
    }
    (
        largest(process_moves, |moved| {
            moved.cpu_pct.difference().abs() + calls_weight(moved.syscalls_per_s)
        }),
        largest(syscall_moves, |moved| calls_weight(moved.per_s)),
    )
}

/// A thousand calls a second weigh as much as a percent of a CPU.
fn calls_weight(per_s: Pair) -> f64 {
    per_s.difference().abs() / 1e3
}

fn largest<T>(mut moves: Vec<T>, weight: impl Fn(&T) -> f64) -> Vec<T> {
    moves.retain(|moved| weight(moved) >= 0.05);
    moves.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
    moves.truncate(MOST_SHOWN);
    moves
}

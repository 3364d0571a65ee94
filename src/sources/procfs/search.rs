//! Finds the running processes that `-p` names.

use super::pid_files::{self, Stat};
use crate::estimate::lineage::Lineage;
use crate::model::chosen::Chosen;

/// Sorted. Only names and `--children` take a walk through /proc.
pub fn running(chosen: &Chosen) -> Vec<u32> {
    if chosen.is_fixed() {
        return chosen.pids.clone();
    }
    let mut held = Vec::new();
    let mut parents = Vec::new();
    for pid in pid_files::all_pids() {
        let Some(stat) = Stat::of_process(pid).filter(|stat| !stat.has_ended) else {
            continue;
        };
        let label = pid_files::label(pid_files::live_thread(pid, &stat), &stat.name);
        if chosen.holds(pid, &stat.name, label.as_deref()) {
            held.push(pid);
        }
        parents.push((pid, stat.parent));
    }
    let mut lineage = Lineage::of(held);
    if chosen.with_children {
        lineage.adopt(&parents);
    }
    let mut pids = lineage.into_pids();
    pids.sort_unstable();
    pids
}

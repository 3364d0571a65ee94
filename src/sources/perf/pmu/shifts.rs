//! Splits one CPU's groups into shifts that each fit its counters.
//!
//! How many counters are free depends on the model, SMT, the NMI watchdog and other tools, so it
//! is found by trying. Groups that are enabled and don't fit make the kernel rotate them from a
//! timer on every tick, which is what this avoids.

use crate::sources::perf::group::{GroupReader, OpenGroup};

/// The shift of each group. The groups are disabled before and after.
pub fn assign<G: OpenGroup>(groups: &mut [&mut GroupReader<G>]) -> Vec<usize> {
    let mut shifts: Vec<Option<usize>> = vec![None; groups.len()];
    let mut shift = 0;
    while shifts.contains(&None) {
        let mut members: Vec<usize> = Vec::new();
        for candidate in 0..groups.len() {
            if shifts[candidate].is_some() {
                continue;
            }
            groups[candidate].set_counting(true);
            members.push(candidate);
            // One that does not fit even alone is left to take turns with whatever holds the PMU.
            if members.len() == 1 || all_are_running(groups, &members) {
                shifts[candidate] = Some(shift);
            } else {
                groups[candidate].set_counting(false);
                members.pop();
            }
        }
        for member in members {
            groups[member].set_counting(false);
        }
        shift += 1;
    }
    shifts.into_iter().flatten().collect()
}

/// Whether each runs for all of the time between two reads.
fn all_are_running<G: OpenGroup>(groups: &mut [&mut GroupReader<G>], members: &[usize]) -> bool {
    for &member in members {
        groups[member].advance();
    }
    members
        .iter()
        .all(|&member| groups[member].ran_throughout())
}

//! Adding consecutive samples into one that spans them all.

use rustc_hash::FxHashMap;

use crate::model::sample::{CpuSample, Identity, LiveDetail, ProcessSample, Sample};
use crate::model::syscall::combine_calls;
use crate::model::value::{Quality, add_counts};

/// What makes two rows the same process.
#[derive(Clone, Copy)]
pub enum Match {
    /// Within one boot. A process keeps its row through an exec, under its last name.
    Pid,
    /// Across boots, where pids change.
    NameAndCgroup,
}

pub struct Merger {
    matching: Match,
    merged: Sample,
    rows: FxHashMap<Identity, usize>,
}

impl Merger {
    pub fn new(matching: Match) -> Self {
        Self {
            matching,
            merged: Sample::default(),
            rows: FxHashMap::default(),
        }
    }

    pub fn add(&mut self, sample: Sample) {
        let merged = &mut self.merged;
        merged.end_unix_ms = sample.end_unix_ms;
        let is_first = merged.elapsed_ns == 0;
        let in_every_sample = |sum: Option<u64>, more| {
            if is_first {
                more
            } else {
                add_if_both(sum, more)
            }
        };
        merged.host_switches = in_every_sample(merged.host_switches, sample.host_switches);
        merged.host_faults = in_every_sample(merged.host_faults, sample.host_faults);
        merged.elapsed_ns = merged.elapsed_ns.saturating_add(sample.elapsed_ns);
        merged.gaps.extend(sample.gaps);
        merged.scope = sample.scope;
        let earlier = std::mem::replace(&mut merged.probe, sample.probe);
        merged.probe.watched_ns = merged.probe.watched_ns.saturating_add(earlier.watched_ns);
        merged.probe.overhead_ns = merged.probe.overhead_ns.saturating_add(earlier.overhead_ns);
        merged.probe.dropped = merged.probe.dropped.saturating_add(earlier.dropped);
        merged.probe.quality = merged.probe.quality.max(earlier.quality);
        merged.probe.event_quality = merged.probe.event_quality.max(earlier.event_quality);
        for cpu in sample.cpus {
            match merged
                .cpus
                .binary_search_by_key(&cpu.cpu, |known| known.cpu)
            {
                Ok(at) => add_cpu(&mut merged.cpus[at], cpu),
                Err(at) => merged.cpus.insert(at, cpu),
            }
        }
        for mut process in sample.processes {
            process.live = LiveDetail::default();
            let key = match self.matching {
                Match::Pid => Identity {
                    pid: process.who.pid,
                    ..Identity::default()
                },
                Match::NameAndCgroup => Identity {
                    pid: 0,
                    pid_is_hosts: false,
                    ..process.who.clone()
                },
            };
            let row = self
                .rows
                .get(&key)
                .and_then(|&at| merged.processes.get_mut(at));
            match row.filter(|row| !row.exited || row.who.name == process.who.name) {
                Some(row) => add_process(row, process),
                None => {
                    self.rows.insert(key, merged.processes.len());
                    merged.processes.push(process);
                }
            }
        }
    }

    pub fn finish(self) -> Sample {
        self.merged
    }
}

fn add_if_both(a: Option<u64>, b: Option<u64>) -> Option<u64> {
    Some(a?.saturating_add(b?))
}

fn add_cpu(sum: &mut CpuSample, more: CpuSample) {
    sum.busy_ns = add_if_both(sum.busy_ns, more.busy_ns);
    sum.user_ns = sum.user_ns.saturating_add(more.user_ns);
    sum.syscalls = add_if_both(sum.syscalls, more.syscalls);
    sum.switches = add_if_both(sum.switches, more.switches);
    sum.faults = add_if_both(sum.faults, more.faults);
    sum.interrupts = add_if_both(sum.interrupts, more.interrupts);
    for reading in more.counters {
        match sum
            .counters
            .iter_mut()
            .find(|known| known.group == reading.group)
        {
            Some(known) => known.add(&reading),
            None => sum.counters.push(reading),
        }
    }
}

fn add_process(sum: &mut ProcessSample, more: ProcessSample) {
    let (old_ns, new_ns) = (
        sum.cpu_ns.unwrap_or(0) as f64,
        more.cpu_ns.unwrap_or(0) as f64,
    );
    // The errors of separate intervals are taken as independent.
    let error = (old_ns * f64::from(sum.syscall_error_pct))
        .hypot(new_ns * f64::from(more.syscall_error_pct));
    sum.syscall_error_pct = (error / (old_ns + new_ns).max(1.0)).ceil() as u8;
    sum.syscall_quality = sum.syscall_quality.max(more.syscall_quality);
    sum.accounts = sum.accounts.max(more.accounts);
    if sum.syscalls.is_some() != more.syscalls.is_some() {
        sum.syscall_quality = sum.syscall_quality.max(Quality::Sampled);
    }
    if let Some(counts) = more.syscalls {
        let all = sum.syscalls.get_or_insert_default();
        all.extend(counts);
        combine_calls(all);
    }
    sum.cpu_ns = add_counts(sum.cpu_ns, more.cpu_ns);
    sum.switches = add_counts(sum.switches, more.switches);
    sum.faults = add_counts(sum.faults, more.faults);
    sum.io_bytes = add_counts(sum.io_bytes, more.io_bytes);
    sum.resident_bytes = more.resident_bytes.or(sum.resident_bytes);
    sum.working_set = more.working_set.or(sum.working_set);
    sum.exited = more.exited;
    sum.who = Identity {
        cgroup: more.who.cgroup.or(sum.who.cgroup.take()),
        ..more.who
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{process, sample};

    fn merged(matching: Match, processes: [ProcessSample; 2]) -> Vec<(String, Option<u64>)> {
        let mut merger = Merger::new(matching);
        processes
            .into_iter()
            .for_each(|process| merger.add(sample(1, vec![process])));
        merger
            .finish()
            .processes
            .iter()
            .map(|row| (row.who.name.to_string(), row.total_calls()))
            .collect()
    }

    #[test]
    fn an_exec_keeps_the_row_and_a_reused_pid_does_not() {
        let (mut shell, next) = (
            process(5, "sh", 1.0, &[("read", 1)]),
            process(5, "dd", 1.0, &[("read", 2)]),
        );
        assert_eq!(
            merged(Match::Pid, [shell.clone(), next.clone()]),
            [("dd".into(), Some(3))]
        );
        shell.exited = true;
        assert_eq!(
            merged(Match::Pid, [shell, next]),
            [("sh".into(), Some(1)), ("dd".into(), Some(2))]
        );
    }

    #[test]
    fn names_match_across_pids() {
        let runs = [
            process(5, "dd", 1.0, &[("read", 1)]),
            process(9, "dd", 1.0, &[("read", 2)]),
        ];
        assert_eq!(merged(Match::NameAndCgroup, runs), [("dd".into(), Some(3))]);
    }
}

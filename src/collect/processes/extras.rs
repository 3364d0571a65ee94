//! What is read for only a few processes: bytes moved, threads, and measured working sets.

use rustc_hash::FxHashMap;

use crate::model::sample::{ProcessSample, ThreadSample, WorkingSet};
use crate::sources::procfs::pid_files::{self, Stat};

/// Bytes moved are read for this many of the processes that used most CPU.
const METERED_PROCESSES: usize = 8;

#[derive(Default)]
pub struct Extras {
    /// Bytes, and the calls that moved them, at the last reading.
    io_totals: FxHashMap<u32, (u64, u64)>,
    focus: Option<u32>,
    threads: FxHashMap<u32, ThreadSample>,
    pub working_sets: FxHashMap<u32, WorkingSet>,
}

impl Extras {
    pub fn fill(&mut self, processes: &mut [ProcessSample]) {
        let is_local =
            |process: &&mut ProcessSample| !process.who.pid_is_hosts && !process.who.kernel_thread;
        let mut running = Vec::new();
        for process in processes.iter_mut().filter(is_local) {
            process.working_set = self.working_sets.get(&process.who.pid).copied();
            if process.exited {
                self.working_sets.remove(&process.who.pid);
            } else if process.cpu_ns > Some(100_000) {
                running.push(process);
            }
        }
        running.sort_unstable_by_key(|process| std::cmp::Reverse(process.cpu_ns));
        let earlier = std::mem::take(&mut self.io_totals);
        for process in running.into_iter().take(METERED_PROCESSES) {
            let Some((bytes, calls)) = pid_files::io_totals(process.who.pid) else {
                continue;
            };
            self.io_totals.insert(process.who.pid, (bytes, calls));
            // Far more calls than the process made itself are those of children that it reaped.
            let is_own = |then: &&(u64, u64)| {
                process
                    .total_calls()
                    .is_some_and(|own| calls.saturating_sub(then.1) <= 2 * own + 100)
            };
            process.io_bytes = earlier
                .get(&process.who.pid)
                .filter(is_own)
                .and_then(|then| bytes.checked_sub(then.0));
        }
    }

    pub fn focus_on(&mut self, pid: Option<u32>) {
        if std::mem::replace(&mut self.focus, pid) != pid {
            self.threads.clear();
        }
    }

    /// The focused process's threads since the last call; none on the first.
    pub fn threads(&mut self) -> Vec<ThreadSample> {
        let Some(pid) = self.focus else {
            return Vec::new();
        };
        let totals = |tid: u32| {
            let (stat, switches) =
                Stat::of_thread(pid, tid).zip(pid_files::thread_switches(pid, tid))?;
            Some((
                tid,
                ThreadSample {
                    pid,
                    tid,
                    name: stat.name,
                    cpu_ns: stat.cpu_ns,
                    switches,
                    faults: stat.faults,
                },
            ))
        };
        let earlier = std::mem::replace(
            &mut self.threads,
            pid_files::tids(pid)
                .into_iter()
                .filter_map(totals)
                .collect(),
        );
        let moved = |now: &ThreadSample| {
            let then = earlier.get(&now.tid)?;
            Some(ThreadSample {
                cpu_ns: now.cpu_ns.saturating_sub(then.cpu_ns),
                switches: now.switches.saturating_sub(then.switches),
                faults: now.faults.saturating_sub(then.faults),
                ..now.clone()
            })
        };
        let mut threads: Vec<_> = self.threads.values().filter_map(moved).collect();
        threads.sort_by_key(|thread| {
            (
                std::cmp::Reverse((thread.cpu_ns, thread.switches)),
                thread.tid,
            )
        });
        threads
    }
}

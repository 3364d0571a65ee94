//! Each running process's name, cgroup and parent, remembered so that /proc is seldom asked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::sources::procfs::pid_files::{self, Stat};

/// A young process is often still moving into its cgroup, so it is asked again sooner.
const ASK_AGAIN: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(5)];
const FORGET_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Known {
    pub name: Arc<str>,
    /// The one that names it best is first.
    pub cgroups: Vec<Arc<str>>,
    pub parent: u32,
    pub kernel_thread: bool,
    pub resident_bytes: Option<u64>,
    ask_again: Instant,
}

#[derive(Default)]
pub struct Identities {
    known: FxHashMap<u32, Known>,
}

impl Identities {
    /// `changed` says that the process has just started or run a new program.
    pub fn of_running(&mut self, pid: u32, changed: bool, now: Instant) -> Option<&Known> {
        let known = self.known.get(&pid);
        if changed || known.is_none_or(|known| now >= known.ask_again) {
            let wait = ASK_AGAIN[usize::from(known.is_some() && !changed)];
            if let Some(stat) = Stat::of_process(pid) {
                let fresh = Known {
                    name: stat.name.into(),
                    cgroups: pid_files::cgroups(pid).into_iter().map(Arc::from).collect(),
                    parent: stat.parent,
                    kernel_thread: stat.kernel_thread,
                    resident_bytes: Some(stat.resident_bytes),
                    // Spread out, so that no one tick asks about them all.
                    ask_again: now + wait.mul_f64(1.0 + fastrand::f64()),
                };
                self.known.insert(pid, fresh);
            }
        }
        self.known.get(&pid)
    }

    pub fn remembered(&self, pid: u32) -> Option<&Known> {
        self.known.get(&pid)
    }

    /// A process that came and went unseen is taken to have stayed in its parent's cgroup.
    pub fn inherit(&mut self, pid: u32, parent: u32, now: Instant) -> Option<&Known> {
        let parents = self.of_running(parent, false, now)?.clone();
        let kernel_thread = parents.kernel_thread && parents.parent == 0;
        Some(
            self.known
                .entry(pid)
                .insert_entry(Known {
                    parent,
                    kernel_thread,
                    resident_bytes: None,
                    ask_again: now + ASK_AGAIN[1],
                    ..parents
                })
                .into_mut(),
        )
    }

    pub fn forget(&mut self, exited: impl Iterator<Item = u32>, now: Instant) {
        exited.for_each(|pid| drop(self.known.remove(&pid)));
        self.known
            .retain(|_, known| now < known.ask_again + FORGET_AFTER);
    }
}

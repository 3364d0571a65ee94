//! A set of processes that takes in their descendants as samples show them.

use rustc_hash::FxHashSet;

use crate::model::chosen::Chosen;
use crate::model::sample::ProcessSample;

pub struct Lineage(FxHashSet<u32>);

impl Lineage {
    pub fn of(pids: impl IntoIterator<Item = u32>) -> Self {
        Self(pids.into_iter().collect())
    }

    pub fn holds(&self, pid: u32) -> bool {
        self.0.contains(&pid)
    }

    pub fn into_pids(self) -> Vec<u32> {
        self.0.into_iter().collect()
    }

    /// Takes pairs of a pid and its parent. A child can come before its parent, so this goes round
    /// until nobody is added.
    pub fn adopt(&mut self, parents: &[(u32, u32)]) {
        loop {
            let count_before = self.0.len();
            for &(pid, parent) in parents {
                if self.holds(parent) {
                    self.0.insert(pid);
                }
            }
            if self.0.len() == count_before {
                return;
            }
        }
    }

    /// Takes the members' rows, of which a pid's last tells whether it is still there.
    pub fn drop_exited<'a>(&mut self, rows: impl IntoIterator<Item = &'a ProcessSample>) {
        for process in rows {
            if process.exited {
                self.0.remove(&process.who.pid);
            } else {
                self.0.insert(process.who.pid);
            }
        }
    }

    pub fn mark_descendants(&mut self, chosen: &Chosen, processes: &mut [ProcessSample]) {
        let mut parents = Vec::new();
        for process in processes.iter().filter(|it| !it.who.pid_is_hosts) {
            let who = &process.who;
            if chosen.holds(who.pid, &who.name, who.label.as_deref()) {
                self.0.insert(who.pid);
            }
            parents.extend(process.live.parent.map(|parent| (who.pid, parent)));
        }
        self.adopt(&parents);
        for process in processes.iter_mut() {
            process.live.is_chosen_descendant =
                !process.who.pid_is_hosts && self.holds(process.who.pid);
        }
        self.drop_exited(processes.iter().filter(|it| it.live.is_chosen_descendant));
    }
}

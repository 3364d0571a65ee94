//! Follows a command and all its descendants through a run of samples, and adds them up.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::lineage::Lineage;
use super::merge::{Match, Merger};
use super::selection::keep_processes;
use crate::model::sample::{ProcessSample, Sample};

pub struct Family {
    label: String,
    command: u32,
    /// The name that the command's process has between its fork and its exec.
    launchers_name: Arc<str>,
    /// The launcher, and any children that it had already.
    outsiders: FxHashSet<u32>,
    members: Lineage,
    merger: Merger,
}

impl Family {
    /// Orphans come to the launcher, so its children are members unless they are `older_children`.
    pub fn new(
        label: String,
        command: u32,
        launcher: (u32, &str),
        older_children: Vec<u32>,
    ) -> Self {
        let (launcher, launchers_name) = launcher;
        Self {
            label,
            command,
            launchers_name: launchers_name.into(),
            outsiders: older_children.into_iter().chain([launcher]).collect(),
            members: Lineage::of([launcher, command]),
            merger: Merger::new(Match::Pid),
        }
    }

    fn may_belong(&self, process: &ProcessSample) -> bool {
        !process.who.pid_is_hosts && !self.outsiders.contains(&process.who.pid)
    }

    fn add_descendants(&mut self, processes: &[ProcessSample]) {
        let parents: Vec<(u32, u32)> = processes
            .iter()
            .filter(|process| self.may_belong(process))
            .filter_map(|process| Some((process.who.pid, process.live.parent?)))
            .collect();
        self.members.adopt(&parents);
    }

    /// The command's own exec is counted as the command's, as strace counts it.
    fn fold_launch(&self, processes: &mut [ProcessSample]) {
        let mut rows = processes
            .iter_mut()
            .filter(|process| process.who.pid == self.command);
        if let (Some(launch), Some(program)) = (rows.next(), rows.next())
            && launch.who.name == self.launchers_name
        {
            launch.who.name = program.who.name.clone();
            launch.exited = false;
        }
    }

    pub fn add(&mut self, mut sample: Sample) {
        self.add_descendants(&sample.processes);
        keep_processes(&mut sample, self.label.clone(), |process| {
            self.may_belong(process) && self.members.holds(process.who.pid)
        });
        self.fold_launch(&mut sample.processes);
        self.members.drop_exited(&sample.processes);
        self.merger.add(sample);
    }

    pub fn finish(self) -> Sample {
        self.merger.finish()
    }
}

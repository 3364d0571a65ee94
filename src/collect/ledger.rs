//! What a probe has seen of each process so far in this interval.

use rustc_hash::FxHashMap;

use crate::model::sample::CpuShare;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Account {
    pub cpu_ns: u64,
    pub switches: u64,
    pub faults: u64,
}

#[derive(Debug, Default)]
pub struct Tally {
    /// As the probe numbers it.
    pub pid: u32,
    /// Its number in kptitop's PID namespace, where that is another one and the process is in it.
    pub local_pid: Option<u32>,
    pub name: Option<String>,
    /// When the main thread had that name; 0 if it is another thread's.
    pub named_ns: u64,
    /// Known only for a process that started in this interval.
    pub parent: Option<u32>,
    pub execed: bool,
    pub exited: bool,
    /// CPU time and switches inside the probe's windows.
    pub watched_ns: u64,
    pub watched_switches: u64,
    pub shares: Vec<CpuShare>,
    /// The part of `shares` that was counted while the switch hook was on, and so is exact.
    pub settled: Account,
}

impl Tally {
    pub fn on_cpu(&mut self, cpu: u32) -> &mut CpuShare {
        CpuShare::find_or_add(&mut self.shares, cpu)
    }
}

#[derive(Default)]
pub struct Ledger {
    pub tallies: Vec<Tally>,
    latest: FxHashMap<u32, usize>,
    pub dropped: u64,
}

impl Ledger {
    /// Takes what can't be put down to any process.
    pub const UNATTRIBUTED: u32 = 0;

    pub fn process(&mut self, pid: u32) -> &mut Tally {
        self.process_unless(pid, |_| false)
    }

    /// The pid's latest tally, or a new one if `is_another` says that the pid has been reused.
    pub fn process_unless(
        &mut self,
        pid: u32,
        is_another: impl FnOnce(&Tally) -> bool,
    ) -> &mut Tally {
        let known = self
            .latest
            .get(&pid)
            .copied()
            .filter(|&at| !is_another(&self.tallies[at]));
        let at = known.unwrap_or_else(|| {
            self.latest.insert(pid, self.tallies.len());
            self.tallies.push(Tally {
                pid,
                ..Tally::default()
            });
            self.tallies.len() - 1
        });
        &mut self.tallies[at]
    }
}

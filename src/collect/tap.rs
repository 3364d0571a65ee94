//! What the BPF and perf sources have in common: a way of counting syscalls that can be switched off.

use std::os::fd::RawFd;

use super::ledger::Ledger;
use crate::model::reason::Reason;

/// Running totals of one CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    pub calls: u64,
    /// What the scheduler hooks have cost, in syscall probes.
    pub hook_work: u64,
}

/// When the hook on context switches, the dearest of the hooks, is at work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SwitchHook {
    Always,
    /// It idles until the window opens: beside another tracer, attaching can wait 100 ms for RCU.
    InWindow,
    Off,
}

pub trait Tap {
    fn attach(&mut self) -> Result<(), Reason>;

    fn detach(&mut self, ledger: &mut Ledger);

    /// Each CPU's totals, always in the same order. Moves counts to the ledger if room is short.
    fn activity(&mut self, ledger: &mut Ledger) -> Vec<Activity>;

    fn drain(&mut self, ledger: &mut Ledger);

    /// Called after CPUs have come or gone.
    fn follow_cpus(&mut self, online: &[u32], fault_counters: &[(u32, RawFd)], ledger: &mut Ledger);

    /// Whether it hooks the scheduler, and so knows each process's CPU time, switches and faults.
    fn has_hooks(&self) -> bool {
        false
    }

    /// Says whether what the hooks count from now on is whole, or only a guide to /proc's figures.
    fn trust_hooks(&mut self, _trusted: bool) {}

    fn hook_switches(&mut self, _when: SwitchHook) {}
}

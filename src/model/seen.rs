//! What sampling saw, before any scaling. Recordings keep it, so that a better estimator can work
//! the figures out again.

use super::syscall::{SyscallCount, combine_calls};

/// How an interval was watched, where the probe was not counting throughout.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampling {
    /// Which estimator made the sample's figures from this.
    pub estimator: u32,
    pub windows: u32,
    pub window_ns: u64,
    /// Of the calls inside windows, the share that a full map dropped.
    pub dropped_share: f32,
}

/// What was seen of one process in such an interval.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seen {
    /// The calls and CPU time from before the budget ran out, or from after counting resumed.
    pub unbroken_calls: Vec<SyscallCount>,
    pub unbroken_ns: u64,
    pub window_calls: Vec<SyscallCount>,
    /// Its CPU time inside windows. Only the scheduler hooks know it.
    pub window_ns: Option<u64>,
    pub window_switches: u64,
    /// What the probes added to its CPU time inside windows.
    pub window_probe_ns: u64,
    pub clock: ClockCounts,
    /// Its CPU time is the scheduler's, which counts the wait to be woken where the hooks do not.
    pub cpu_is_polled: bool,
    /// Its CPUs had no idle time, so what the probe took came out of its work.
    pub saturated: bool,
    /// It is kptitop, which wakes to open windows, so that they say nothing of the rest.
    pub is_observer: bool,
}

impl Seen {
    pub fn counted_calls(&self) -> Vec<SyscallCount> {
        let mut counts = [&self.unbroken_calls[..], &self.window_calls].concat();
        combine_calls(&mut counts);
        counts
    }
}

/// Clock samples of one process. One is "calling" if it fell in a syscall or on the way out of one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ClockCounts {
    /// These three are from while the probe was not counting.
    pub samples: u32,
    pub calling: u32,
    /// Calling samples that directly followed another.
    pub calling_again: u32,
    pub window_samples: u32,
    pub window_calling: u32,
}

/// Where a process's latest clock samples fell, which tells how much code it runs through.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Footprint {
    pub samples: u32,
    pub in_kernel: u32,
    /// User-mode samples on the instruction that a syscall returns to. Only x86-64 can tell.
    pub at_return: u32,
    /// Distinct 4 KiB pages of code.
    pub user_pages: u32,
    pub kernel_pages: u32,
    /// Those that were seen just once, which hints at how many were missed.
    pub user_pages_once: u32,
    pub kernel_pages_once: u32,
    /// How many equally hot pages would be as hard to guess among: e to the entropy.
    pub user_spread: f32,
    pub kernel_spread: f32,
}

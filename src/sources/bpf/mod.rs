//! The BPF source: exact counts by process and syscall, and hooks that tell which processes ran.
//! assets/probe.bpf.c opens with a walk through one interval.

mod entries;
mod layout;
mod load;
pub mod object;
mod probe;

pub use probe::BpfProbe;

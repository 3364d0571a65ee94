//! Creates the probe's maps and loads its programs.

use std::os::fd::OwnedFd;

use super::layout::{Bank, Control, CpuState, Entry, Generations, Key};
use crate::model::reason::Reason;
use crate::sources::bpf::object::Loader;
pub use crate::sources::bpf::object::refused;
use crate::sys::bpf::{Map, PerCpuArray};

const OBJECT: &[u8] = include_bytes!("../../../assets/probe.bpf.o");

const READ_KERNEL: i32 = 4;
const NAMESPACE_PID: i32 = 120;

pub struct Maps {
    pub entries: Map<Key, Entry>,
    pub banks: PerCpuArray<Bank>,
    pub fault_counters: Map<u32, i32>,
    pub cpu_states: PerCpuArray<CpuState>,
    pub controls: Map<u32, Control>,
}

pub struct Programs {
    pub on_syscall: OwnedFd,
    pub on_switch: OwnedFd,
    pub on_timer: OwnedFd,
    pub on_exec: OwnedFd,
    pub on_exit: OwnedFd,
    pub on_fork: OwnedFd,
}

/// Room for an interval's pairs of process and syscall. It is emptied early when a quarter full.
pub fn entry_capacity(cpu_count: usize) -> u32 {
    (512 * cpu_count).clamp(16_384, 262_144) as u32
}

pub fn load(possible_cpus: &[u32], translate_pids: bool) -> Result<(Maps, Programs), Reason> {
    let mut loader = Loader::parse(OBJECT)?;
    let maps = Maps {
        cpu_states: loader.per_cpu_array("cpu_states")?,
        entries: loader.map("entries", Some(entry_capacity(possible_cpus.len())))?,
        banks: loader.per_cpu_array("banks")?,
        fault_counters: loader.map(
            "fault_counters",
            Some(possible_cpus.last().map_or(1, |last| last + 1)),
        )?,
        controls: loader.map("controls", None)?,
    };
    let _generations: Map<u32, Generations> = loader.map("generations", None)?;
    let _parents: Map<u64, u32> = loader.map("parents", None)?;
    loader.link()?;
    let attempts = [
        vec![],
        vec![READ_KERNEL],
        vec![NAMESPACE_PID],
        vec![NAMESPACE_PID, READ_KERNEL],
    ];
    let program =
        |name: &str| loader.program(name, &attempts[if translate_pids { 0 } else { 2 }..]);
    let programs = Programs {
        on_syscall: program("on_syscall")?,
        on_switch: program("on_switch")?,
        on_timer: program("on_timer")?,
        on_exec: program("on_exec")?,
        on_exit: program("on_exit")?,
        on_fork: program("on_fork")?,
    };
    Ok((maps, programs))
}

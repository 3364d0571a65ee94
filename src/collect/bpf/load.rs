//! Creates the probe's maps and loads its programs.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;

use aya_obj::Object;
use aya_obj::generated::bpf_insn;
use bytemuck::Pod;

use super::layout::{Bank, Control, CpuState, Entry, Generations, Key};
use crate::model::status::Problem;
use crate::sources::denial::{self, Facility};
use crate::sys::bpf::{LoadError, Map, load_raw_tracepoint};

const OBJECT: &[u8] = include_bytes!("../../../assets/probe.bpf.o");

const READ_KERNEL: i32 = 4;
const NAMESPACE_PID: i32 = 120;

pub struct Maps {
    pub entries: Map<Key, Entry>,
    pub banks: Map<u32, Bank>,
    pub fault_counters: Map<u32, i32>,
    pub cpu_states: Map<u32, CpuState>,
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

pub fn refused(error: io::Error) -> Problem {
    denial::explain(Facility::Bpf, &error)
}

fn broken(what: impl std::fmt::Display) -> Problem {
    Problem::incurable(format!("the built-in probe is broken: {what}"))
}

fn create<K: Pod, V: Pod>(
    object: &Object,
    name: &str,
    capacity: Option<u32>,
) -> Result<Map<K, V>, Problem> {
    let fits = |map: &&aya_obj::Map| {
        (map.key_size() as usize, map.value_size() as usize) == (size_of::<K>(), size_of::<V>())
    };
    let declared = object
        .maps
        .get(name)
        .filter(fits)
        .ok_or_else(|| broken(name))?;
    Map::create(
        declared.map_type(),
        capacity.unwrap_or(declared.max_entries()),
    )
    .map_err(refused)
}

/// `translate_pids` asks the probe for each process's pid in kptitop's namespace.
pub fn load(possible_cpus: &[u32], translate_pids: bool) -> Result<(Maps, Programs), Problem> {
    // The ELF reader needs aligned bytes.
    let mut aligned = vec![0u64; OBJECT.len().div_ceil(8)];
    let bytes = &mut bytemuck::cast_slice_mut(&mut aligned)[..OBJECT.len()];
    bytes.copy_from_slice(OBJECT);
    let mut object = Object::parse(bytes).map_err(broken)?;
    let maps = Maps {
        cpu_states: create(&object, "cpu_states", None)?,
        entries: create(
            &object,
            "entries",
            Some(entry_capacity(possible_cpus.len())),
        )?,
        banks: create(&object, "banks", None)?,
        fault_counters: create(
            &object,
            "fault_counters",
            Some(possible_cpus.last().map_or(1, |last| last + 1)),
        )?,
        controls: create(&object, "controls", None)?,
    };
    let generations: Map<u32, Generations> = create(&object, "generations", None)?;
    let parents: Map<u64, u32> = create(&object, "parents", None)?;
    let descriptors = [
        ("entries", maps.entries.raw_fd()),
        ("banks", maps.banks.raw_fd()),
        ("fault_counters", maps.fault_counters.raw_fd()),
        ("cpu_states", maps.cpu_states.raw_fd()),
        ("controls", maps.controls.raw_fd()),
        ("generations", generations.raw_fd()),
        ("parents", parents.raw_fd()),
    ];
    let declared = std::mem::take(&mut object.maps);
    let relocations = descriptors
        .iter()
        .filter_map(|&(name, fd)| Some((name, fd, declared.get(name)?)));
    object
        .relocate_maps(relocations, &HashSet::new())
        .map_err(broken)?;

    let program = |name: &str| load_program(&object, name, translate_pids);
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

/// Tries with fewer helpers in turn: pid translation came in 5.7, and lockdown forbids reading
/// kernel memory, which only names a 32-bit process's syscalls.
fn load_program(object: &Object, name: &str, translate_pids: bool) -> Result<OwnedFd, Problem> {
    let program = object.programs.get(name).ok_or_else(|| broken(name))?;
    let function = object
        .functions
        .get(&(program.section_index, program.address))
        .ok_or_else(|| broken(name))?;
    let attempts: [&[i32]; 4] = [
        &[],
        &[READ_KERNEL],
        &[NAMESPACE_PID],
        &[NAMESPACE_PID, READ_KERNEL],
    ];
    let mut problem = broken(name);
    for missing in &attempts[if translate_pids { 0 } else { 2 }..] {
        let instructions: Vec<bpf_insn> = function
            .instructions
            .iter()
            .map(|i| without_helpers(*i, missing))
            .collect();
        match load_raw_tracepoint(
            &format!("kptitop_{}", name.trim_start_matches("on_")),
            &instructions,
            &program.license,
        ) {
            Ok(fd) => return Ok(fd),
            Err(error) => problem = explain(error),
        }
    }
    Err(problem)
}

/// Turns a call to one of these helpers into "it failed".
fn without_helpers(mut instruction: bpf_insn, helpers: &[i32]) -> bpf_insn {
    const CALL: u8 = 0x85;
    const SET_R0: u8 = 0xb7;
    if instruction.code == CALL && helpers.contains(&instruction.imm) {
        (instruction.code, instruction.imm) = (SET_R0, -1);
    }
    instruction
}

/// The verifier answers "Permission denied" too, but only it leaves a log.
fn explain(failure: LoadError) -> Problem {
    let is_summary = |line: &&str| line.starts_with("processed ") || line.trim().is_empty();
    match failure
        .verifier_log
        .lines()
        .rev()
        .find(|line| !is_summary(line))
    {
        Some(complaint) => Problem::new(
            format!("this kernel's BPF verifier rejects the probe ({complaint})"),
            "use --source perf",
        ),
        None => refused(failure.error),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_verifiers_refusal_is_not_taken_for_a_lack_of_privilege() {
        let verifier_log = "0: (bf) r6 = r1\nR1 invalid mem access\nprocessed 9 insns\n".into();
        let problem = explain(LoadError {
            error: io::Error::from_raw_os_error(libc::EACCES),
            verifier_log,
        });
        assert_eq!(
            problem.to_string(),
            "this kernel's BPF verifier rejects the probe (R1 invalid mem access); use --source perf"
        );
    }

    #[test]
    fn the_maps_stay_under_64_mb_at_512_cpus() {
        let Ok((maps, _)) = load(&Vec::from_iter(0..512), false) else {
            assert!(
                std::env::var_os("KPTITOP_REQUIRE_ROOT").is_none(),
                "the probe does not load"
            );
            return drop(writeln!(
                io::stderr(),
                "SKIPPED the_maps_stay_under_64_mb_at_512_cpus: it needs root"
            ));
        };
        let locked_bytes = |fd| {
            let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap();
            info.lines()
                .find_map(|line| line.strip_prefix("memlock:")?.trim().parse::<usize>().ok())
                .unwrap()
        };
        // The per-CPU maps follow this machine's CPUs, and the rest come to under a megabyte.
        let per_cpu_bytes = 512 * (2 * size_of::<Bank>() + size_of::<CpuState>());
        let bytes = locked_bytes(maps.entries.raw_fd())
            + locked_bytes(maps.fault_counters.raw_fd())
            + per_cpu_bytes;
        println!("{:.1} MB", bytes as f64 / 1e6);
        assert!((20_000_000..63_000_000).contains(&bytes));
    }
}

//! Loads a BPF object that is built into the binary: first its maps, and then its programs.

use std::collections::HashSet;
use std::os::fd::{OwnedFd, RawFd};

use aya_obj::generated::{bpf_insn, bpf_prog_type};
use aya_obj::{Object, ProgramSection};
use bytemuck::Pod;

use crate::model::reason::{Facility, Reason};
use crate::sources::denial;
use crate::sys::bpf::{LoadError, Map, PerCpuArray, load_program};

const CALL_HELPER: u8 = 0x85;
const SET_R0: u8 = 0xb7;

pub fn refused(error: std::io::Error) -> Reason {
    denial::explain(Facility::Bpf, &error)
}

fn broken(what: impl ToString) -> Reason {
    Reason::BrokenProbe(what.to_string().into())
}

/// Each map must stay open until the programs that use it are loaded.
pub struct Loader {
    object: Object,
    maps: Vec<(&'static str, RawFd)>,
}

impl Loader {
    pub fn parse(elf: &[u8]) -> Result<Self, Reason> {
        // The ELF reader needs aligned bytes.
        let mut aligned = vec![0u64; elf.len().div_ceil(8)];
        let bytes = &mut bytemuck::cast_slice_mut(&mut aligned)[..elf.len()];
        bytes.copy_from_slice(elf);
        let object = Object::parse(bytes).map_err(broken)?;
        Ok(Self {
            object,
            maps: Vec::new(),
        })
    }

    fn declared<K, V>(&self, name: &str) -> Result<&aya_obj::Map, Reason> {
        let map = self.object.maps.get(name).ok_or_else(|| broken(name))?;
        let sizes = (map.key_size() as usize, map.value_size() as usize);
        if sizes != (size_of::<K>(), size_of::<V>()) {
            return Err(broken(name));
        }
        Ok(map)
    }

    /// `capacity` overrides the one that the object declares.
    pub fn map<K: Pod, V: Pod>(
        &mut self,
        name: &'static str,
        capacity: Option<u32>,
    ) -> Result<Map<K, V>, Reason> {
        let declared = self.declared::<K, V>(name)?;
        let capacity = capacity.unwrap_or(declared.max_entries());
        let map = Map::create(declared.map_type(), capacity).map_err(refused)?;
        self.bind(name, map.raw_fd());
        Ok(map)
    }

    pub fn per_cpu_array<V: Pod>(&mut self, name: &'static str) -> Result<PerCpuArray<V>, Reason> {
        let capacity = self.declared::<u32, V>(name)?.max_entries();
        let array = PerCpuArray::create(capacity).map_err(refused)?;
        self.bind(name, array.raw_fd());
        Ok(array)
    }

    /// Gives the object a map that was created elsewhere.
    pub fn bind(&mut self, name: &'static str, map: RawFd) {
        self.maps.push((name, map));
    }

    /// Points the programs at the maps. Call it once, when all of them exist.
    pub fn link(&mut self) -> Result<(), Reason> {
        let declared = std::mem::take(&mut self.object.maps);
        let maps = self
            .maps
            .iter()
            .filter_map(|&(name, fd)| Some((name, fd, declared.get(name)?)));
        self.object
            .relocate_maps(maps, &HashSet::new())
            .map_err(broken)
    }

    /// Tries the program without each of these sets of helpers in turn, since a kernel may lack or
    /// forbid some. A call to a helper that is left out fails, as the program must expect.
    pub fn program(&self, name: &str, without: &[Vec<i32>]) -> Result<OwnedFd, Reason> {
        let program = self.object.programs.get(name).ok_or_else(|| broken(name))?;
        let place = (program.section_index, program.address);
        let function = self
            .object
            .functions
            .get(&place)
            .ok_or_else(|| broken(name))?;
        let shown_name = format!("kptitop_{}", name.trim_start_matches("on_"));
        let kind = match program.section {
            ProgramSection::PerfEvent => bpf_prog_type::BPF_PROG_TYPE_PERF_EVENT,
            _ => bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT,
        };
        let mut reason = broken(name);
        for helpers in without {
            let instructions = without_helpers(&function.instructions, helpers);
            match load_program(kind, &shown_name, &instructions, &program.license) {
                Ok(loaded) => return Ok(loaded),
                Err(error) => reason = explain(error),
            }
        }
        Err(reason)
    }
}

fn without_helpers(instructions: &[bpf_insn], helpers: &[i32]) -> Vec<bpf_insn> {
    let mut instructions = instructions.to_vec();
    for instruction in &mut instructions {
        if instruction.code == CALL_HELPER && helpers.contains(&instruction.imm) {
            instruction.code = SET_R0;
            instruction.imm = -1;
        }
    }
    instructions
}

/// The verifier answers "Permission denied" too, but only it leaves a log.
fn explain(failure: LoadError) -> Reason {
    let mut lines = failure.verifier_log.lines().rev();
    match lines.find(|line| !line.starts_with("processed ") && !line.trim().is_empty()) {
        Some(complaint) => Reason::VerifierRejects(complaint.into()),
        None => refused(failure.error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verifiers_refusal_is_not_taken_for_a_lack_of_privilege() {
        let reason = explain(LoadError {
            error: std::io::Error::from_raw_os_error(libc::EACCES),
            verifier_log: "0: (bf) r6 = r1\nR1 invalid mem access\nprocessed 9 insns\n".into(),
        });
        assert_eq!(
            reason,
            Reason::VerifierRejects("R1 invalid mem access".into())
        );
    }
}

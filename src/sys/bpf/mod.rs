//! The few bpf(2) commands that the probe needs. All kernel state hangs on a descriptor, so it ends
//! with the process. aya's loader would do this too, but it parses the kernel's BTF first, which
//! takes 40 ms and 22 MB, and it has no batched reads.

mod alarm;
mod map;

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_insn, bpf_prog_type};

pub use alarm::Alarm;
pub use map::{Map, PerCpuArray, possible_cpus};

use super::checked;

fn blank() -> bpf_attr {
    // SAFETY: the union holds only integers, for which zero is valid.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// Each address in `attr` must be valid for what `command` reads or writes there.
unsafe fn bpf(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<libc::c_long> {
    // SAFETY: `attr` is valid for the size given, and the caller vouches for what it points to.
    checked(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            std::ptr::from_mut(attr),
            size_of::<bpf_attr>(),
        )
    })
}

/// # Safety
/// As for `bpf`, and `command` must be one that returns a new descriptor.
unsafe fn bpf_descriptor(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for `attr`, and nothing else owns the new descriptor.
    unsafe { bpf(command, attr).map(|fd| OwnedFd::from_raw_fd(fd as RawFd)) }
}

pub struct LoadError {
    pub error: io::Error,
    /// Empty unless the verifier ran, which tells its refusal from a lack of privilege.
    pub verifier_log: String,
}

pub fn load_program(
    kind: bpf_prog_type,
    name: &str,
    instructions: &[bpf_insn],
    license: &CStr,
) -> Result<OwnedFd, LoadError> {
    let load = |log: &mut [u8]| {
        let mut attr = blank();
        let mut short_name = [0; 16];
        for (to, from) in short_name.iter_mut().zip(name.bytes().take(15)) {
            *to = from as libc::c_char;
        }
        attr.__bindgen_anon_3.prog_name = short_name;
        attr.__bindgen_anon_3.prog_type = kind as u32;
        attr.__bindgen_anon_3.insns = instructions.as_ptr() as u64;
        attr.__bindgen_anon_3.insn_cnt = instructions.len() as u32;
        attr.__bindgen_anon_3.license = license.as_ptr() as u64;
        if !log.is_empty() {
            attr.__bindgen_anon_3.log_level = 1;
            attr.__bindgen_anon_3.log_buf = log.as_mut_ptr() as u64;
            attr.__bindgen_anon_3.log_size = log.len() as u32;
        }
        // SAFETY: the instructions, licence and log outlive the call, with the sizes given.
        unsafe { bpf_descriptor(bpf_cmd::BPF_PROG_LOAD, &mut attr) }
    };
    load(&mut []).or_else(|error| {
        let mut log = vec![0; 1 << 20];
        load(&mut log).map_err(|_| {
            let text = CStr::from_bytes_until_nul(&log).unwrap_or_default();
            LoadError {
                error,
                verifier_log: text.to_string_lossy().into_owned(),
            }
        })
    })
}

/// The program stays attached until the descriptor is dropped.
pub fn attach_raw_tracepoint(tracepoint: &CStr, program: &OwnedFd) -> io::Result<OwnedFd> {
    let mut attr = blank();
    attr.raw_tracepoint.name = tracepoint.as_ptr() as u64;
    attr.raw_tracepoint.prog_fd = program.as_raw_fd() as u32;
    // SAFETY: the name outlives the call, and the command returns a descriptor.
    unsafe { bpf_descriptor(bpf_cmd::BPF_RAW_TRACEPOINT_OPEN, &mut attr) }
}

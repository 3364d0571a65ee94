//! The few bpf(2) commands that the probe needs. All kernel state hangs on a descriptor, so it ends
//! with the process. aya's loader would do this too, but it parses the kernel's BTF first, which
//! takes 40 ms and 22 MB, and it has no batched reads.

use std::ffi::CStr;
use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_insn, bpf_map_type, bpf_prog_type};
use bytemuck::Pod;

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

/// A map whose key and value sizes are those of `K` and `V`, which is what makes its calls safe.
pub struct Map<K, V> {
    fd: OwnedFd,
    /// How many values a lookup returns: one for each possible CPU in a per-CPU map.
    copies: usize,
    types: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> Map<K, V> {
    pub fn create(map_type: u32, max_entries: u32) -> io::Result<Self> {
        let per_cpu = map_type == bpf_map_type::BPF_MAP_TYPE_PERCPU_ARRAY as u32;
        if per_cpu && !size_of::<V>().is_multiple_of(8) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let copies = if per_cpu { possible_cpus()?.len() } else { 1 };
        let mut attr = blank();
        attr.__bindgen_anon_1.map_type = map_type;
        attr.__bindgen_anon_1.key_size = size_of::<K>() as u32;
        attr.__bindgen_anon_1.value_size = size_of::<V>() as u32;
        attr.__bindgen_anon_1.max_entries = max_entries;
        // SAFETY: no address is passed, and the command returns a descriptor.
        let fd = unsafe { bpf_descriptor(bpf_cmd::BPF_MAP_CREATE, &mut attr) }?;
        Ok(Self {
            fd,
            copies,
            types: PhantomData,
        })
    }

    pub fn raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    /// # Safety
    /// `key` must be null or point to a `K`; `other` must suit `command`.
    unsafe fn element(&self, command: bpf_cmd, key: *const K, other: u64) -> io::Result<()> {
        let mut attr = blank();
        attr.__bindgen_anon_2.map_fd = self.raw_fd() as u32;
        attr.__bindgen_anon_2.key = key as u64;
        attr.__bindgen_anon_2.__bindgen_anon_1.value = other;
        // SAFETY: the caller vouches for both addresses.
        unsafe { bpf(command, &mut attr) }.map(drop)
    }

    /// The value under `key`; for a per-CPU map, one for each of `possible_cpus`.
    pub fn get(&self, key: &K) -> io::Result<Vec<V>> {
        let mut values = vec![V::zeroed(); self.copies];
        // SAFETY: `values` has room for every copy that the kernel writes.
        unsafe {
            self.element(
                bpf_cmd::BPF_MAP_LOOKUP_ELEM,
                key,
                values.as_mut_ptr() as u64,
            )
        }?;
        Ok(values)
    }

    pub fn set(&self, key: &K, value: &V) -> io::Result<()> {
        let values = vec![*value; self.copies];
        // SAFETY: `values` holds every copy that the kernel reads.
        unsafe { self.element(bpf_cmd::BPF_MAP_UPDATE_ELEM, key, values.as_ptr() as u64) }
    }

    /// Takes every entry out of a hash map.
    pub fn drain(&self, mut each: impl FnMut(&K, &V)) -> io::Result<()> {
        const BATCH: usize = 256;
        let (mut keys, mut values) = (
            vec![K::zeroed(); BATCH],
            vec![V::zeroed(); BATCH * self.copies],
        );
        let mut position = 0u64;
        let mut attr = blank();
        attr.batch.map_fd = self.raw_fd() as u32;
        attr.batch.out_batch = &raw mut position as u64;
        loop {
            attr.batch.keys = keys.as_mut_ptr() as u64;
            attr.batch.values = values.as_mut_ptr() as u64;
            attr.batch.count = BATCH as u32;
            // SAFETY: both buffers have room for `count` entries, and a hash map's position is 4 bytes.
            let (result, count) = unsafe {
                (
                    bpf(bpf_cmd::BPF_MAP_LOOKUP_AND_DELETE_BATCH, &mut attr),
                    attr.batch.count,
                )
            };
            let finished = match result {
                Ok(_) => false,
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                // Kernels before 5.6 have no batches.
                Err(_) => return self.drain_singly(each),
            };
            keys.iter()
                .zip(&values)
                .take(count as usize)
                .for_each(|(key, value)| each(key, value));
            if finished {
                return Ok(());
            }
            attr.batch.in_batch = &raw mut position as u64;
        }
    }

    fn drain_singly(&self, mut each: impl FnMut(&K, &V)) -> io::Result<()> {
        let mut keys: Vec<K> = Vec::new();
        let mut next = K::zeroed();
        loop {
            let previous = keys.last().map_or(std::ptr::null(), std::ptr::from_ref);
            // SAFETY: `previous` is null or a key, and `next` has room for one.
            match unsafe {
                self.element(
                    bpf_cmd::BPF_MAP_GET_NEXT_KEY,
                    previous,
                    &raw mut next as u64,
                )
            } {
                Ok(()) => keys.push(next),
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                Err(error) => return Err(error),
            }
        }
        for key in &keys {
            let values = self.get(key)?;
            // SAFETY: a delete reads only the key.
            unsafe { self.element(bpf_cmd::BPF_MAP_DELETE_ELEM, key, 0) }?;
            values.iter().take(1).for_each(|value| each(key, value));
        }
        Ok(())
    }
}

/// Every CPU that could come online, in the order of a per-CPU map's values.
pub fn possible_cpus() -> io::Result<Vec<u32>> {
    let list = std::fs::read_to_string("/sys/devices/system/cpu/possible")?;
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(
            first.parse::<u32>().map_err(io::Error::other)?
                ..=last.parse().map_err(io::Error::other)?,
        );
    }
    Ok(cpus)
}

pub struct LoadError {
    pub error: io::Error,
    /// Empty unless the verifier ran, which tells its refusal from a lack of privilege.
    pub verifier_log: String,
}

pub fn load_raw_tracepoint(
    name: &str,
    instructions: &[bpf_insn],
    license: &CStr,
) -> Result<OwnedFd, LoadError> {
    let load = |log: &mut [u8]| {
        let mut attr = blank();
        let mut short_name = [0; 16];
        short_name
            .iter_mut()
            .zip(name.bytes().take(15))
            .for_each(|(to, from)| *to = from as libc::c_char);
        attr.__bindgen_anon_3.prog_name = short_name;
        attr.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_RAW_TRACEPOINT as u32;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_draining_take_every_entry_once() {
        let Ok(map) = Map::<u32, u64>::create(bpf_map_type::BPF_MAP_TYPE_HASH as u32, 1000) else {
            assert!(
                std::env::var_os("KPTITOP_REQUIRE_ROOT").is_none(),
                "BPF is refused"
            );
            return drop(io::Write::write_all(
                &mut io::stderr(),
                b"SKIPPED: draining a map needs root\n",
            ));
        };
        for batched in [true, false] {
            (0..1000).for_each(|key| map.set(&key, &u64::from(key)).unwrap());
            let mut sum = 0;
            let add = |_: &u32, value: &u64| sum += value;
            if batched {
                map.drain(add)
            } else {
                map.drain_singly(add)
            }
            .unwrap();
            assert_eq!(sum, 499_500);
            assert!(map.get(&7).is_err());
        }
    }
}

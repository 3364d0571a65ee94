//! BPF maps. A lookup writes as many bytes as the kind of map decides, so each type here creates
//! only the kinds whose size it knows.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use aya_obj::generated::bpf_cmd::{self, *};
use aya_obj::generated::bpf_map_type::{self, *};
use bytemuck::Pod;

use super::{blank, bpf, bpf_descriptor};

/// The kinds that hold one value under a key. The per-CPU kinds hold one for each CPU.
const SINGLE_VALUED: [bpf_map_type; 5] = [
    BPF_MAP_TYPE_HASH,
    BPF_MAP_TYPE_LRU_HASH,
    BPF_MAP_TYPE_ARRAY,
    BPF_MAP_TYPE_PERF_EVENT_ARRAY,
    BPF_MAP_TYPE_CGROUP_ARRAY,
];
const ENTRIES_PER_BATCH: usize = 256;

pub(super) fn create<K, V>(map_type: u32, max_entries: u32) -> io::Result<OwnedFd> {
    let mut attr = blank();
    attr.__bindgen_anon_1.map_type = map_type;
    attr.__bindgen_anon_1.key_size = size_of::<K>() as u32;
    attr.__bindgen_anon_1.value_size = size_of::<V>() as u32;
    attr.__bindgen_anon_1.max_entries = max_entries;
    // SAFETY: no address is passed, and the command returns a descriptor.
    unsafe { bpf_descriptor(BPF_MAP_CREATE, &mut attr) }
}

/// # Safety
/// `key` must be null or point to one of the map's keys, and `other` must suit `command`.
unsafe fn on_element<K>(
    map: &OwnedFd,
    command: bpf_cmd,
    key: *const K,
    other: u64,
) -> io::Result<()> {
    let mut attr = blank();
    attr.__bindgen_anon_2.map_fd = map.as_raw_fd() as u32;
    attr.__bindgen_anon_2.key = key as u64;
    attr.__bindgen_anon_2.__bindgen_anon_1.value = other;
    // SAFETY: the caller vouches for both addresses.
    unsafe { bpf(command, &mut attr) }.map(drop)
}

/// A map with one `V` under each `K`.
pub struct Map<K, V> {
    fd: OwnedFd,
    types: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> Map<K, V> {
    pub fn create(map_type: u32, max_entries: u32) -> io::Result<Self> {
        if !SINGLE_VALUED.iter().any(|kind| *kind as u32 == map_type) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(Self {
            fd: create::<K, V>(map_type, max_entries)?,
            types: PhantomData,
        })
    }

    pub fn raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    pub fn get(&self, key: &K) -> io::Result<V> {
        let mut value = V::zeroed();
        // SAFETY: the map is single-valued, so the kernel writes one `V`.
        unsafe { on_element(&self.fd, BPF_MAP_LOOKUP_ELEM, key, &raw mut value as u64) }?;
        Ok(value)
    }

    pub fn set(&self, key: &K, value: &V) -> io::Result<()> {
        // SAFETY: the map is single-valued, so the kernel reads one `V`.
        unsafe {
            on_element(
                &self.fd,
                BPF_MAP_UPDATE_ELEM,
                key,
                std::ptr::from_ref(value) as u64,
            )
        }
    }

    pub fn remove(&self, key: &K) -> io::Result<()> {
        // SAFETY: a delete reads only the key.
        unsafe { on_element(&self.fd, BPF_MAP_DELETE_ELEM, key, 0) }
    }

    /// Takes every entry out of a hash map.
    pub fn drain(&self, mut each: impl FnMut(&K, &V)) -> io::Result<()> {
        let mut keys = vec![K::zeroed(); ENTRIES_PER_BATCH];
        let mut values = vec![V::zeroed(); ENTRIES_PER_BATCH];
        let mut position = 0u64;
        let mut attr = blank();
        attr.batch.map_fd = self.raw_fd() as u32;
        attr.batch.out_batch = &raw mut position as u64;
        loop {
            attr.batch.keys = keys.as_mut_ptr() as u64;
            attr.batch.values = values.as_mut_ptr() as u64;
            attr.batch.count = ENTRIES_PER_BATCH as u32;
            // SAFETY: both buffers have room for `count` entries. Only a hash map takes this
            // command, and its position is 4 bytes.
            let (result, count) = unsafe {
                (
                    bpf(BPF_MAP_LOOKUP_AND_DELETE_BATCH, &mut attr),
                    attr.batch.count,
                )
            };
            let finished = match result {
                Ok(_) => false,
                Err(error) if error.kind() == io::ErrorKind::NotFound => true,
                // Kernels before 5.6 have no batches.
                Err(_) => return self.drain_singly(each),
            };
            for (key, value) in keys.iter().zip(&values).take(count as usize) {
                each(key, value);
            }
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
                on_element(
                    &self.fd,
                    BPF_MAP_GET_NEXT_KEY,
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
            let value = self.get(key)?;
            self.remove(key)?;
            each(key, &value);
        }
        Ok(())
    }
}

/// An array with a `V` for each CPU at each index.
pub struct PerCpuArray<V> {
    fd: OwnedFd,
    cpu_count: usize,
    value: PhantomData<V>,
}

impl<V: Pod> PerCpuArray<V> {
    pub fn create(max_entries: u32) -> io::Result<Self> {
        // The kernel pads each CPU's value to this.
        const { assert!(size_of::<V>().is_multiple_of(8)) };
        Ok(Self {
            cpu_count: possible_cpus()?.len(),
            fd: create::<u32, V>(BPF_MAP_TYPE_PERCPU_ARRAY as u32, max_entries)?,
            value: PhantomData,
        })
    }

    pub fn raw_fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    /// A value for each of `possible_cpus`, in their order.
    pub fn get(&self, index: u32) -> io::Result<Vec<V>> {
        let mut values = vec![V::zeroed(); self.cpu_count];
        // SAFETY: `values` has room for every possible CPU's value.
        unsafe {
            on_element(
                &self.fd,
                BPF_MAP_LOOKUP_ELEM,
                &index,
                values.as_mut_ptr() as u64,
            )
        }?;
        Ok(values)
    }
}

/// Every CPU that could come online. `PerCpuArray` sizes its buffers by this, so the list is read
/// only from the kernel's own sysfs, and not from a file that a container has mounted over it.
pub fn possible_cpus() -> io::Result<Vec<u32>> {
    let file = std::fs::File::open("/sys/devices/system/cpu/possible")?;
    if nix::sys::statfs::fstatfs(&file)?.filesystem_type() != nix::sys::statfs::SYSFS_MAGIC {
        return Err(io::Error::other("it is not the kernel's own"));
    }
    let mut cpus = Vec::new();
    for range in io::read_to_string(file)?.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let first: u32 = first.parse().map_err(io::Error::other)?;
        let last: u32 = last.parse().map_err(io::Error::other)?;
        cpus.extend(first..=last);
    }
    Ok(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::if_privileged;

    #[test]
    fn a_per_cpu_kind_is_refused_before_it_could_overrun_a_value() {
        for kind in [
            BPF_MAP_TYPE_PERCPU_HASH,
            BPF_MAP_TYPE_LRU_PERCPU_HASH,
            BPF_MAP_TYPE_PERCPU_ARRAY,
        ] {
            let refused = Map::<u32, u64>::create(kind as u32, 1).err().unwrap();
            assert_eq!(refused.kind(), io::ErrorKind::Unsupported);
        }
    }

    #[test]
    fn both_ways_of_draining_take_every_entry_once() {
        let Some(map) = if_privileged(Map::<u32, u64>::create(BPF_MAP_TYPE_HASH as u32, 1000))
        else {
            return;
        };
        for batched in [true, false] {
            for key in 0..1000 {
                map.set(&key, &u64::from(key)).unwrap();
            }
            let mut sum = 0;
            if batched {
                map.drain(|_, value| sum += value).unwrap();
            } else {
                map.drain_singly(|_, value| sum += value).unwrap();
            }
            assert_eq!(sum, 499_500);
            assert!(map.get(&7).is_err());
        }
    }
}

//! The structs of assets/probe.bpf.c, which explains them. The loader checks their sizes against it.

use bytemuck::{Pod, Zeroable};

pub const SLICE: u8 = 1;
pub const ODD_ROUND: u8 = 2;

pub const COMPAT: u32 = 1;
pub const NEWBORN: u32 = 2;
pub const EXECED: u32 = 4;
pub const EXITED: u32 = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Key {
    pub pid: u32,
    pub number: i32,
    pub cpu: u16,
    pub generation: u8,
    pub marks: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Entry {
    pub count: u64,
    pub cpu_ns: u64,
    pub watched_ns: u64,
    pub watched_switches: u64,
    pub faults: u64,
    pub created_ns: u64,
    pub named_ns: u64,
    pub name: [u8; 16],
    pub parent: u32,
    pub local_pid: u32,
    pub flags: u32,
    pub padding: [u32; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Slot {
    pub key: Key,
    pub round: u32,
    pub entry: Entry,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Bank(pub [Slot; 32]);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CpuState {
    pub calls: u64,
    pub dropped_calls: u64,
    pub dropped_slices: u64,
    pub hook_work: u64,
    pub inserts: u64,
    pub slice: [u64; 4],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Control {
    pub window_clock: u64,
    pub round: u64,
    pub switches_only_in_windows: u64,
    pub namespace_device: u64,
    pub namespace_inode: u64,
    pub compat_offset: u64,
    pub compat_mask: u64,
    pub compat_value: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Generations([[u8; 4096]; 16]);

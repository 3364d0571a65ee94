//! Names every frame of a capture, reading each file once.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::binary::{Binaries, BinaryId};
use super::elf::Elf;
use super::lines::Lines;
use super::perf_map::{self, PerfMap};
use super::spaces::Space;
use super::unwind::Frame;
use super::{kallsyms, symbols};
use crate::model::stacks::{KERNEL_MARK, Runtime, Unnamed};

/// No one file may hold up the answer for longer, nor all of them together.
const TIME_FOR_A_FILE: Duration = Duration::from_secs(2);
const TIME_FOR_ALL_FILES: Duration = Duration::from_secs(10);
/// Source lines are a nicety, and get less.
const TIME_FOR_LINES: Duration = Duration::from_millis(300);

/// What a process needs for its generated code to be named.
struct Generator {
    map: Option<PerfMap>,
    runtime: Option<Runtime>,
    has_map: bool,
}

#[derive(Default)]
pub struct Names {
    generators: FxHashMap<u32, Generator>,
    /// A frame of generated code goes with its pid; the others with 0.
    found: FxHashMap<(u32, Frame), Arc<str>>,
    debug_files: FxHashMap<BinaryId, Elf>,
    lines_time: Duration,
}

fn key(pid: u32, frame: Frame) -> (u32, Frame) {
    match frame {
        Frame::Generated(_) => (pid, frame),
        _ => (0, frame),
    }
}

impl Names {
    /// Call while the process lives.
    pub fn meet(&mut self, pid: u32, space: &Space) {
        self.generators.entry(pid).or_insert_with(|| Generator {
            map: PerfMap::of(pid, space),
            runtime: perf_map::runtime_of(space),
            has_map: false,
        });
    }

    /// What was noted of the process was of its old program.
    pub fn executed(&mut self, pid: u32) {
        self.generators.remove(&pid);
    }

    pub fn look_up(&mut self, binaries: &Binaries, frames: impl Iterator<Item = (u32, Frame)>) {
        let mut in_files: BTreeMap<BinaryId, BTreeSet<u64>> = BTreeMap::new();
        let mut generated: BTreeMap<u32, BTreeSet<u64>> = BTreeMap::new();
        let mut in_kernel = BTreeSet::new();
        for (pid, frame) in frames {
            match frame {
                Frame::File(id, address) => in_files.entry(id).or_default().insert(address),
                Frame::Generated(address) => generated.entry(pid).or_default().insert(address),
                Frame::Kernel(address) => in_kernel.insert(address),
                Frame::Unknown => continue,
            };
        }
        let last_deadline = Instant::now() + TIME_FOR_ALL_FILES;
        let deadline = || last_deadline.min(Instant::now() + TIME_FOR_A_FILE);
        for (id, addresses) in in_files {
            self.look_in_file(binaries, id, &Vec::from_iter(addresses), deadline());
        }
        for (pid, addresses) in generated {
            self.look_in_perf_map(pid, &Vec::from_iter(addresses), deadline());
        }
        if !in_kernel.is_empty() {
            self.look_in_kernel(&Vec::from_iter(in_kernel));
        }
    }

    fn look_in_file(&mut self, all: &Binaries, id: BinaryId, addresses: &[u64], deadline: Instant) {
        if Instant::now() > deadline {
            return;
        }
        let binary = all.get(id);
        let debug_file = symbols::debug_file(binary);
        let names = symbols::name_all(binary, debug_file.as_ref(), addresses, deadline);
        self.keep(0, addresses, names, |address| Frame::File(id, address));
        self.debug_files.extend(debug_file.map(|file| (id, file)));
    }

    fn look_in_perf_map(&mut self, pid: u32, addresses: &[u64], deadline: Instant) {
        let Some(generator) = self.generators.get_mut(&pid) else {
            return;
        };
        let Some(file) = generator.map.as_ref().and_then(PerfMap::open) else {
            return;
        };
        generator.has_map = true;
        let names = perf_map::name_all(file, addresses, deadline);
        self.keep(pid, addresses, names, Frame::Generated);
    }

    fn look_in_kernel(&mut self, addresses: &[u64]) {
        let Ok(list) = File::open("/proc/kallsyms") else {
            return;
        };
        let mut names = kallsyms::name_all(BufReader::with_capacity(64 << 10, list), addresses);
        for name in names.iter_mut().flatten() {
            name.push_str(KERNEL_MARK);
        }
        self.keep(0, addresses, names, Frame::Kernel);
    }

    fn keep(
        &mut self,
        pid: u32,
        addresses: &[u64],
        names: Vec<Option<String>>,
        frame_at: impl Fn(u64) -> Frame,
    ) {
        for (address, name) in addresses.iter().zip(names) {
            if let Some(name) = name {
                self.found.insert((pid, frame_at(*address)), name.into());
            }
        }
    }

    pub fn is_named(&self, pid: u32, frame: Frame) -> bool {
        self.found.contains_key(&key(pid, frame))
    }

    /// No address of a process or of the kernel is given out, since it would undo their layout's secrecy.
    pub fn of(&self, binaries: &Binaries, pid: u32, frame: Frame) -> Arc<str> {
        if let Some(name) = self.found.get(&key(pid, frame)) {
            return name.clone();
        }
        match frame {
            Frame::File(id, address) => format!("{}+{address:#x}", binaries.get(id).name).into(),
            Frame::Generated(_) => "[generated code]".into(),
            Frame::Kernel(_) => format!("[unknown]{KERNEL_MARK}").into(),
            Frame::Unknown => "[unknown]".into(),
        }
    }

    /// `file.c:12` if the frame's file says so and time is left, or else `program+0x1a2b`.
    pub fn location(&mut self, binaries: &Binaries, frame: Frame) -> Option<String> {
        let Frame::File(id, address) = frame else {
            return None;
        };
        let started = Instant::now();
        let line = (self.lines_time < TIME_FOR_LINES).then(|| self.line(binaries, id, address));
        self.lines_time += started.elapsed();
        Some(match line.flatten() {
            Some((path, line)) => format!("{}:{line}", path.rsplit('/').next().unwrap_or(&path)),
            None => format!("{}+{address:#x}", binaries.get(id).name),
        })
    }

    fn line(&self, binaries: &Binaries, id: BinaryId, address: u64) -> Option<(String, u64)> {
        let binary = binaries.get(id);
        let elf = binary.elf.as_ref()?;
        if let Some(line) = binary.go.as_ref().and_then(|go| go.line(elf, address)) {
            return Some(line);
        }
        Lines::of(self.debug_files.get(&id).unwrap_or(elf))?.find(address)
    }

    /// Why a frame has no name.
    pub fn why_unnamed(&self, binaries: &Binaries, pid: u32, frame: Frame) -> Option<Unnamed> {
        match frame {
            _ if self.is_named(pid, frame) => None,
            Frame::File(id, _) => {
                let binary = binaries.get(id);
                Some(match binary.elf {
                    Some(_) => Unnamed::Stripped(binary.name.clone()),
                    None => Unnamed::Unreadable(binary.name.clone()),
                })
            }
            Frame::Generated(_) => {
                let generator = self.generators.get(&pid).filter(|it| !it.has_map)?;
                Some(Unnamed::NoPerfMap(
                    generator.runtime.unwrap_or(Runtime::Other),
                ))
            }
            Frame::Unknown => Some(Unnamed::NoMappings),
            Frame::Kernel(_) => None,
        }
    }

    /// A runtime whose own functions can't appear until it is asked for a perf map.
    pub fn runtime_without_map(&self, pid: u32) -> Option<Runtime> {
        let generator = self.generators.get(&pid)?;
        let has_map = || generator.map.as_ref().and_then(PerfMap::open).is_some();
        generator.runtime.filter(|_| !has_map())
    }
}

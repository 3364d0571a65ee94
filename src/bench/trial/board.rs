//! The preloaded library, and the shared memory through which it is steered. Both live in memory
//! files, so nothing is left on disk. The layout mirrors `struct board` in assets/trial.c.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::change::Change;
use crate::sys::process::monotonic_time;
use crate::sys::trial::SharedWords;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/trial.so"));

const CHANGE: usize = 0;
const SLICE: usize = 1;
const PAD_NS: usize = 2;
const EXPIRES_NS: usize = 3;
const ADVISE_HUGE: usize = 4;
const LOADED: usize = 5;
const REFUSED: usize = 6;
const CROWDED_PAIRS: usize = 7;
const FIRST_SHARD: usize = 8;
const SHARDS: usize = 64;
const WORDS_PER_SHARD: usize = 8;
const FIRST_SLICE: usize = FIRST_SHARD + SHARDS * WORDS_PER_SHARD;
const SLICES: usize = 4096;
const WORDS_PER_SLICE: usize = 4;
const SIDE_BITS: u32 = 2;

/// The library stops slowing the command this long after it last heard from kptitop.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    /// Calls are counted, and nothing else is done.
    Plain = 0,
    Control = 1,
    Changed = 2,
}

/// What the timed threads did in one slice.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub calls: u64,
    pub cpu_ns: u64,
    /// The added calls alone, and together with the spinning that evens them out.
    pub added_calls_ns: u64,
    pub padding_ns: u64,
}

impl Totals {
    /// The program's own CPU time for each call.
    pub fn per_call_ns(&self) -> f64 {
        (self.cpu_ns as f64 - self.padding_ns as f64) / self.calls.max(1) as f64
    }
}

pub struct Board {
    library: File,
    file: File,
    shared: SharedWords,
}

impl Board {
    pub fn new(change: Change) -> io::Result<Self> {
        let mut library = File::from(memfd_create("kptitop-trial.so", MFdFlags::MFD_CLOEXEC)?);
        library.write_all(LIBRARY)?;
        let file = File::from(memfd_create("kptitop-trial", MFdFlags::MFD_CLOEXEC)?);
        let shared = SharedWords::map(&file, FIRST_SLICE + SLICES * WORDS_PER_SLICE)?;
        shared.words()[CHANGE].store(change as u64, Relaxed);
        Ok(Self {
            library,
            file,
            shared,
        })
    }

    /// The files are named through this process, so a child that closes its descriptors finds them.
    pub fn preload_into(&self, command: &mut Command) -> io::Result<()> {
        let own_pid = std::fs::read_link("/proc/self")?;
        let folder = format!("/proc/{}/fd", own_pid.display());
        let mut preload = OsString::from(format!("{folder}/{}", self.library.as_raw_fd()));
        if let Some(theirs) = std::env::var_os("LD_PRELOAD") {
            preload.push(":");
            preload.push(theirs);
        }
        command.env("LD_PRELOAD", preload);
        let board = format!("{folder}/{}", self.file.as_raw_fd());
        command.env("KPTITOP_TRIAL_BOARD", board);
        Ok(())
    }

    fn word(&self, at: usize) -> &AtomicU64 {
        &self.shared.words()[at]
    }

    fn slice_words(&self, number: u64) -> [&AtomicU64; WORDS_PER_SLICE] {
        let first = FIRST_SLICE + number as usize % SLICES * WORDS_PER_SLICE;
        std::array::from_fn(|field| self.word(first + field))
    }

    /// Starts a slice. The numbers `2n` and `2n + 1` are a pair, for `n` from 1.
    pub fn post(&self, number: u64, side: Side) {
        for word in self.slice_words(number) {
            word.store(0, Relaxed);
        }
        let expires = monotonic_time() + PATIENCE;
        self.word(EXPIRES_NS)
            .store(expires.as_nanos() as u64, Relaxed);
        self.word(SLICE)
            .store(number << SIDE_BITS | side as u64, Relaxed);
    }

    pub fn rest(&self) {
        self.word(SLICE).store(Side::Plain as u64, Relaxed);
    }

    /// A thread hands its part in at its first call after the slice.
    pub fn totals(&self, number: u64) -> Totals {
        let [calls, cpu_ns, added_calls_ns, padding_ns] =
            self.slice_words(number).map(|word| word.load(Relaxed));
        Totals {
            calls,
            cpu_ns,
            added_calls_ns,
            padding_ns,
        }
    }

    pub fn set_pad_ns(&self, pad_ns: f64) {
        self.word(PAD_NS).store(pad_ns as u64, Relaxed);
    }

    pub fn advise_huge_pages(&self, is_wanted: bool) {
        self.word(ADVISE_HUGE).store(is_wanted.into(), Relaxed);
    }

    pub fn wrapped_calls(&self) -> u64 {
        (0..SHARDS)
            .map(|shard| {
                self.word(FIRST_SHARD + shard * WORDS_PER_SHARD)
                    .load(Relaxed)
            })
            .fold(0, u64::saturating_add)
    }

    pub fn was_loaded(&self) -> bool {
        self.word(LOADED).load(Relaxed) > 0
    }

    /// The pairs in which a process had threads making calls on more than one CPU.
    pub fn crowded_pairs(&self) -> u64 {
        self.word(CROWDED_PAIRS).load(Relaxed)
    }

    /// Whether the kernel turned down a request of the library's.
    pub fn was_refused(&self) -> bool {
        self.word(REFUSED).load(Relaxed) > 0
    }
}

//! A working set to read, a way to empty the TLB, and how much memory may be used for them.

use std::hint::black_box;
use std::io;
use std::path::Path;

use anyhow::{Result, ensure};
use procfs::Current;

use crate::model::profile::{Pattern, Series};
use crate::sources::procfs::{pid_files, working_set};
use crate::sys::memory::{Region, page_bytes};
use crate::text::human::bytes;

const LINE_BYTES: usize = 64;
const SMALL_PAGE_BYTES: usize = 4096;

pub struct Reader {
    region: Region,
    len: usize,
    /// For a hot set, the offset to read in each page, shuffled so that prefetching can't help.
    order: Vec<usize>,
    cursor: usize,
    runs_code: bool,
}

impl Reader {
    pub fn new(series: Series) -> Result<Self> {
        let len = (series.working_set_bytes as usize).next_multiple_of(SMALL_PAGE_BYTES);
        let free = free_bytes();
        ensure!(
            len as u64 <= free / 2,
            "it is more than half of the {} that the host and the cgroup have free",
            bytes(free as f64)
        );
        let mut region = Region::with_page_size(len, series.huge_pages)?;
        region.touch();
        let mut random = fastrand::Rng::with_seed(1);
        let hot_pages = if series.pattern == Pattern::Hot {
            len / SMALL_PAGE_BYTES
        } else {
            0
        };
        // A different line in each page, or they would all fight over one cache set.
        let offset = |page: usize| {
            page * SMALL_PAGE_BYTES + random.usize(..SMALL_PAGE_BYTES / LINE_BYTES) * LINE_BYTES
        };
        let mut order: Vec<usize> = (0..hot_pages).map(offset).collect();
        random.shuffle(&mut order);
        Ok(Self {
            region,
            len,
            order,
            cursor: 0,
            runs_code: series.pattern == Pattern::Code,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn has_huge_pages(&self) -> bool {
        working_set::of_own_mapping(self.region.address())
            .is_ok_and(|mapping| mapping.data_huge_bytes >= self.len as u64 * 9 / 10)
    }

    /// Makes so many one-byte reads, carrying on from the last.
    #[inline(never)]
    pub fn read(&mut self, reads: u32) {
        if self.runs_code {
            return (0..reads).for_each(|_| super::code::handle_a_request());
        }
        let (memory, hot) = (self.region.bytes(), !self.order.is_empty());
        let places = if hot {
            self.order.len()
        } else {
            self.len / LINE_BYTES
        };
        let (mut left, mut sum) = (if places == 0 { 0 } else { reads as usize }, 0u8);
        while left > 0 {
            let run = self.cursor..places.min(self.cursor + left);
            (left, self.cursor) = (left - run.len(), run.end % places);
            sum = match hot {
                true => self.order[run]
                    .iter()
                    .fold(sum, |sum, &offset| sum ^ memory[offset]),
                false => run.fold(sum, |sum, line| sum ^ memory[line * LINE_BYTES]),
            };
        }
        black_box(sum);
    }
}

/// Empties this process's TLB entries with one syscall, as KPTI does without PCID. The kernel
/// flushes them all when protection changes on more than 33 pages on x86, or 512 on arm64.
pub struct Flusher(Region);

impl Flusher {
    pub fn new() -> io::Result<Self> {
        let pages = if cfg!(target_arch = "aarch64") {
            1024
        } else {
            64
        };
        let mut region = Region::with_page_size(pages * page_bytes(), false)?;
        region.touch();
        Ok(Self(region))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.toggle_protection()
    }
}

/// The least of what the host and each cgroup above this process have free.
fn free_bytes() -> u64 {
    let host = procfs::Meminfo::current().map_or(u64::MAX, |memory| {
        memory.mem_available.unwrap_or(memory.mem_free)
    });
    let versions = [
        ("/sys/fs/cgroup", "memory.max", "memory.current"),
        (
            "/sys/fs/cgroup/memory",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
        ),
    ];
    let mut free = host;
    for path in pid_files::cgroups(pid_files::PidView::detect().own_pid) {
        for (folder, (mount, limit, used)) in Path::new(&path)
            .ancestors()
            .flat_map(|folder| versions.map(|version| (folder, version)))
        {
            let read = |file: &str| {
                std::fs::read_to_string(format!("{mount}{}/{file}", folder.display()))
                    .ok()?
                    .trim()
                    .parse::<u64>()
                    .ok()
            };
            free = free.min(
                read(limit)
                    .zip(read(used))
                    .map_or(u64::MAX, |(limit, used)| limit.saturating_sub(used)),
            );
        }
    }
    free
}

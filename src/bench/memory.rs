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

pub const LINE_BYTES: usize = 64;
pub const SMALL_PAGE_BYTES: usize = 4096;

pub struct Reader {
    region: Region,
    len: usize,
    /// For a hot set, the offset to read in each page, shuffled so that prefetching can't help.
    order: Vec<usize>,
    cursor: usize,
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
        let mut order = Vec::with_capacity(hot_pages);
        for page in 0..hot_pages {
            let line = random.usize(..SMALL_PAGE_BYTES / LINE_BYTES);
            order.push(page * SMALL_PAGE_BYTES + line * LINE_BYTES);
        }
        random.shuffle(&mut order);
        Ok(Self {
            region,
            len,
            order,
            cursor: 0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn has_huge_pages(&self) -> bool {
        is_on_huge_pages(&self.region)
    }

    /// Makes so many one-byte reads, carrying on from the last.
    #[inline(never)]
    pub fn read(&mut self, reads: u32) {
        let memory = self.region.bytes();
        let is_hot = !self.order.is_empty();
        let places = if is_hot {
            self.order.len()
        } else {
            self.len / LINE_BYTES
        };
        let mut left = if places == 0 { 0 } else { reads as usize };
        let mut sum = 0u8;
        while left > 0 {
            let run = self.cursor..places.min(self.cursor + left);
            left -= run.len();
            self.cursor = run.end % places;
            if is_hot {
                for &offset in &self.order[run] {
                    sum ^= memory[offset];
                }
            } else {
                for line in run {
                    sum ^= memory[line * LINE_BYTES];
                }
            }
        }
        black_box(sum);
    }
}

pub fn is_on_huge_pages(region: &Region) -> bool {
    working_set::of_own_mapping(region.address())
        .is_ok_and(|mapping| mapping.data_huge_bytes >= region.bytes().len() as u64 * 9 / 10)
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
        // The flush spans from the first touched page to the last, and the fewer the faster.
        let memory = region.bytes_mut();
        memory[0] = 1;
        memory[memory.len() - 1] = 1;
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
        for folder in Path::new(&path).ancestors() {
            for (mount, limit, used) in versions {
                let folder = format!("{mount}{}", folder.display());
                if let Some((limit, used)) =
                    read_bytes(&folder, limit).zip(read_bytes(&folder, used))
                {
                    free = free.min(limit.saturating_sub(used));
                }
            }
        }
    }
    free
}

fn read_bytes(folder: &str, file: &str) -> Option<u64> {
    let text = std::fs::read_to_string(format!("{folder}/{file}")).ok()?;
    text.trim().parse().ok()
}

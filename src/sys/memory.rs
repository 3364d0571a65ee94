//! Anonymous memory with control over page size and protection.

use std::io;
use std::ptr::NonNull;

use super::checked;

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

pub fn page_bytes() -> usize {
    procfs::page_size() as usize
}

/// Makes large buffers go back to the kernel when freed. Left alone, glibc raises that threshold
/// after the first, and one fork storm then leaves the heap several times its need for good.
pub fn return_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter of the allocator, under the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

/// Zeroed memory, always readable.
pub struct Region {
    mapping: NonNull<libc::c_void>,
    mapped_bytes: usize,
    /// Where the usable part starts in the mapping.
    offset: usize,
    len: usize,
    writable: bool,
}

impl Region {
    /// A bare mapping, made with one syscall.
    pub fn plain(len: usize) -> io::Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice overlaps nothing.
        let address = unsafe { libc::mmap(std::ptr::null_mut(), len, protection, flags, -1, 0) };
        let mapping = NonNull::new(address)
            .filter(|_| address != libc::MAP_FAILED)
            .ok_or_else(io::Error::last_os_error)?;
        Ok(Self {
            mapping,
            mapped_bytes: len,
            offset: 0,
            len,
            writable: true,
        })
    }

    /// Aligned to a huge page, and asking the kernel for huge pages or for none. It may refuse.
    pub fn with_page_size(len: usize, huge: bool) -> io::Result<Self> {
        let len = len
            .max(1)
            .next_multiple_of(if huge { HUGE_PAGE_BYTES } else { page_bytes() });
        let mut region = Self::plain(len + HUGE_PAGE_BYTES)?;
        region.offset = region.address().next_multiple_of(HUGE_PAGE_BYTES) - region.address();
        region.len = len;
        // This fails on a kernel without huge pages; callers check smaps for what they got.
        let _ = region.advise(if huge {
            libc::MADV_HUGEPAGE
        } else {
            libc::MADV_NOHUGEPAGE
        });
        Ok(region)
    }

    fn start(&self) -> *mut u8 {
        self.mapping.as_ptr().cast::<u8>().wrapping_add(self.offset)
    }

    pub fn address(&self) -> usize {
        self.start() as usize
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped and readable for as long as `self` lives.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }

    /// Empty while the region is read-only.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped, writable if the length is not zero, and borrowed exclusively.
        unsafe {
            std::slice::from_raw_parts_mut(self.start(), if self.writable { self.len } else { 0 })
        }
    }

    /// Writes to every page, so that each is backed by memory of its own.
    pub fn touch(&mut self) {
        for byte in self.bytes_mut().iter_mut().step_by(page_bytes()) {
            *std::hint::black_box(byte) = 1;
        }
    }

    /// Gives the pages back, so that the next touch of each is a fault.
    pub fn discard(&mut self) -> io::Result<()> {
        self.advise(libc::MADV_DONTNEED)
    }

    fn advise(&mut self, advice: libc::c_int) -> io::Result<()> {
        // SAFETY: the range is ours and borrowed exclusively, so nobody sees its contents change.
        checked(unsafe { libc::madvise(self.start().cast(), self.len, advice) }).map(drop)
    }

    /// Switches between read-only and writable.
    pub fn toggle_protection(&mut self) -> io::Result<()> {
        let protection = if self.writable {
            libc::PROT_READ
        } else {
            libc::PROT_READ | libc::PROT_WRITE
        };
        // SAFETY: the range is ours and stays readable, and no mutable slice of it is alive.
        checked(unsafe { libc::mprotect(self.start().cast(), self.len, protection) })?;
        self.writable = !self.writable;
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `plain` made, and no slice of it outlives `self`.
        unsafe { libc::munmap(self.mapping.as_ptr(), self.mapped_bytes) };
    }
}

//! Opens a perf event's ring buffer, on old kernels too.
//!
//! The perf crate takes the ring's place and size from its control page, and divides by the size.
//! Kernels before 4.1 leave both at 0 and never read them, so there they are filled in here.

use std::io;
use std::os::fd::AsRawFd;

use perf_event::{Counter, Sampler};

use super::process::kernel_is_before;

/// Where `data_offset` lies in `struct perf_event_mmap_page`. `data_size` comes next.
const LAYOUT_AT: usize = 1040;

/// `bytes` is a power of two, and at least a page.
pub fn open(event: Counter, bytes: usize) -> io::Result<Sampler> {
    let ring = event.sampled(bytes)?;
    if kernel_is_before(4, 1) {
        set_layout(&ring, bytes, [procfs::page_size(), bytes as u64])?;
    }
    Ok(ring)
}

/// The crate keeps its mapping to itself, but a second one of the same size shows the same pages.
fn set_layout(ring: &Sampler, bytes: usize, offset_and_size: [u64; 2]) -> io::Result<()> {
    let len = procfs::page_size() as usize + bytes;
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let anywhere = std::ptr::null_mut();
    // SAFETY: the mapping is new and ours alone. The write is aligned, lies in its first page, and
    // is of fields that the kernel does not change and that nobody else is reading.
    unsafe {
        let page = libc::mmap(anywhere, len, access, libc::MAP_SHARED, ring.as_raw_fd(), 0);
        if page == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        page.byte_add(LAYOUT_AT)
            .cast::<[u64; 2]>()
            .write(offset_and_size);
        libc::munmap(page, len);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use perf_event::Builder;
    use perf_event::events::Software;

    use super::*;

    #[test]
    fn a_ring_whose_layout_an_old_kernel_left_at_zero_can_be_read() {
        const BYTES: usize = 64 << 10;
        let mut builder = Builder::new(Software::PAGE_FAULTS);
        let Ok(event) = builder.sample_period(1).enabled(true).build() else {
            assert!(std::env::var_os("KPTITOP_REQUIRE_ROOT").is_none());
            return eprintln!("SKIPPED: it needs perf events");
        };
        let mut ring = open(event, BYTES).unwrap();
        std::hint::black_box(vec![1_u8; 64 << 20]);
        set_layout(&ring, BYTES, [0, 0]).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| ring.next_record().is_some())).is_err());
        set_layout(&ring, BYTES, [procfs::page_size(), BYTES as u64]).unwrap();
        assert!(ring.next_record().unwrap().parse_record().is_ok());
    }
}

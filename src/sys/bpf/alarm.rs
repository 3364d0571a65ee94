//! A BPF ring buffer used only to wake its reader, whose descriptor is readable once it has rung.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_RINGBUF;

use super::map::create;
use crate::sys::memory::page_bytes;

/// One of the ring's two positions, each of which starts a page of its own.
struct Position(NonNull<AtomicUsize>);

impl Position {
    fn map(ring: &OwnedFd, page: usize, protection: libc::c_int) -> io::Result<Self> {
        let offset = (page * page_bytes()) as libc::off_t;
        let fd = ring.as_raw_fd();
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let address = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                page_bytes(),
                protection,
                libc::MAP_SHARED,
                fd,
                offset,
            )
        };
        let mapped = NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED);
        mapped.map(Self).ok_or_else(io::Error::last_os_error)
    }

    fn word(&self) -> &AtomicUsize {
        // SAFETY: the page is mapped while `self` lives, and the kernel accesses the word whole.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Position {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and no reference to it outlives `self`.
        unsafe { libc::munmap(self.0.as_ptr().cast(), page_bytes()) };
    }
}

pub struct Alarm {
    ring: OwnedFd,
    consumer: Position,
    producer: Position,
}

impl Alarm {
    /// Fails before Linux 5.8.
    pub fn create() -> io::Result<Self> {
        let ring = create::<(), ()>(BPF_MAP_TYPE_RINGBUF as u32, page_bytes() as u32)?;
        Ok(Self {
            consumer: Position::map(&ring, 0, libc::PROT_READ | libc::PROT_WRITE)?,
            producer: Position::map(&ring, 1, libc::PROT_READ)?,
            ring,
        })
    }

    pub fn silence(&self) {
        // Only a relaxed load is sound on a read-only page.
        let rung_up_to = self.producer.word().load(Ordering::Relaxed);
        self.consumer.word().store(rung_up_to, Ordering::Release);
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

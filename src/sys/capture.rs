//! What a capture needs of perf events, and the perf crate does not offer.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use perf_event::Sampler;

use super::checked;

/// Sends an event's records to the buffer of another event on the same CPU.
pub fn share_buffer(event: &impl AsRawFd, owner: RawFd) -> io::Result<()> {
    const PERF_EVENT_IOC_SET_OUTPUT: libc::Ioctl = 0x2405;
    let owner = libc::c_ulong::from(owner.cast_unsigned());
    // SAFETY: the request takes a descriptor by value, and touches no memory of ours.
    checked(unsafe { libc::ioctl(event.as_raw_fd(), PERF_EVENT_IOC_SET_OUTPUT, owner) }).map(drop)
}

/// Whether any buffer reached its watermark in that time.
pub fn wait_for_any<'a>(buffers: impl Iterator<Item = &'a Sampler>, longest: Duration) -> bool {
    let mut watched = Vec::new();
    for buffer in buffers {
        // SAFETY: the buffer owns the descriptor, and is borrowed for longer than this call.
        let descriptor = unsafe { BorrowedFd::borrow_raw(buffer.as_raw_fd()) };
        watched.push(PollFd::new(descriptor, PollFlags::POLLIN));
    }
    ppoll(&mut watched, Some(longest.into()), None).is_ok_and(|ready| ready > 0)
}

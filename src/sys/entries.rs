//! Kernel entries that the benchmark times, made directly so that no library can skip or cache them.

use std::io;
use std::sync::atomic::AtomicU32;

use super::checked;

/// The cheapest real syscall.
#[inline]
pub fn null_syscall() {
    // SAFETY: getppid takes no argument and can't fail.
    unsafe { libc::syscall(libc::SYS_getppid) };
}

/// Wakes a futex that nobody waits on.
pub fn futex_wake(word: &AtomicU32) -> io::Result<()> {
    // SAFETY: the word is valid and aligned, and a wake reads no further argument.
    checked(unsafe {
        libc::syscall(
            libc::SYS_futex,
            word.as_ptr(),
            libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG,
            1,
        )
    })
    .map(drop)
}

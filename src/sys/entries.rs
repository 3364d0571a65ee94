//! Kernel entries that the benchmark times, made directly so that no library can skip or cache them.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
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

/// A pair of local sockets, and room for a few empty datagrams to pass between them.
pub struct Datagrams {
    sender: UnixDatagram,
    receiver: UnixDatagram,
    headers: [libc::mmsghdr; Self::MOST],
}

impl Datagrams {
    pub const MOST: usize = 8;

    pub fn new() -> io::Result<Self> {
        let (sender, receiver) = UnixDatagram::pair()?;
        Ok(Self {
            sender,
            receiver,
            // SAFETY: all zeros is the header of an empty datagram, which points at nothing.
            headers: unsafe { std::mem::zeroed() },
        })
    }

    /// Sends so many in one syscall, and receives them in another.
    pub fn exchange(&mut self, count: usize) -> io::Result<()> {
        let count = count.min(Self::MOST) as libc::c_uint;
        let headers = self.headers.as_mut_ptr();
        let flags = libc::MSG_DONTWAIT;
        // SAFETY: there are at least `count` headers, and none points at a buffer.
        checked(unsafe { libc::sendmmsg(self.sender.as_raw_fd(), headers, count, flags as _) })?;
        let receiver = self.receiver.as_raw_fd();
        let no_timeout = std::ptr::null_mut();
        // SAFETY: as above; the kernel writes only to the headers.
        checked(unsafe { libc::recvmmsg(receiver, headers, count, flags as _, no_timeout) })?;
        Ok(())
    }
}

pub const CODE_PAGES: usize = 32;

// Code that runs once through many pages, with a few calls on each, as a real program's does between
// syscalls. It is written out so that no compiler or library can change what is timed. Each page is
// entered at another offset, or all would fight over one set of the instruction cache.
#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .text.kptitop_code_pages, \"ax\"",
    ".globl kptitop_code_pages",
    ".hidden kptitop_code_pages",
    ".balign 4096",
    "kptitop_code_pages:",
    ".set .Lpage, 0",
    ".rept {pages}",
    "  .balign 4096, 0xcc",
    "  .skip .Lpage * 128, 0xcc",
    "  2:",
    "  .rept 4",
    "    call 3f",
    "    jmp 4f",
    "    3: imul rax, rax, 3",
    "    add rax, rdi",
    "    ret",
    "    4:",
    "  .endr",
    "  jmp 2f",
    "  .set .Lpage, .Lpage + 1",
    ".endr",
    "2: ret",
    ".popsection",
    pages = const CODE_PAGES,
);

/// Runs through `CODE_PAGES` pages of code, on the one architecture that can lack PCID.
pub fn code_pages() -> Option<extern "C" fn()> {
    #[cfg(target_arch = "x86_64")]
    {
        // SAFETY: the code above changes only rax and the flags, which the C ABI allows.
        unsafe extern "C" {
            safe fn kptitop_code_pages();
        }
        Some(kptitop_code_pages)
    }
    #[cfg(not(target_arch = "x86_64"))]
    None
}

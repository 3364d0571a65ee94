//! Syscall numbers to names, and names to the kind of entry that they most resemble.

use std::borrow::Cow;

use super::entry::Entry;

/// The table that a syscall number belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Abi {
    X86_64,
    X86,
    Aarch64,
    Arm,
    /// The two families that /proc/PID/io counts: 0 is every kind of read, 1 of write.
    ProcIo,
    /// The call was counted, but not which one it was.
    Unknown,
}

impl Abi {
    /// The table of a 64-bit or a 32-bit process on the machine that kptitop runs on.
    pub fn of_this_machine(is_32_bit: bool) -> Self {
        match (cfg!(target_arch = "aarch64"), is_32_bit) {
            (true, false) => Self::Aarch64,
            (true, true) => Self::Arm,
            (false, false) => Self::X86_64,
            (false, true) => Self::X86,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SyscallId {
    pub abi: Abi,
    pub number: i32,
}

impl SyscallId {
    pub const ANY_READ: Self = Self {
        abi: Abi::ProcIo,
        number: 0,
    };
    pub const ANY_WRITE: Self = Self {
        abi: Abi::ProcIo,
        number: 1,
    };
    pub const UNKNOWN: Self = Self {
        abi: Abi::Unknown,
        number: 0,
    };

    /// The name, or `syscall_N` for a number that the table lacks.
    pub fn name(self) -> Cow<'static, str> {
        self.known_name().map_or_else(
            || Cow::Owned(format!("syscall_{}", self.number)),
            Cow::Borrowed,
        )
    }

    fn known_name(self) -> Option<&'static str> {
        let number = usize::try_from(self.number).ok()?;
        match self.abi {
            Abi::X86_64 => syscalls::x86_64::Sysno::new(number).map(|call| call.name()),
            Abi::X86 => syscalls::x86::Sysno::new(number).map(|call| call.name()),
            // The crate takes the generic table's name for 79; arm64 calls it this.
            Abi::Aarch64 if number == 79 => Some("newfstatat"),
            Abi::Aarch64 => syscalls::aarch64::Sysno::new(number).map(|call| call.name()),
            Abi::Arm => syscalls::arm::Sysno::new(number).map(|call| call.name()),
            Abi::ProcIo => Some(if number == 0 {
                "read-family"
            } else {
                "write-family"
            }),
            Abi::Unknown => Some("(unknown)"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SyscallCount {
    pub id: SyscallId,
    pub calls: u64,
}

/// Sorts by syscall and adds up repeats.
pub fn combine_calls(counts: &mut Vec<SyscallCount>) {
    counts.sort_unstable_by_key(|count| count.id);
    counts.dedup_by(|repeat, first| {
        let same = repeat.id == first.id;
        if same {
            first.calls = first.calls.saturating_add(repeat.calls);
        }
        same
    });
    counts.retain(|count| count.calls > 0);
}

pub fn sum_calls(counts: &[SyscallCount]) -> u64 {
    counts
        .iter()
        .fold(0, |sum, count| count.calls.saturating_add(sum))
}

/// The kind of entry whose price stands for this syscall. `uses_sockets` says that its caller waits
/// on or talks to sockets, whose plain reads and writes go much deeper into the kernel than a file's.
pub fn entry_for(name: &str, uses_sockets: bool) -> Entry {
    match name {
        "read" | "write" | "readv" | "writev" if uses_sockets => Entry::Socket,
        "read" | "readv" | "pread64" | "preadv" | "preadv2" | "read-family" => Entry::Read,
        "write" | "writev" | "pwrite64" | "pwritev" | "pwritev2" | "write-family" => Entry::Write,
        "splice" | "tee" | "vmsplice" | "ioctl" | "fcntl" | "fcntl64" | "flock" | "fstat"
        | "fstat64" => Entry::Pipe,
        "close" | "open" | "openat" | "openat2" | "creat" => Entry::Open,
        "futex" | "futex_time64" | "futex_waitv" | "sched_yield" => Entry::Futex,
        "poll" | "ppoll" | "select" | "pselect6" | "nanosleep" | "clock_nanosleep" => Entry::Epoll,
        "mmap" | "mmap2" | "munmap" | "mprotect" | "madvise" | "mremap" | "brk" => Entry::Mmap,
        "clone" | "clone3" | "fork" | "vfork" | "execve" | "exit" | "exit_group" | "wait4" => {
            Entry::Socket
        }
        "lseek" | "_llseek" | "time" | "gettimeofday" | "clock_gettime" | "umask" | "dup"
        | "dup2" => Entry::Null,
        "getdents" | "getdents64" | "getrandom" => Entry::Read,
        _ if name.contains("xattr") => Entry::Stat,
        _ if is_socket_call(name) => Entry::Socket,
        _ if name.starts_with("epoll_") => Entry::Epoll,
        _ if ["get", "set", "rt_sig", "syscall_", "(unknown"]
            .iter()
            .any(|start| name.starts_with(start)) =>
        {
            Entry::Null
        }
        // What is left mostly looks up a path or an object, as stat does.
        _ => Entry::Stat,
    }
}

fn is_socket_call(name: &str) -> bool {
    ["send", "recv", "accept", "connect", "socket", "shutdown"]
        .iter()
        .any(|start| name.starts_with(start))
}

/// Whether making this call suggests that a process's reads and writes go to sockets.
pub fn suggests_sockets(name: &str) -> bool {
    is_socket_call(name) || name.starts_with("epoll_")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_abi_has_its_own_table() {
        let names = [Abi::X86_64, Abi::X86, Abi::Aarch64, Abi::Arm]
            .map(|abi| SyscallId { abi, number: 64 }.name());
        assert_eq!(names, ["semget", "getppid", "write", "getppid"]);
    }

    #[test]
    fn only_a_getter_that_looks_nothing_up_is_priced_as_a_null_call() {
        let kinds = ["getpid", "getxattr", "setxattr"].map(|name| entry_for(name, false));
        assert_eq!(kinds, [Entry::Null, Entry::Stat, Entry::Stat]);
    }

    #[test]
    fn a_number_outside_the_table_is_shown_as_it_is() {
        let names = [-1, 9999, i32::MIN].map(|number| {
            SyscallId {
                abi: Abi::X86_64,
                number,
            }
            .name()
        });
        assert_eq!(names, ["syscall_-1", "syscall_9999", "syscall_-2147483648"]);
    }
}

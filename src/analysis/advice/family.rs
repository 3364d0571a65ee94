//! Syscalls that have one cure between them.

use crate::model::entry::Entry;
use crate::model::syscall::entry_for;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family<'a> {
    Files,
    Sockets,
    Futex,
    Clock,
    Polls,
    Sleeps,
    Other(&'a str),
}

impl<'a> Family<'a> {
    pub fn of(name: &'a str, uses_sockets: bool) -> Self {
        let bare = name.strip_prefix('p').unwrap_or(name);
        let starts = ["read", "write", "send", "recv"];
        let is_transfer = starts.iter().any(|start| bare.starts_with(start))
            && !matches!(name, "readlink" | "readlinkat" | "readahead");
        match name {
            _ if is_transfer && entry_for(name, uses_sockets) == Entry::Socket => Self::Sockets,
            _ if is_transfer => Self::Files,
            _ if name.starts_with("futex") => Self::Futex,
            "clock_gettime" | "clock_gettime64" | "gettimeofday" | "time" => Self::Clock,
            "poll" | "ppoll" | "select" | "pselect6" => Self::Polls,
            "epoll_wait" | "epoll_pwait" | "epoll_pwait2" => Self::Polls,
            "nanosleep" | "clock_nanosleep" | "clock_nanosleep_time64" => Self::Sleeps,
            _ => Self::Other(name),
        }
    }
}

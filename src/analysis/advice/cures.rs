//! Each known cause of many syscalls, and what to do about it. Counts and stacks both lead here.

use crate::model::host::Host;

/// Clock sources that the vDSO can't read, or on some hosts can't.
const SLOW_CLOCK_SOURCES: [&str; 6] = [
    "hpet",
    "acpi_pm",
    "xen",
    "jiffies",
    "refined-jiffies",
    "pit",
];
const CLOSE_RANGE_SINCE: (u32, u32) = (5, 9);
/// io_uring came in 5.1, and its plain sends and receives in this.
const IO_URING_SINCE: (u32, u32) = (5, 6);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    SmallTransfers,
    SmallMessages,
    SmallDeviceTransfers,
    Contention,
    Polling,
    /// The counts look like polling, and only the calls' results can tell.
    MaybePolling,
    Yielding,
    ShortSleeps,
    ClosingEverything,
    SlowClockSource,
    CpuClock,
    MissingFile,
    Failing,
    TimeZoneFile,
    CgroupFile,
    NameFiles,
    RandomDevice,
    Frequent,
}

pub fn slow_clock_source(host: &Host) -> Option<&str> {
    let source = host.clocksource.as_deref();
    source.filter(|source| SLOW_CLOCK_SOURCES.contains(source))
}

/// An unknown kernel is not taken to have anything.
pub fn kernel_has(host: &Host, since: (u32, u32)) -> bool {
    host.kernel_version()
        .is_some_and(|version| version >= since)
}

impl Cause {
    pub fn id(self) -> &'static str {
        match self {
            Self::SmallTransfers => "larger_io",
            Self::SmallMessages => "batching",
            Self::SmallDeviceTransfers => "small_io_in_guest",
            Self::Contention => "futex_contention",
            Self::Polling | Self::MaybePolling | Self::Yielding => "busy_waiting",
            Self::ShortSleeps => "short_sleeps",
            Self::ClosingEverything => "close_range",
            Self::SlowClockSource => "clock_source",
            Self::CpuClock => "cpu_clock",
            Self::MissingFile => "missing_file",
            Self::Failing => "failing_call",
            Self::TimeZoneFile => "time_zone_file",
            Self::CgroupFile => "cgroup_file",
            Self::NameFiles => "name_lookups",
            Self::RandomDevice => "random_device",
            Self::Frequent => "dominant_syscall",
        }
    }

    /// The share of the calls that the cure is taken to remove.
    pub fn removable_share(self) -> f64 {
        match self {
            Self::SmallTransfers => 0.75,
            Self::SmallDeviceTransfers => 0.375,
            Self::SmallMessages | Self::Contention | Self::MaybePolling => 0.5,
            Self::CpuClock | Self::Failing | Self::Frequent => 0.5,
            Self::SlowClockSource | Self::ClosingEverything | Self::TimeZoneFile => 1.0,
            Self::Polling | Self::Yielding | Self::ShortSleeps | Self::MissingFile => 0.9,
            Self::CgroupFile | Self::NameFiles | Self::RandomDevice => 0.9,
        }
    }

    /// `who` is a program or one of its functions, and `what` the file or else the syscall.
    pub fn headline(self, host: &Host, who: &str, syscall: &str, what: &str) -> String {
        match self {
            Self::SmallTransfers => format!("Use larger reads and writes in {who}"),
            Self::SmallMessages => format!("Batch the network calls of {who}"),
            Self::SmallDeviceTransfers => {
                format!("Make fewer, larger transfers from {who} in this guest")
            }
            Self::Contention => format!("Ease lock contention in {who}"),
            Self::Polling | Self::Yielding => format!("Have {who} block, not spin on {syscall}"),
            Self::MaybePolling => format!("See if {who} spins on {syscall}"),
            Self::ShortSleeps => format!("Have {who} sleep longer, or block"),
            Self::ClosingEverything => format!("Stop {who} closing every descriptor in turn"),
            Self::SlowClockSource => {
                let source = slow_clock_source(host).unwrap_or_default();
                format!("Change the clock source from {source}")
            }
            Self::CpuClock => format!("Have {who} read its clock less often"),
            Self::MissingFile => format!("Stop {who} looking for {what}"),
            Self::Failing => format!("Find out why {syscall} fails in {who}"),
            Self::TimeZoneFile => format!("Set TZ for {who}"),
            Self::CgroupFile => format!("Stop {who} rereading its cgroup's files"),
            Self::NameFiles => format!("Cache the name lookups of {who}"),
            Self::RandomDevice => format!("Fetch random bytes in bulk in {who}"),
            Self::Frequent => format!("Cut the {syscall} calls of {who}"),
        }
    }

    pub fn cure(self, host: &Host) -> &'static str {
        match self {
            Self::SmallTransfers => "Buffer them, or use readv and writev.",
            Self::SmallMessages if kernel_has(host, IO_URING_SINCE) => {
                "Pipeline requests, or use sendmmsg, recvmmsg or, where it is allowed, io_uring."
            }
            Self::SmallMessages => "Pipeline requests, or use sendmmsg and recvmmsg.",
            Self::SmallDeviceTransfers => {
                "In a guest, each one that reaches the device can also exit to the hypervisor. \
                 SR-IOV or passthrough avoids the exits."
            }
            Self::Contention => {
                "A futex call means that a thread waits or is woken. Use fewer threads or finer locks."
            }
            Self::Polling => {
                "That is polling. Block until there is work: in poll or epoll_wait with a timeout, \
                 or in a blocking call."
            }
            Self::MaybePolling => {
                "It never sleeps and does little else, which looks like polling. If the calls find \
                 nothing, block in poll or epoll_wait until there is work."
            }
            Self::Yielding => {
                "Yielding in a loop is spinning. Block on a condition variable or a futex, or wait longer."
            }
            Self::ShortSleeps => "Wait longer each time, or block on the event that it waits for.",
            Self::ClosingEverything if kernel_has(host, CLOSE_RANGE_SINCE) => {
                "That is a loop up to the descriptor limit. Use close_range, or lower the limit \
                 (ulimit -n, or LimitNOFILE in the service's unit)."
            }
            Self::ClosingEverything => {
                "That is a loop up to the descriptor limit. Lower the limit (ulimit -n, or \
                 LimitNOFILE in the service's unit), or close only what /proc/self/fd lists."
            }
            Self::SlowClockSource => {
                "This clock source can defeat the vDSO. See if tsc is in \
                 /sys/devices/system/clocksource/clocksource0/available_clocksource. A CPU-time \
                 clock enters the kernel with any source."
            }
            Self::CpuClock => {
                "A CPU-time clock always enters the kernel. Read it less often, or use \
                 CLOCK_MONOTONIC, which the vDSO normally serves."
            }
            Self::MissingFile => {
                "Remember that it is missing and look again on a timer or a signal, or watch its \
                 folder with inotify."
            }
            Self::Failing => "Mend the cause, or wait before trying again.",
            Self::TimeZoneFile => {
                "With TZ unset, glibc checks that file at each localtime or mktime. Start the \
                 program with TZ=:/etc/localtime."
            }
            Self::CgroupFile => {
                "Runtimes read these to count CPUs or memory, as Java's availableProcessors and \
                 Rust's available_parallelism do. Ask once and keep the answer."
            }
            Self::NameFiles => {
                "Each lookup of a host or a user reads these again. Keep the answers, or reuse connections."
            }
            Self::RandomDevice => "Read a block at a time, or seed a generator in the process.",
            Self::Frequent => "See which code makes them, and whether it needs to so often.",
        }
    }
}

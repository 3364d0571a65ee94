//! Clocks, children, the kernel log and the time zone.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{SigHandler, Signal, signal};
use nix::time::{ClockId, clock_gettime};

use super::checked;

fn read_clock(clock: ClockId) -> Option<Duration> {
    clock_gettime(clock).ok().map(Duration::from)
}

/// The clock that BPF programs read.
pub fn monotonic_time() -> Duration {
    read_clock(ClockId::CLOCK_MONOTONIC).unwrap_or_default()
}

pub fn thread_cpu_time() -> Duration {
    read_clock(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap_or_default()
}

/// The CPU time of all of a process's threads, in one syscall. `None` if there is no such process.
pub fn process_cpu_time(pid: u32) -> Option<Duration> {
    // This is how clock_getcpuclockid numbers the clock; calling it would double the syscalls.
    const SCHEDULER_CLOCK: i32 = 2;
    read_clock(ClockId::from_raw(
        (!(pid as i32)).wrapping_shl(3) | SCHEDULER_CLOCK,
    ))
}

/// Has the kernel kill the child when the calling thread ends, even by `kill -9`.
pub fn die_with_parent(command: &mut Command) -> &mut Command {
    let parent = nix::unistd::getpid();
    let arrange = move || {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The parent may have ended before that took effect.
        if nix::unistd::getppid() == parent {
            Ok(())
        } else {
            Err(io::Error::from_raw_os_error(libc::ESRCH))
        }
    };
    // SAFETY: between fork and exec it makes two syscalls, and takes no lock and no memory.
    unsafe { command.pre_exec(arrange) }
}

/// Gives the child the limit on open files that this process has now, whatever it has by then.
pub fn keep_descriptor_limit(command: &mut Command) -> io::Result<()> {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // SAFETY: between fork and exec it makes one syscall, and takes no lock and no memory.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?)) };
    Ok(())
}

/// Reaps the children that have ended, but not `command`. Returns whether that one has ended.
pub fn reap_orphans_until(command: u32) -> bool {
    const PEEK: libc::c_int = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    loop {
        // SAFETY: zero is a valid `siginfo_t`, which the call fills in if a child has ended.
        let pid = unsafe {
            let mut ended: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_ALL, 0, &mut ended, PEEK);
            ended.si_pid()
        };
        if pid == 0 || pid as u32 == command {
            return pid != 0;
        }
        // SAFETY: with no address for it, the status is thrown away.
        unsafe { libc::waitpid(pid, std::ptr::null_mut(), libc::WNOHANG) };
    }
}

/// Makes a write past the file-size limit an error to report, and not a silent death.
pub fn survive_file_size_limit() {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing. Unlike SIG_IGN it is not passed on through exec.
    let _ = unsafe { signal(Signal::SIGXFSZ, SigHandler::Handler(ignore)) };
}

pub fn kernel_log() -> io::Result<String> {
    const READ_ALL: libc::c_int = 3;
    const SIZE_BUFFER: libc::c_int = 10;
    // SAFETY: this action ignores the buffer.
    let size = checked(unsafe { libc::klogctl(SIZE_BUFFER, std::ptr::null_mut(), 0) })?;
    // The text, with its timestamps, is longer than the kernel's own store of it.
    let mut text = vec![0u8; (size as usize).saturating_mul(2).min(16 << 20)];
    // SAFETY: the buffer has the length given.
    let len = checked(unsafe {
        libc::klogctl(
            READ_ALL,
            text.as_mut_ptr().cast(),
            text.len() as libc::c_int,
        )
    })?;
    text.truncate(len as usize);
    Ok(String::from_utf8_lossy(&text).into_owned())
}

/// Seconds that local time is ahead of UTC at the given time.
pub fn utc_offset_s(unix_ms: u64) -> i64 {
    let time = (unix_ms / 1000) as libc::time_t;
    // SAFETY: zero is a valid `tm`, both pointers are valid, and nothing here changes the environment.
    unsafe {
        let mut local: libc::tm = std::mem::zeroed();
        libc::localtime_r(&time, &mut local);
        local.tm_gmtoff
    }
}

pub fn unix_ms_now() -> u64 {
    std::time::SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_millis() as u64
}

pub fn kernel_is_before(major: u8, minor: u8) -> bool {
    procfs::KernelVersion::current().is_ok_and(|it| (it.major, it.minor) < (major, minor))
}

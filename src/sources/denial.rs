//! Why the kernel refused a source, and what would change its mind. One errno has many causes.

use std::{fs, io};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::model::status::Problem;

const CAP_SYS_ADMIN: u64 = 1 << 21;
const CAP_PERFMON: u64 = 1 << 38;
const CAP_BPF: u64 = 1 << 39;

#[derive(Clone, Copy, PartialEq)]
pub enum Facility {
    Bpf,
    PerfCounters,
    /// Samples of a tracepoint's fields, which need more trust than counts.
    PerfTracepoint,
}

/// What bears on this process's rights.
#[derive(Default)]
struct Rights {
    is_root: bool,
    capabilities: u64,
    in_user_namespace: bool,
    has_seccomp_filter: bool,
    paranoid: Option<i32>,
    locked_down: bool,
    descriptor_limit: u64,
}

impl Rights {
    fn read() -> Self {
        let read =
            |path: &str| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        let status = read("/proc/self/status");
        let field = |name: &str| {
            status
                .lines()
                .find_map(|line| Some(line.strip_prefix(name)?.trim()))
        };
        Self {
            is_root: nix::unistd::geteuid().is_root(),
            capabilities: field("CapEff:")
                .and_then(|bits| u64::from_str_radix(bits, 16).ok())
                .unwrap_or(0),
            in_user_namespace: read("/proc/self/uid_map")
                .split_whitespace()
                .nth(2)
                .is_some_and(|ids| ids != "4294967295"),
            has_seccomp_filter: field("Seccomp:") == Some("2"),
            paranoid: read("/proc/sys/kernel/perf_event_paranoid")
                .trim()
                .parse()
                .ok(),
            locked_down: is_locked_down(),
            descriptor_limit: getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft),
        }
    }

    fn has(&self, wanted: u64) -> bool {
        self.capabilities & wanted == wanted || self.capabilities & CAP_SYS_ADMIN != 0
    }

    /// What is missing, if privilege is the cause.
    fn shortfall(&self, facility: Facility) -> Option<Problem> {
        let become_root = if self.is_root {
            "give the container or service"
        } else {
            "run with sudo, or with"
        };
        if facility == Facility::Bpf {
            let cure = format!("{become_root} CAP_BPF and CAP_PERFMON");
            return (!self.has(CAP_BPF | CAP_PERFMON))
                .then(|| Problem::new("BPF tracing needs privilege", cure));
        }
        let (level, needed) = (
            self.paranoid?,
            if facility == Facility::PerfTracepoint {
                -1
            } else {
                0
            },
        );
        // Debian's level 3 and Ubuntu's 4 ignore CAP_PERFMON.
        let (capability, name) = if level > 2 {
            (CAP_SYS_ADMIN, "CAP_SYS_ADMIN")
        } else {
            (CAP_PERFMON, "CAP_PERFMON")
        };
        (level > needed && !self.has(capability)).then(|| {
            let cure =
                format!("{become_root} {name}, or run: sysctl kernel.perf_event_paranoid={needed}");
            Problem::new(
                format!(
                    "kernel.perf_event_paranoid is {level}, and this needs {needed} or privilege"
                ),
                cure,
            )
        })
    }

    fn explain(&self, facility: Facility, error: &io::Error) -> Problem {
        let call = if facility == Facility::Bpf {
            "bpf"
        } else {
            "perf_event_open"
        };
        let filtered = || {
            let cure = format!(
                "allow {call} in the container's or service's seccomp profile, or run outside it"
            );
            Problem::new(format!("a seccomp filter refuses {call}"), cure)
        };
        match error.raw_os_error().unwrap_or(0) {
            libc::EMFILE => Problem::new(
                format!(
                    "the limit of {} open files is too low",
                    self.descriptor_limit
                ),
                "raise it first: ulimit -n 65536",
            ),
            libc::ENOSYS if self.has_seccomp_filter => filtered(),
            libc::ENOSYS => Problem::incurable(format!("this kernel was built without {call}")),
            libc::EPERM | libc::EACCES if self.in_user_namespace => Problem::new(
                "privilege in a user namespace does not reach the kernel's tracing",
                "run as root on the host",
            ),
            libc::EPERM | libc::EACCES => self.shortfall(facility).unwrap_or_else(|| match self {
                Self {
                    has_seccomp_filter: true,
                    ..
                } => filtered(),
                Self {
                    locked_down: true, ..
                } => lockdown_problem(),
                _ => Problem::new(
                    format!("a security module or the locked-memory limit refuses {call}"),
                    "look in the audit log, and at ulimit -l",
                ),
            }),
            libc::EINVAL if facility == Facility::Bpf => Problem::new(
                "this kernel has no BPF on raw tracepoints, which came in 4.17",
                "use --source perf",
            ),
            _ => Problem::incurable(format!("{call} failed: {error}")),
        }
    }
}

pub fn is_locked_down() -> bool {
    match fs::read_to_string("/sys/kernel/security/lockdown") {
        Ok(modes) => modes.contains("[confidentiality]"),
        Err(_) => fs::read_to_string("/proc/cmdline")
            .is_ok_and(|options| options.contains("lockdown=confidentiality")),
    }
}

pub fn lockdown_problem() -> Problem {
    Problem::new(
        "kernel lockdown (confidentiality) forbids it",
        "boot with lockdown=integrity",
    )
}

pub fn explain(facility: Facility, error: &io::Error) -> Problem {
    Rights::read().explain(facility, error)
}

/// A descriptor per event per CPU soon passes 1,024, and kernels before 5.11 count BPF maps as
/// locked memory. These limits are this process's own.
pub fn raise_limits() {
    let _ = setrlimit(
        Resource::RLIMIT_MEMLOCK,
        libc::RLIM_INFINITY,
        libc::RLIM_INFINITY,
    );
    for resource in [Resource::RLIMIT_NOFILE, Resource::RLIMIT_MEMLOCK] {
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
    }
}

/// Fails if there are too few descriptors for even the event loop and /proc.
pub fn ensure_spare_descriptors() -> Result<(), Problem> {
    let open_some = || {
        (0..12)
            .map(|_| fs::File::open("/"))
            .collect::<io::Result<Vec<_>>>()
            .map(drop)
    };
    let opened = open_some().or_else(|_| {
        raise_limits();
        open_some()
    });
    opened.map_err(|error| explain(Facility::PerfCounters, &error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn why(rights: Rights, facility: Facility, errno: i32) -> String {
        rights
            .explain(facility, &io::Error::from_raw_os_error(errno))
            .to_string()
    }

    #[test]
    fn one_errno_is_traced_to_its_cause() {
        let root = || Rights {
            is_root: true,
            capabilities: u64::MAX,
            paranoid: Some(2),
            ..Rights::default()
        };
        assert!(why(Rights::default(), Facility::Bpf, libc::EPERM).contains("sudo"));
        assert!(
            why(
                Rights {
                    has_seccomp_filter: true,
                    ..root()
                },
                Facility::Bpf,
                libc::EPERM
            )
            .contains("seccomp")
        );
        assert!(
            why(
                Rights {
                    locked_down: true,
                    ..root()
                },
                Facility::Bpf,
                libc::EPERM
            )
            .contains("lockdown")
        );
        assert!(
            why(
                Rights {
                    in_user_namespace: true,
                    ..root()
                },
                Facility::Bpf,
                libc::EPERM
            )
            .contains("user namespace")
        );
        assert!(why(root(), Facility::PerfCounters, libc::EMFILE).contains("ulimit -n"));
        let perfmon = Rights {
            capabilities: CAP_PERFMON,
            paranoid: Some(3),
            ..Rights::default()
        };
        assert!(why(perfmon, Facility::PerfCounters, libc::EACCES).contains("CAP_SYS_ADMIN"));
    }
}

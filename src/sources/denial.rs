//! Why the kernel refused a source. One errno has many causes.

use std::{fs, io};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::model::reason::{Facility, Paranoid, Privilege, Reason};
use crate::sys::process::kernel_is_before;

const CAP_SYS_ADMIN: u64 = 1 << 21;
const CAP_PERFMON: u64 = 1 << 38;
const CAP_BPF: u64 = 1 << 39;
/// The host's own user namespace maps this many ids.
const ALL_USER_IDS: &str = "4294967295";
/// What the event loop and the reads of /proc need.
const SPARE_DESCRIPTORS: usize = 12;

/// What bears on this process's rights.
#[derive(Default)]
struct Rights {
    is_root: bool,
    capabilities: u64,
    lacks_cap_bpf: bool,
    predates_perf_cloexec: bool,
    in_user_namespace: bool,
    has_seccomp_filter: bool,
    paranoid: Option<i32>,
    locked_down: bool,
    descriptor_limit: u64,
}

fn read_or_empty(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim())
}

impl Rights {
    fn read() -> Self {
        let status = read_or_empty("/proc/self/status");
        let uid_map = read_or_empty("/proc/self/uid_map");
        let paranoid = read_or_empty("/proc/sys/kernel/perf_event_paranoid");
        // Red Hat 8 has the newer capabilities on an older kernel, so the version can't tell.
        let last_capability = read_or_empty("/proc/sys/kernel/cap_last_cap")
            .trim()
            .parse();
        let mapped_ids = uid_map.split_whitespace().nth(2);
        Self {
            is_root: nix::unistd::geteuid().is_root(),
            capabilities: field(&status, "CapEff:")
                .and_then(|bits| u64::from_str_radix(bits, 16).ok())
                .unwrap_or(0),
            lacks_cap_bpf: last_capability.is_ok_and(|last: u32| last < CAP_BPF.ilog2()),
            predates_perf_cloexec: kernel_is_before(3, 14),
            in_user_namespace: mapped_ids.is_some_and(|ids| ids != ALL_USER_IDS),
            has_seccomp_filter: field(&status, "Seccomp:") == Some("2"),
            paranoid: paranoid.trim().parse().ok(),
            locked_down: is_locked_down(),
            descriptor_limit: getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft),
        }
    }

    fn has(&self, wanted: u64) -> bool {
        self.capabilities & wanted == wanted || self.capabilities & CAP_SYS_ADMIN != 0
    }

    fn missing_privilege(&self, facility: Facility) -> Option<Privilege> {
        let is_root = self.is_root;
        let needed = match facility {
            Facility::Bpf if self.has(CAP_BPF | CAP_PERFMON) => return None,
            Facility::Bpf => {
                return Some(Privilege {
                    is_root,
                    is_old_kernel: self.lacks_cap_bpf,
                    paranoid: None,
                });
            }
            Facility::PerfCounters => 0,
            Facility::PerfTracepoint => -1,
        };
        let paranoid = Paranoid {
            level: self.paranoid?,
            needed,
        };
        let capability = if paranoid.needs_sys_admin() {
            CAP_SYS_ADMIN
        } else {
            CAP_PERFMON
        };
        let is_allowed = paranoid.level <= needed || self.has(capability);
        (!is_allowed).then_some(Privilege {
            is_root,
            is_old_kernel: self.lacks_cap_bpf,
            paranoid: Some(paranoid),
        })
    }

    fn explain_refusal(&self, facility: Facility) -> Reason {
        if self.in_user_namespace {
            Reason::UserNamespace
        } else if let Some(privilege) = self.missing_privilege(facility) {
            Reason::NeedsPrivilege(privilege)
        } else if self.has_seccomp_filter {
            Reason::Seccomp(facility)
        } else if self.locked_down {
            Reason::Lockdown
        } else {
            Reason::SecurityModule(facility)
        }
    }

    fn explain(&self, facility: Facility, errno: i32) -> Reason {
        match errno {
            libc::EMFILE => Reason::TooFewDescriptors {
                limit: self.descriptor_limit,
            },
            libc::ENOSYS if self.has_seccomp_filter => Reason::Seccomp(facility),
            libc::ENOSYS => Reason::NotInKernel(facility),
            libc::EPERM | libc::EACCES => self.explain_refusal(facility),
            libc::EINVAL if facility == Facility::Bpf => Reason::NoRawTracepoints,
            libc::EINVAL if self.predates_perf_cloexec => Reason::PerfTooOld,
            _ => Reason::CallFailed(facility, errno),
        }
    }
}

pub fn is_locked_down() -> bool {
    match fs::read_to_string("/sys/kernel/security/lockdown") {
        Ok(modes) => modes.contains("[confidentiality]"),
        Err(_) => read_or_empty("/proc/cmdline").contains("lockdown=confidentiality"),
    }
}

pub fn explain(facility: Facility, error: &io::Error) -> Reason {
    Rights::read().explain(facility, error.raw_os_error().unwrap_or(libc::EIO))
}

/// A descriptor per event per CPU soon passes 1,024, and kernels before 5.11 count BPF maps as
/// locked memory. These limits are this process's own. One that stays low is named by `explain`.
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

/// Holds descriptors, which are free again once the result is dropped.
pub fn reserve_descriptors(count: usize) -> io::Result<Vec<fs::File>> {
    (0..count).map(|_| fs::File::open("/")).collect()
}

/// Fails if there are too few descriptors for even the event loop and /proc.
pub fn ensure_spare_descriptors() -> Result<(), Reason> {
    if reserve_descriptors(SPARE_DESCRIPTORS).is_ok() {
        return Ok(());
    }
    raise_limits();
    match reserve_descriptors(SPARE_DESCRIPTORS) {
        Ok(_) => Ok(()),
        Err(error) => Err(explain(Facility::PerfCounters, &error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn root() -> Rights {
        Rights {
            is_root: true,
            capabilities: u64::MAX,
            paranoid: Some(2),
            ..Rights::default()
        }
    }

    #[test]
    fn one_errno_is_traced_to_its_cause() {
        assert!(
            Rights::default()
                .explain(Facility::Bpf, libc::EPERM)
                .is_cured_by_sudo()
        );
        for (rights, reason) in [
            (
                Rights {
                    has_seccomp_filter: true,
                    ..root()
                },
                Reason::Seccomp(Facility::Bpf),
            ),
            (
                Rights {
                    locked_down: true,
                    ..root()
                },
                Reason::Lockdown,
            ),
            (
                Rights {
                    in_user_namespace: true,
                    ..root()
                },
                Reason::UserNamespace,
            ),
            (root(), Reason::SecurityModule(Facility::Bpf)),
        ] {
            assert_eq!(rights.explain(Facility::Bpf, libc::EPERM), reason);
        }
    }

    #[test]
    fn an_old_kernel_is_told_of_both_sources_and_of_capabilities_that_it_has() {
        let old = Rights {
            lacks_cap_bpf: true,
            paranoid: Some(2),
            ..Rights::default()
        };
        let perf = old.explain(Facility::PerfTracepoint, libc::EACCES);
        let words = Reason::neither_source(Reason::NoRawTracepoints, perf).to_string();
        assert!(
            words.contains("4.17") && words.contains("CAP_SYS_ADMIN"),
            "{words}"
        );
        assert!(!words.contains("--source perf") && !words.contains("CAP_PERFMON"));
        let bpf = old.explain(Facility::Bpf, libc::EPERM).to_string();
        assert!(!bpf.contains("CAP_BPF"), "{bpf}");
    }

    #[test]
    fn the_cure_names_the_limit_or_the_capability() {
        let few_files = root().explain(Facility::PerfCounters, libc::EMFILE);
        assert!(few_files.to_string().contains("ulimit -n"));
        let perfmon = Rights {
            capabilities: CAP_PERFMON,
            paranoid: Some(3),
            ..Rights::default()
        };
        let refused = perfmon.explain(Facility::PerfCounters, libc::EACCES);
        assert!(refused.to_string().contains("CAP_SYS_ADMIN"));
    }
}

//! Whether KPTI is on, and the evidence. Boot options explain a state but never decide it.

use super::Root;
use super::cpuinfo::CpuInfo;
use crate::model::host::KptiState::{self, Off, On, Unknown};
use crate::model::host::{Arch, Host};

/// The lines of Red Hat's backports, which its own detection script looks for.
const RED_HAT_LOG: [(&str, KptiState); 3] = [
    ("x86/pti: Xen PV detected, disabling", Off),
    ("x86/pti: Unmapping kernel while in userspace", On),
    ("x86/pti: Kernel page table isolation enabled", On),
];

pub fn detect(root: &Root, cpuinfo: &CpuInfo, host: &Host) -> (KptiState, String) {
    let sysfs = host.mitigations.get("meltdown").map(String::as_str);
    if let Some(arch) = &host.other_arch {
        let instead = sysfs.map_or(String::new(), |status| {
            format!("; of Meltdown, sysfs says \"{status}\"")
        });
        return (Off, format!("{arch} has no KPTI{instead}"));
    }
    let (state, mut evidence) = match host.arch {
        _ if host.is_gvisor() => (
            Unknown,
            "gVisor hides the real kernel; run kptitop on the host, outside the sandbox".into(),
        ),
        Arch::Aarch64 => on_arm64(root, sysfs),
        _ => on_x86(root, cpuinfo, host, sysfs),
    };
    let explains = |option: &&String| {
        option.contains("pti") || *option == "nokaiser" || *option == "mitigations=off"
    };
    let options: Vec<&str> = host
        .boot_options
        .iter()
        .filter(explains)
        .map(String::as_str)
        .collect();
    if !options.is_empty() {
        evidence += &format!("; booted with {}", options.join(" "));
    }
    (state, evidence)
}

fn on_x86(root: &Root, cpuinfo: &CpuInfo, host: &Host, sysfs: Option<&str>) -> (KptiState, String) {
    match root.line("sys/kernel/debug/x86/pti_enabled").as_deref() {
        Some("0") => return (Off, "debugfs x86/pti_enabled is 0".into()),
        Some("1") => return (On, "debugfs x86/pti_enabled is 1".into()),
        _ => {}
    }
    let sysfs_says = sysfs.map_or(String::new(), |status| format!("sysfs says \"{status}\""));
    if let Some(flag) = ["pti", "kaiser"]
        .into_iter()
        .find(|flag| cpuinfo.has_flag(flag))
    {
        let also = if sysfs.is_some() {
            format!(", and {sysfs_says}")
        } else {
            String::new()
        };
        return (On, format!("cpuinfo has the {flag} flag{also}"));
    }
    match sysfs {
        Some(status) if status.contains("PTI") => return (On, sysfs_says),
        Some(status) if status.starts_with("Vulnerable") || status.contains("XEN PV") => {
            return (Off, sysfs_says);
        }
        // Alone, "Not affected" would hide pti=on.
        Some("Not affected") if cpuinfo.has_flags() => {
            return (Off, format!("{sysfs_says}, and cpuinfo has no pti flag"));
        }
        _ => {}
    }
    let log = root.kernel_log().unwrap_or_default();
    let verdict = log
        .lines()
        .rev()
        .find_map(|line| line.split_once("page tables isolation: "))
        .map(|(_, rest)| rest.trim());
    if let Some(verdict) = verdict {
        let state = if verdict.starts_with("disabled") {
            Off
        } else {
            On
        };
        return (
            state,
            format!("the kernel log says \"page tables isolation: {verdict}\""),
        );
    }
    if let Some((words, state)) = RED_HAT_LOG
        .into_iter()
        .find(|(words, _)| log.contains(words))
    {
        return (state, format!("the kernel log says \"{words}\""));
    }
    // Red Hat's backports run KPTI without setting the flag.
    let is_red_hat_backport = host
        .kernel
        .as_deref()
        .is_some_and(|release| release.contains(".el6") || release.contains(".el7"));
    if cpuinfo.bugs.is_some() && cpuinfo.has_flags() && !is_red_hat_backport {
        return (Off, "cpuinfo lists CPU bugs but has no pti flag".into());
    }
    (
        Unknown,
        "cpuinfo has no pti flag, which old backports omit, and neither sysfs nor the kernel log settles it".into(),
    )
}

fn on_arm64(root: &Root, sysfs: Option<&str>) -> (KptiState, String) {
    match sysfs {
        Some(status) if status.contains("PTI") => return (On, format!("sysfs says \"{status}\"")),
        Some(status) if status.starts_with("Vulnerable") => {
            return (Off, format!("sysfs says \"{status}\""));
        }
        _ => {}
    }
    // KASLR or kpti=1 can turn it on under "Not affected", and only the log tells.
    let log = root.kernel_log().unwrap_or_default();
    let told = [
        "detected: Kernel page table isolation",
        "page table isolation forced ON",
        "page table isolation forced OFF",
    ];
    if let Some(words) = told.into_iter().find(|words| log.contains(words)) {
        return (
            if words.ends_with("OFF") { Off } else { On },
            format!("the kernel log says \"{words}\""),
        );
    }
    if log.contains("Booting Linux") && log.contains("CPU features:") {
        return (
            Off,
            "the kernel log lists the CPU features in use, and KPTI is not among them".into(),
        );
    }
    (
        Unknown,
        "on arm64 only the kernel log's boot messages tell, and they can't be read; try as root"
            .into(),
    )
}

pub fn cpu_is_affected(cpuinfo: &CpuInfo, host: &Host) -> Option<bool> {
    if let Some(status) = host.mitigations.get("meltdown") {
        return Some(status != "Not affected");
    }
    let bugs = cpuinfo.bugs.as_deref()?;
    // A kernel that lists Spectre knows of Meltdown too.
    let listed = bugs.contains("cpu_meltdown") || bugs.contains("cpu_insecure");
    (listed || bugs.contains("spectre")).then_some(listed)
}

//! Advice on the host's settings: PCID, and KPTI where it is not needed.

use super::Advice;
use crate::analysis::report::{Lead, Report};
use crate::model::host::{Arch, Host, KptiState, Tlb};
use crate::text::human::percent;

pub fn advise(host: &Host, report: Option<&Report>) -> Vec<Advice> {
    [missing_pcid(host, report), forced_on(host, report)]
        .into_iter()
        .flatten()
        .collect()
}

fn missing_pcid(host: &Host, report: Option<&Report>) -> Option<Advice> {
    const SHOW_FLAGS: &str = "grep -o -w -e pcid -e invpcid /proc/cpuinfo | sort -u";
    let hypervisor = host.hypervisor.as_deref();
    let is_xen_pv = hypervisor == Some("Xen PV");
    if host.tlb() == Tlb::Kept || (host.kpti == KptiState::Off && !is_xen_pv) {
        return None;
    }
    let hidden = |action, cure: &str, command| {
        (
            "pcid_hidden",
            action,
            format!("cpuinfo has no pcid flag. {cure}"),
            command,
        )
    };
    let (id, action, evidence, command) = match hypervisor {
        _ if host.has_boot_option("nopcid") => (
            "pcid_switched_off",
            "Boot without nopcid",
            "The boot option nopcid turns PCID off.".into(),
            "grep -rn nopcid /etc/default/grub* /proc/cmdline",
        ),
        _ if host.pcid_unused => {
            let evidence = "The CPU has PCID, but kernels before 4.14 use it only with a backport, and this one shows no sign of it.";
            (
                "pcid_unused",
                "Move to kernel 4.14 or later for PCID",
                evidence.into(),
                "uname -r",
            )
        }
        _ if is_xen_pv => hidden(
            "Move from Xen PV to HVM for PCID",
            "Xen PV gives guests none, and isolates them itself; HVM and PVH guests get it.",
            SHOW_FLAGS,
        ),
        Some("VMware") => hidden(
            "Have VMware expose PCID",
            "Raise the virtual hardware to version 11 or later, and the EVC mode to Haswell or later.",
            SHOW_FLAGS,
        ),
        Some(name) if name.contains("KVM") || name.contains("QEMU") => hidden(
            "Have the hypervisor expose PCID",
            "Generic QEMU CPU models hide it. On the hypervisor, use -cpu host, or add +pcid,+invpcid to the model.",
            "virsh dumpxml GUEST | grep -A4 '<cpu'",
        ),
        Some(_) => hidden(
            "Have the hypervisor expose PCID",
            "Ask for a newer virtual CPU or instance type.",
            SHOW_FLAGS,
        ),
        None => (
            "pcid_absent",
            "Move to a CPU with PCID",
            "cpuinfo has no pcid flag: the CPU predates it, or its microcode needs an update."
                .into(),
            SHOW_FLAGS,
        ),
    };
    let total = report
        .filter(|_| host.kpti == KptiState::On)
        .map(|report| &report.total);
    let with_pcid = Lead::WhatIf(Tlb::Kept);
    Some(Advice {
        id,
        headline: match total.and_then(|total| total.loss_pct(with_pcid)) {
            Some(loss_pct) => format!("{action}: {}%", percent(loss_pct)),
            None => action.into(),
        },
        evidence: format!("{evidence} Without PCID, KPTI empties the TLB at each kernel entry."),
        command: Some(command.into()),
        gain_cpu_pct: total.and_then(|total| {
            Some((total.cost_cpu_pct(Lead::Today)? - total.cost_cpu_pct(with_pcid)?).max(0.0))
        }),
    })
}

fn forced_on(host: &Host, report: Option<&Report>) -> Option<Advice> {
    let cause = match host.arch {
        Arch::Aarch64 => {
            "kpti=1 or KASLR turned it on. It then only hides the kernel's address; kpti=0 gives that up."
        }
        _ => "The boot option pti=on forces it; without that option the kernel leaves it off.",
    };
    (host.kpti == KptiState::On && host.meltdown_affected == Some(false)).then(|| Advice {
        id: "kpti_forced",
        headline: "This CPU does not need KPTI".into(),
        evidence: format!("The kernel reports that Meltdown does not affect this CPU. {cause}"),
        command: Some("cat /proc/cmdline /sys/devices/system/cpu/vulnerabilities/meltdown".into()),
        gain_cpu_pct: report.and_then(|report| report.total.cost_cpu_pct(Lead::Today)),
    })
}

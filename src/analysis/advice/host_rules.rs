//! Advice on the host's settings: PCID, and KPTI where it is not needed.

use super::Advice;
use crate::analysis::report::{Lead, Report};
use crate::model::host::{Arch, Host, KptiState, Tlb};
use crate::text::human::{percent, printable};

pub fn advise(host: &Host, report: Option<&Report>) -> Vec<Advice> {
    [
        not_modelled(host),
        missing_pcid(host, report),
        forced_on(host, report),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Where kptitop can't judge a host, silence would read as a clean bill.
fn not_modelled(host: &Host) -> Option<Advice> {
    let (headline, evidence) = match &host.other_arch {
        Some(arch) => (
            format!("kptitop does not model {arch}"),
            format!(
                "{}. Its own mitigations may cost much, and kptitop has no prices for them.",
                printable(&host.kpti_evidence)
            ),
        ),
        None if host.is_gvisor() => (
            "Run kptitop outside gVisor".into(),
            "gVisor answers syscalls itself, at a cost that kptitop does not model, and hides the \
             real kernel's mitigations."
                .into(),
        ),
        None => return None,
    };
    Some(Advice {
        id: "not_modelled",
        headline,
        evidence,
        command: None,
        gain_cpu_pct: None,
    })
}

const SHOW_FLAGS: &str = "grep -o -w -e pcid -e invpcid /proc/cpuinfo | sort -u";

/// Why a host lacks PCID, and how it could get it.
struct Cure {
    id: &'static str,
    action: &'static str,
    evidence: &'static str,
    command: &'static str,
}

fn cure_for(host: &Host) -> Cure {
    let hidden = Cure {
        id: "pcid_hidden",
        action: "Have the hypervisor expose PCID",
        evidence: "cpuinfo has no pcid flag. Ask for a newer virtual CPU or instance type.",
        command: SHOW_FLAGS,
    };
    match host.hypervisor.as_deref() {
        _ if host.has_boot_option("nopcid") => Cure {
            id: "pcid_switched_off",
            action: "Boot without nopcid",
            evidence: "The boot option nopcid turns PCID off.",
            command: "grep -rn nopcid /etc/default/grub* /proc/cmdline",
        },
        _ if host.pcid_unused => Cure {
            id: "pcid_unused",
            action: "Move to kernel 4.14 or later for PCID",
            evidence: "The CPU has PCID, but kernels before 4.14 use it only with a backport, and \
                       this one shows no sign of it.",
            command: "uname -r",
        },
        Some("Xen PV") => Cure {
            action: "Move from Xen PV to HVM for PCID",
            evidence: "cpuinfo has no pcid flag. Xen PV gives guests none, and isolates them \
                       itself; HVM and PVH guests get it.",
            ..hidden
        },
        Some("VMware") => Cure {
            action: "Have VMware expose PCID",
            evidence: "cpuinfo has no pcid flag. Raise the virtual hardware to version 11 or \
                       later, and the EVC mode to Haswell or later.",
            ..hidden
        },
        Some(name) if name.contains("KVM") || name.contains("QEMU") => Cure {
            evidence: "cpuinfo has no pcid flag. Generic QEMU CPU models hide it. On the \
                       hypervisor, use -cpu host, or add +pcid,+invpcid to the model.",
            command: "virsh dumpxml GUEST | grep -A4 '<cpu'",
            ..hidden
        },
        Some(_) => hidden,
        None => Cure {
            id: "pcid_absent",
            action: "Move to a CPU with PCID",
            evidence: "cpuinfo has no pcid flag: the CPU predates it, or its microcode needs an \
                       update.",
            command: SHOW_FLAGS,
        },
    }
}

fn missing_pcid(host: &Host, report: Option<&Report>) -> Option<Advice> {
    let is_xen_pv = host.hypervisor.as_deref() == Some("Xen PV");
    if host.tlb() == Tlb::Kept || (host.kpti == KptiState::Off && !is_xen_pv) {
        return None;
    }
    let cure = cure_for(host);
    let total = report
        .filter(|_| host.kpti == KptiState::On)
        .map(|report| &report.total);
    let with_pcid = Lead::WhatIf(Tlb::Kept);
    Some(Advice {
        id: cure.id,
        headline: match total.and_then(|total| total.loss_pct(with_pcid)) {
            Some(loss_pct) => format!(
                "{}; KPTI would then cost {}%",
                cure.action,
                percent(loss_pct)
            ),
            None => cure.action.into(),
        },
        evidence: format!(
            "{} Without PCID, KPTI empties the TLB at each kernel entry.",
            cure.evidence
        ),
        command: Some(cure.command.into()),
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
        _ if host.has_boot_option("pti=on") => {
            "The boot option pti=on forces it; without that option the kernel leaves it off."
        }
        _ => {
            "No boot option forces it. Old backports turn it on for every Intel CPU; a newer kernel leaves it off."
        }
    };
    (host.kpti == KptiState::On && host.meltdown_affected == Some(false)).then(|| Advice {
        id: "kpti_forced",
        headline: "This CPU does not need KPTI".into(),
        evidence: format!("The kernel reports that Meltdown does not affect this CPU. {cause}"),
        command: Some("cat /proc/cmdline /sys/devices/system/cpu/vulnerabilities/meltdown".into()),
        gain_cpu_pct: report.and_then(|report| report.total.cost_cpu_pct(Lead::Today)),
    })
}

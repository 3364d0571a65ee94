//! Whether the host is a virtual machine, and under what.

use super::Root;
use super::cpuinfo::CpuInfo;
use crate::model::host::{Arch, Host};

/// Words in the firmware's maker and product names.
const FIRMWARE_SIGNS: [(&str, &str); 10] = [
    ("VMware", "VMware"),
    ("VirtualBox", "VirtualBox"),
    ("Xen", "Xen"),
    ("Virtual Machine", "Hyper-V"),
    ("Parallels", "Parallels"),
    ("KVM", "KVM"),
    ("OpenStack", "KVM"),
    ("Google Compute", "KVM"),
    ("oVirt", "KVM"),
    ("QEMU", "QEMU"),
];
const CLOCK_SIGNS: [(&str, &str); 3] =
    [("kvm-clock", "KVM"), ("hyperv", "Hyper-V"), ("xen", "Xen")];

/// gVisor claims this build of Linux, whatever it runs on.
const GVISOR_BUILD: &str = "#1 SMP Sun Jan 10 15:06:54 PST 2016";

pub fn detect(root: &Root, cpuinfo: &CpuInfo, host: &Host) -> (Option<bool>, Option<String>) {
    if root
        .line("proc/version")
        .is_some_and(|it| it.ends_with(GVISOR_BUILD))
    {
        return (Some(true), Some("gVisor".into()));
    }
    let firmware_field = |name: &str| {
        ["sys/class/dmi/id", "sys/devices/virtual/dmi/id"]
            .iter()
            .find_map(|folder| root.line(&format!("{folder}/{name}")))
    };
    let firmware = ["sys_vendor", "product_name"]
        .into_iter()
        .filter_map(firmware_field)
        .collect::<Vec<_>>()
        .join(" ");
    let clocks = root
        .line("sys/devices/system/clocksource/clocksource0/available_clocksource")
        .unwrap_or_default();
    let find = |text: &str, signs: &[(&str, &'static str)]| {
        signs
            .iter()
            .find(|(sign, _)| text.contains(sign))
            .map(|s| s.1)
    };
    let is_xen = root
        .line("sys/hypervisor/type")
        .is_some_and(|kind| kind == "xen");
    let named = is_xen
        .then_some("Xen")
        .or(find(&clocks, &CLOCK_SIGNS))
        .or(find(&firmware, &FIRMWARE_SIGNS));

    // Xen PV can't give a guest large or global pages, which every other x86-64 machine has.
    let is_xen_pv = host
        .mitigations
        .get("meltdown")
        .is_some_and(|status| status.contains("XEN PV"))
        || root
            .line("sys/hypervisor/guest_type")
            .is_some_and(|kind| kind == "PV")
        || (cpuinfo.has_flag("hypervisor")
            && cpuinfo.has_flag("fpu")
            && !cpuinfo.has_flag("pse")
            && !cpuinfo.has_flag("pge"));
    if is_xen_pv {
        return (Some(true), Some("Xen PV".into()));
    }
    if host.arch == Arch::X86_64 && cpuinfo.has_flags() {
        if !cpuinfo.has_flag("hypervisor") && !is_xen {
            return (Some(false), None);
        }
        // QEMU's CPU models name a generation in brackets, where a real chip gives its clock.
        let model = host.cpu.name.as_deref().unwrap_or_default();
        let is_qemu_model = model.contains("QEMU")
            || model.contains("KVM")
            || (model.ends_with(')') && model.contains(" ("));
        return (
            Some(true),
            Some(
                named
                    .or(is_qemu_model.then_some("QEMU/KVM"))
                    .unwrap_or("unidentified")
                    .into(),
            ),
        );
    }
    let is_qemu_board = root
        .line("proc/device-tree/compatible")
        .is_some_and(|board| board.contains("dummy-virt"));
    match named.or(is_qemu_board.then_some("QEMU")) {
        Some(name) => (Some(true), Some(name.into())),
        None => (None, None),
    }
}

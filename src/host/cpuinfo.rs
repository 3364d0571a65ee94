//! /proc/cpuinfo, from x86 and arm64 kernels of any age.

use crate::model::host::{Arch, ArmCore, Cpu, X86Model};

/// A field, and the start of its value, that only that architecture's cpuinfo has.
const OTHER_ARCHITECTURES: [(&str, &str, &str); 8] = [
    ("timebase", "", "POWER"),
    ("cpu", "POWER", "POWER"),
    ("vendor_id", "IBM/S390", "s390"),
    ("isa", "rv", "RISC-V"),
    ("CPU Family", "Loongson", "LoongArch"),
    ("isa", "mips", "MIPS"),
    ("type", "sun4", "SPARC"),
    ("model name", "ARMv7", "32-bit Arm"),
];

#[derive(Default)]
pub struct CpuInfo {
    pub arch: Arch,
    pub other_arch: Option<&'static str>,
    pub cpu: Cpu,
    pub cpus: Vec<u32>,
    flags: String,
    /// Kernels before 3.17 have no such line.
    pub bugs: Option<String>,
}

impl CpuInfo {
    pub fn parse(text: &str) -> Self {
        let fields = || {
            text.lines()
                .filter_map(|line| line.split_once(':'))
                .map(|(key, value)| (key.trim(), value.trim()))
        };
        let first = |wanted: &str| {
            fields()
                .find(|(key, _)| *key == wanted)
                .map(|(_, value)| value)
        };
        let mut info = Self::default();
        let mut implementer = None;
        for (key, value) in fields() {
            match key {
                "processor" => info.cpus.extend(value.parse::<u32>()),
                "CPU implementer" => implementer = hex(value),
                "CPU part" => {
                    let core = implementer
                        .zip(hex(value))
                        .map(|(implementer, part)| ArmCore { implementer, part });
                    info.cpu
                        .arm_cores
                        .extend(info.cpus.last().copied().zip(core));
                }
                _ => {}
            }
        }
        info.cpus.sort_unstable();
        info.cpus.dedup();
        info.cpu.name = first("model name").map(String::from);
        info.other_arch = OTHER_ARCHITECTURES
            .into_iter()
            .find(|(key, start, _)| first(key).is_some_and(|value| value.starts_with(start)))
            .map(|(_, _, name)| name);
        if info.other_arch.is_some() {
            let name = first("model name").or(first("cpu")).or(first("cpu model"));
            info.cpu.name = name
                .and_then(|name| name.split(',').next())
                .map(String::from);
        } else if let Some(core) = info.cpu.arm_cores.values().next().copied() {
            info.arch = Arch::Aarch64;
            info.cpu.vendor = Some(arm_vendor(core.implementer));
            info.cpu.name = Some(arm_name(core));
        } else if first("vendor_id").is_some() && first("cpu family").is_some()
            || first("flags").is_some()
        {
            let number = |key: &str| first(key)?.parse().ok();
            let stepping = number("stepping").unwrap_or(0);
            info.arch = Arch::X86_64;
            info.cpu.vendor = first("vendor_id").map(String::from);
            info.cpu.x86 = number("cpu family")
                .zip(number("model"))
                .map(|(family, model)| X86Model {
                    family,
                    model,
                    stepping,
                });
            info.flags = first("flags").unwrap_or_default().to_owned();
            info.bugs = first("bugs").map(String::from);
        }
        info
    }

    pub fn has_flags(&self) -> bool {
        !self.flags.is_empty()
    }

    /// Whole words only: `invpcid` contains `pcid`.
    pub fn has_flag(&self, flag: &str) -> bool {
        self.flags.split_whitespace().any(|word| word == flag)
    }
}

fn hex(text: &str) -> Option<u32> {
    u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

/// Implementer and part numbers are from the kernel's arch/arm64/include/asm/cputype.h.
fn arm_vendor(implementer: u32) -> String {
    let known = [
        (0x41, "Arm"),
        (0x43, "Cavium"),
        (0x46, "Fujitsu"),
        (0x48, "HiSilicon"),
        (0x4e, "NVIDIA"),
    ];
    let more = [
        (0x51, "Qualcomm"),
        (0x61, "Apple"),
        (0x70, "Phytium"),
        (0xc0, "Ampere"),
    ];
    let name = known
        .iter()
        .chain(&more)
        .find(|(number, _)| *number == implementer);
    name.map_or_else(
        || format!("implementer {implementer:#x}"),
        |(_, name)| (*name).to_owned(),
    )
}

fn arm_name(core: ArmCore) -> String {
    let name = match (core.implementer, core.part) {
        (0x41, 0xd03) => "Cortex-A53",
        (0x41, 0xd07) => "Cortex-A57",
        (0x41, 0xd08) => "Cortex-A72",
        (0x41, 0xd0a) => "Cortex-A75",
        (0x41, 0xd0b) => "Cortex-A76",
        (0x41, 0xd0c) => "Neoverse N1",
        (0x41, 0xd40) => "Neoverse V1",
        (0x41, 0xd49) => "Neoverse N2",
        (0x41, 0xd4f) => "Neoverse V2",
        (0x41, 0xd84) => "Neoverse V3",
        (0x41, 0xd8e) => "Neoverse N3",
        _ => return format!("{} part {:#x}", arm_vendor(core.implementer), core.part),
    };
    name.to_owned()
}

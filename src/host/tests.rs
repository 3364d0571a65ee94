use std::fs;

use proptest::prelude::*;

use super::*;
use crate::fixtures::{seeded, shared_data, shared_table};
use crate::model::host::KptiState::{Off, On, Unknown};

const MELTDOWN: &str = "sys/devices/system/cpu/vulnerabilities/meltdown";
const ARM: &str = "processor : 0\nCPU implementer : 0x41\nCPU part : 0xd08\n";

fn host_of(files: &[(&str, &str)]) -> Host {
    let folder = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    read(&Root::at(folder.path()))
}

fn x86(flags: &str, more: &str) -> String {
    format!(
        "processor\t: 0\nvendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t: 63\nflags\t: fpu pse pge {flags}\n{more}"
    )
}

#[test]
fn x86_evidence_is_weighed_in_order() {
    let state = |flags: &str, more: &[(&str, &str)]| {
        host_of(&[&[("proc/cpuinfo", &*x86(flags, ""))], more].concat()).kpti
    };
    assert_eq!(state("pti", &[(MELTDOWN, "Not affected\n")]), On);
    assert_eq!(state("kaiser", &[]), On);
    assert_eq!(
        state("pti", &[("sys/kernel/debug/x86/pti_enabled", "0\n")]),
        Off
    );
    assert_eq!(state("", &[(MELTDOWN, "Vulnerable\n")]), Off);
    assert_eq!(
        state(
            "",
            &[(
                "var/log/dmesg",
                "[0.0] Kernel/User page tables isolation: enabled\n"
            )]
        ),
        On
    );
    assert_eq!(state("optimal", &[("proc/cmdline", "pti=on\n")]), Unknown);
    assert_eq!(host_of(&[(MELTDOWN, "Not affected\n")]).kpti, Unknown);
}

#[test]
fn on_arm64_not_affected_settles_nothing_without_the_log() {
    let state = |log: &str| {
        host_of(&[
            ("proc/cpuinfo", ARM),
            (MELTDOWN, "Not affected\n"),
            ("var/log/dmesg", log),
        ])
        .kpti
    };
    assert_eq!(state(""), Unknown);
    assert_eq!(
        state("CPU features: detected: Kernel page table isolation (KPTI)"),
        On
    );
    assert_eq!(
        state("Booting Linux on physical CPU\nCPU features: detected: CRC32"),
        Off
    );
}

#[test]
fn crlf_files_and_whole_word_flags() {
    let cpuinfo = x86("invpcid pti", "").replace('\n', "\r\n");
    let host = host_of(&[
        ("proc/cpuinfo", &cpuinfo),
        ("sys/devices/system/cpu/online", "1,4-5\r\n"),
    ]);
    assert_eq!(
        (host.kpti, host.pcid, host.invpcid, host.online_cpus),
        (On, Some(false), Some(true), vec![1, 4, 5])
    );
}

#[test]
fn an_old_kernel_uses_pcid_only_with_a_backport() {
    let unused = |release, flags| {
        host_of(&[
            ("proc/cpuinfo", &x86(flags, "")),
            ("proc/sys/kernel/osrelease", release),
        ])
        .pcid_unused
    };
    assert!(unused("4.4.0", "pcid invpcid"));
    assert!(!unused("4.4.0", "pcid invpcid invpcid_single") && !unused("6.6.0", "pcid invpcid"));
}

#[test]
fn boot_options_that_may_hold_secrets_are_not_kept() {
    assert_eq!(
        host_of(&[("proc/cmdline", "token=abc nopcid pti=on")]).boot_options,
        ["nopcid", "pti=on"]
    );
}

#[test]
fn every_captured_host_reads_as_its_label_says() {
    let (Some(folder), Some(rows)) = (shared_data("hosts"), shared_table("hosts/SOURCES.tsv"))
    else {
        return;
    };
    for row in rows {
        let host = read(&Root::at(&folder.join(&row["host"])));
        let word = |flag: Option<bool>| flag.map_or("n/a", |set| if set { "yes" } else { "no" });
        let found = [
            host.arch.name(),
            &host.online_cpus.len().to_string(),
            host.kpti.name(),
            word(host.pcid),
            word(host.invpcid),
        ];
        assert_eq!(
            found,
            ["arch", "online_cpus", "pti", "pcid", "invpcid"].map(|name| &*row[name]),
            "{}",
            row["host"]
        );
        let is_guest = row["hypervisor"].starts_with("yes") || row["hypervisor"].starts_with("KVM");
        assert_eq!(host.hypervisor.is_some(), is_guest, "{}", row["host"]);
        for name in ["Xen PV", "QEMU", "KVM"]
            .into_iter()
            .filter(|name| row["hypervisor"].contains(name))
        {
            assert!(
                host.hypervisor.as_deref().unwrap().contains(name),
                "{}: {:?}",
                row["host"],
                host.hypervisor
            );
        }
    }
}

proptest! {
    #![proptest_config(seeded(100))]
    #[test]
    fn any_text_in_any_file_gives_a_host(text in "((processor|CPU part|flags|cpu family|model|bugs|\\PC{0,4}) ?: ?[-0-9a-fx\\[\\],]{0,12}\n){0,8}") {
        let paths = ["proc/cpuinfo", "proc/version", "proc/meminfo", MELTDOWN, "sys/devices/system/cpu/online"];
        prop_assert!(!host_of(&paths.map(|path| (path, text.as_str()))).kpti_evidence.is_empty());
    }
}

#[test]
fn power_gvisor_and_red_hats_log_are_recognised() {
    let power = host_of(&[
        (
            "proc/cpuinfo",
            "processor : 0\ncpu : POWER9, altivec supported\n",
        ),
        (MELTDOWN, "Mitigation: RFI Flush\n"),
    ]);
    assert_eq!((power.kpti, &*power.cpu.short_name()), (Off, "POWER9"));
    assert!(power.kpti_evidence.contains("RFI Flush"));

    let sandbox = host_of(&[
        ("proc/cpuinfo", &x86("hypervisor", "bugs :\n")),
        (
            "proc/version",
            "Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016\n",
        ),
    ]);
    assert!(sandbox.is_gvisor() && sandbox.kpti == Unknown);

    let red_hat = host_of(&[
        ("proc/cpuinfo", &x86("", "")),
        (
            "dmesg",
            "[0.0] x86/pti: Unmapping kernel while in userspace\n",
        ),
    ]);
    assert_eq!(red_hat.kpti, On);
}

#[test]
fn a_host_is_found_below_a_folder_or_its_absence_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let why = |path: &std::path::Path| Root::captured(path).err().unwrap().to_string();
    assert!(why(folder.path()).contains("holds no host"));
    let archive = folder.path().join("sosreport.tar.xz");
    fs::write(&archive, "").unwrap();
    assert!(why(&archive).contains("unpack it"));

    let add_host = |name: &str| {
        fs::create_dir_all(folder.path().join(name)).unwrap();
        fs::write(folder.path().join(name).join("uname"), "Linux a 5.15").unwrap();
    };
    add_host("tmp/db1");
    let found = read(&Root::captured(folder.path()).unwrap());
    assert_eq!(found.kernel.as_deref(), Some("5.15"));
    add_host("tmp/db2");
    assert!(why(folder.path()).contains("holds 2 hosts"));
}

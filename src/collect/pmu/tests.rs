use std::cell::RefCell;
use std::{fs, io};

use perf_event::Builder;

use super::*;
use crate::collect::perf_group::{Counts, OpenGroup};
use crate::fixtures::{shared_data, shared_table};
use crate::model::counters::Group;
use crate::model::host::{Arch, ArmCore, Cpu, X86Model};

/// Notes each group's `(type, config)` pairs, and counts 1,000 of each event a read.
#[derive(Default)]
struct FakeKernel {
    opened: RefCell<Vec<Vec<(u32, u64)>>>,
    refusal: Option<i32>,
}

struct FakeGroup(Counts);

impl Kernel for FakeKernel {
    type Group = FakeGroup;

    fn open(&self, events: &[Builder]) -> io::Result<FakeGroup> {
        self.refusal
            .map_or(Ok(()), |errno| Err(io::Error::from_raw_os_error(errno)))?;
        for attrs in events.iter().map(Builder::attrs) {
            assert_eq!(
                [
                    attrs.exclude_kernel(),
                    attrs.exclude_user(),
                    attrs.exclude_hv(),
                    attrs.pinned()
                ],
                [0; 4]
            );
        }
        self.opened.borrow_mut().push(
            events
                .iter()
                .map(|event| (event.attrs().type_, event.attrs().config))
                .collect(),
        );
        Ok(FakeGroup(Counts {
            values: vec![0; events.len()],
            ..Counts::default()
        }))
    }
}

impl OpenGroup for FakeGroup {
    fn read(&mut self) -> io::Result<Counts> {
        self.0.values.iter_mut().for_each(|value| *value += 1000);
        self.0.enabled_ns += 1 << 40;
        self.0.running_ns += 1 << 39;
        Ok(self.0.clone())
    }
}

fn open(kernel: FakeKernel, host: &Host, cpus: &[u32], sysfs: &[(&str, &str)]) -> Pmu<FakeKernel> {
    let folder = tempfile::tempdir().unwrap();
    for (path, text) in sysfs {
        let path = folder
            .path()
            .join("sys/bus/event_source/devices")
            .join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    Pmu::open(kernel, &Root::at(folder.path()), host, cpus)
}

fn opened(host: &Host, cpus: &[u32], sysfs: &[(&str, &str)]) -> Vec<String> {
    let group = |events: &Vec<(u32, u64)>| {
        events
            .iter()
            .map(|(kind, code)| format!("{kind}:{code:x}"))
            .collect::<Vec<_>>()
            .join(" ")
    };
    open(FakeKernel::default(), host, cpus, sysfs)
        .kernel
        .opened
        .borrow()
        .iter()
        .map(group)
        .collect()
}

fn x86(vendor: &str, family: u32, model: u32) -> Host {
    let cpu = Cpu {
        vendor: Some(vendor.into()),
        x86: Some(X86Model {
            family,
            model,
            stepping: 0,
        }),
        ..Cpu::default()
    };
    Host {
        arch: Arch::X86_64,
        cpu,
        ..Host::default()
    }
}

fn arm(implementer: u32, part: u32) -> Host {
    let cpu = Cpu {
        arm_cores: [(0, ArmCore { implementer, part })].into(),
        ..Cpu::default()
    };
    Host {
        arch: Arch::Aarch64,
        cpu,
        ..Host::default()
    }
}

const PLAIN: [(&str, &str); 1] = [("cpu/type", "4")];
const HYBRID: [(&str, &str); 4] = [
    ("cpu_core/type", "4"),
    ("cpu_core/cpus", "0"),
    ("cpu_atom/type", "10"),
    ("cpu_atom/cpus", "1"),
];
const ARM_PMU: [(&str, &str); 2] = [("armv8_pmuv3_0/type", "8"), ("armv8_pmuv3_0/cpus", "0")];

#[test]
fn the_attributes_opened_for_each_captured_host() {
    let (Some(folder), Some(rows)) = (shared_data("hosts"), shared_table("hosts/SOURCES.tsv"))
    else {
        return;
    };
    let mut listing = String::new();
    for name in rows.iter().map(|row| &row["host"]) {
        let host = crate::host::read(&Root::at(&folder.join(name)));
        let groups = match host.arch {
            Arch::Aarch64 => opened(
                &host,
                &[0],
                &[
                    ARM_PMU[0],
                    ARM_PMU[1],
                    ("armv8_pmuv3_0/events/dtlb_walk", ""),
                ],
            ),
            _ if name.contains("hybrid") => opened(&host, &[0, 1], &HYBRID),
            _ => opened(
                &host,
                &[0],
                &[PLAIN[0], ("amd_l3/type", "11"), ("amd_l3/cpumask", "0,4")],
            ),
        };
        listing += &format!("{name}\n  {}\n", groups.join(" | "));
    }
    insta::assert_snapshot!(listing);
}

#[test]
fn every_model_in_the_reference_table_gets_exactly_its_primary_events() {
    let Some(rows) = shared_table("pmu-events.tsv") else {
        return;
    };
    let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap();
    for row in rows
        .iter()
        .filter(|row| ["primary", "none"].contains(&&*row["use"]) && row["role"] != "tlb_flushes")
    {
        let terms: Vec<&str> = row["cpu_match"]
            .split(' ')
            .filter_map(|term| Some(term.split_once('=')?.1))
            .collect();
        let pmu = if row["vendor"] == "arm" {
            "arm"
        } else {
            row["pmu"]
                .strip_prefix("amd_l3")
                .map_or(&*row["pmu"], |_| "cpu")
        };
        let ids: Vec<_> = match terms[..] {
            [family, models, ..] => models
                .split([',', '-'])
                .map(|model| Some((hex(family) as u32, hex(model) as u32)))
                .collect(),
            _ => vec![None],
        };
        for id in ids {
            let codes =
                events::lookup(&row["vendor"], id, pmu).unwrap_or_else(|| panic!("{row:?}"));
            let ours = match &*row["role"] {
                "dtlb_load_walks" => codes.dtlb_load_walks,
                "dtlb_store_walks" => codes.dtlb_store_walks,
                "itlb_walks" => codes.itlb_walks,
                "dtlb_load_walk_cycles" => codes.dtlb_load_cycles,
                "dtlb_store_walk_cycles" => codes.dtlb_store_cycles,
                "itlb_walk_cycles" => codes.itlb_cycles,
                "llc_refs" => codes.llc_references,
                _ => codes.llc_misses,
            };
            assert_eq!(
                ours,
                (row["use"] == "primary").then(|| hex(&row["config"])),
                "{row:?}"
            );
        }
    }
}

#[test]
fn an_unknown_model_gets_no_raw_event() {
    assert_eq!(
        opened(&x86("GenuineIntel", 6, 0xfe), &[0], &PLAIN),
        ["0:0 0:1", "0:2 0:3"]
    );
    assert_eq!(
        opened(&x86("AuthenticAMD", 0x30, 1), &[0], &PLAIN),
        ["0:0 0:1"]
    );
    assert_eq!(opened(&arm(0x99, 1), &[0], &ARM_PMU), ["8:11 8:8"]);
}

#[test]
fn each_core_type_of_a_hybrid_gets_its_own_pmu() {
    let groups = opened(&x86("GenuineIntel", 6, 0x97), &[1], &HYBRID);
    assert_eq!(
        groups[..2],
        ["0:a00000000 0:a00000001", "0:a00000001 10:e08 10:e49"]
    );
}

#[test]
fn readings_are_differences_with_loads_and_stores_added() {
    let mut pmu = open(
        FakeKernel::default(),
        &x86("GenuineIntel", 6, 0x3f),
        &[5],
        &PLAIN,
    );
    let mut cpus = [CpuSample {
        cpu: 5,
        ..CpuSample::default()
    }];
    pmu.fill(&mut cpus);
    let expected = Reading {
        group: Group::DtlbCycles,
        base: 1000,
        events: 2000,
        enabled_ns: 1 << 40,
        running_ns: 1 << 39,
    };
    assert!(
        cpus[0].counters.contains(&expected),
        "{:?}",
        cpus[0].counters
    );
}

#[test]
fn a_missing_pmu_is_not_blamed_on_privilege_and_emfile_is_named() {
    let why = |errno, sysfs| {
        open(
            FakeKernel {
                refusal: Some(errno),
                ..FakeKernel::default()
            },
            &arm(0x41, 0xd0c),
            &[0],
            sysfs,
        )
        .gaps[&Gap::Ipc]
            .to_string()
    };
    assert!(why(libc::EACCES, &[]).contains("no PMU"));
    assert!(why(libc::EMFILE, &ARM_PMU).contains("open files"));
}

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::{fs, io};

use perf_event::Builder;

use super::*;
use crate::fixtures::{shared_data, shared_table};
use crate::host::Root;
use crate::model::counters::{Group, Reading};
use crate::model::host::{Arch, ArmCore, Cpu, Host, X86Model};
use crate::model::reason::Reason;
use crate::model::sample::{CpuSample, Gap};
use crate::sources::perf::group::{Counts, Kernel, OpenGroup};

const READ_EVERY_NS: u64 = 1 << 40;

/// Notes each group's `(type, config)` pairs, and counts 1,000 of each running event a read.
#[derive(Default)]
struct FakeKernel {
    opened: RefCell<Vec<Vec<(u32, u64)>>>,
    refusal: Option<i32>,
    /// `None` has room for anything.
    counters: Option<usize>,
    enabled_events: Rc<Cell<usize>>,
}

struct FakeGroup {
    counts: Counts,
    is_enabled: bool,
    /// It has been enabled at some time since the last read.
    was_enabled: bool,
    counters: usize,
    enabled_events: Rc<Cell<usize>>,
}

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
        Ok(FakeGroup {
            counts: Counts {
                values: vec![0; events.len()],
                ..Counts::default()
            },
            is_enabled: false,
            was_enabled: false,
            counters: self.counters.unwrap_or(usize::MAX),
            enabled_events: self.enabled_events.clone(),
        })
    }
}

impl OpenGroup for FakeGroup {
    fn read(&mut self) -> io::Result<Counts> {
        if std::mem::replace(&mut self.was_enabled, self.is_enabled) {
            for value in &mut self.counts.values {
                *value += 1000;
            }
            let is_multiplexed = self.enabled_events.get() > self.counters;
            self.counts.enabled_ns += READ_EVERY_NS;
            self.counts.running_ns += READ_EVERY_NS >> u8::from(is_multiplexed);
        }
        Ok(self.counts.clone())
    }

    fn set_counting(&mut self, counting: bool) -> io::Result<()> {
        let others =
            self.enabled_events.get() - usize::from(self.is_enabled) * self.counts.values.len();
        self.enabled_events
            .set(others + usize::from(counting) * self.counts.values.len());
        self.is_enabled = counting;
        self.was_enabled |= counting;
        Ok(())
    }
}

impl Drop for FakeGroup {
    fn drop(&mut self) {
        self.set_counting(false).unwrap();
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

fn haswell(counters: Option<usize>, quiet_cpus: &[u32]) -> Pmu<FakeKernel> {
    let host = Host {
        quiet_cpus: quiet_cpus.to_vec(),
        ..x86("GenuineIntel", 6, 0x3f)
    };
    let mut pmu = open(
        FakeKernel {
            counters,
            ..FakeKernel::default()
        },
        &host,
        &[5],
        &PLAIN,
    );
    read(&mut pmu, 1);
    pmu
}

fn read(pmu: &mut Pmu<FakeKernel>, shifts: u64) -> Vec<Reading> {
    let mut cpus = [CpuSample {
        cpu: 5,
        ..CpuSample::default()
    }];
    pmu.read_into(&mut cpus, shifts * READ_EVERY_NS);
    cpus[0].counters.clone()
}

#[test]
fn readings_are_differences_with_loads_and_stores_added() {
    let readings = read(&mut haswell(None, &[]), 1);
    let expected = Reading {
        group: Group::DtlbCycles,
        base: 1000,
        events: 2000,
        enabled_ns: READ_EVERY_NS,
        running_ns: READ_EVERY_NS,
    };
    assert!(readings.contains(&expected), "{readings:?}");
}

#[test]
fn fourteen_events_take_shifts_on_four_counters_and_scale_to_the_interval() {
    let mut pmu = haswell(Some(4), &[]);
    assert_eq!(pmu.shift_count(), 4);
    for _ in 0..4 {
        assert!((1..=4).contains(&pmu.kernel.enabled_events.get()));
        pmu.rotate();
    }
    let readings = read(&mut pmu, 4);
    assert_eq!(readings.len(), 6);
    for reading in readings {
        assert_eq!(
            (reading.running_ns, reading.enabled_ns),
            (READ_EVERY_NS, 4 * READ_EVERY_NS)
        );
    }
}

#[test]
fn an_isolated_cpu_keeps_one_shift_and_a_dead_group_gives_up_its_turn() {
    assert_eq!(haswell(Some(4), &[5]).shift_count(), 1);
    let mut pmu = haswell(Some(4), &[]);
    pmu.close_dead(Group::DtlbWalks);
    assert_eq!(
        (pmu.shift_count(), &pmu.gaps[&Gap::Walks]),
        (3, &Reason::DeadCounter)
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

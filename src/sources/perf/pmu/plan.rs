//! Which groups of events to open on which CPU.
//! Each ratio gets a small group of its own: a larger one can open and never be scheduled.

use std::collections::BTreeMap;

use super::events::{self, Codes};
use crate::host::Root;
use crate::model::counters::Group;
use crate::model::host::{Arch, Host};
use crate::model::reason::Reason;
use crate::model::sample::Gap;
use crate::sources::perf::group::{Event, HARDWARE};
use crate::text::parse;

pub const ALL_GAPS: [Gap; 4] = [Gap::Ipc, Gap::Walks, Gap::WalkCycles, Gap::Llc];
const DEVICES: &str = "sys/bus/event_source/devices";

#[derive(Clone, Debug, PartialEq)]
pub struct Planned {
    pub cpu: u32,
    pub group: Group,
    pub events: Vec<Event>,
}

#[derive(Default)]
pub struct Plan {
    pub groups: Vec<Planned>,
    pub gaps: BTreeMap<Gap, Reason>,
}

struct Device {
    name: String,
    kind: u32,
    /// `None` serves every CPU.
    cpus: Option<Vec<u32>>,
}

impl Device {
    fn read(root: &Root, name: &str, cpus_file: &str) -> Option<Self> {
        let kind = root.line(&format!("{DEVICES}/{name}/type"))?.parse().ok()?;
        let cpus = root
            .line(&format!("{DEVICES}/{name}/{cpus_file}"))
            .and_then(|list| parse::cpu_list(&list).ok());
        Some(Self {
            name: name.into(),
            kind,
            cpus,
        })
    }

    fn raw(&self, config: Option<u64>) -> Option<Event> {
        Some(Event {
            kind: self.kind,
            config: config?,
        })
    }

    /// On a hybrid CPU a generic event names its PMU in the top half of its code.
    fn generic(&self, id: u64) -> Option<Event> {
        Some(Event {
            kind: HARDWARE,
            config: id
                | if self.name == "cpu" {
                    0
                } else {
                    u64::from(self.kind) << 32
                },
        })
    }
}

pub fn plan(root: &Root, host: &Host, cpus: &[u32]) -> Plan {
    let is_core_pmu = |device: &Device| device.name == "cpu" || device.cpus.is_some();
    let devices = root
        .list(DEVICES)
        .into_iter()
        .filter_map(|name| Device::read(root, &name, "cpus"))
        .filter(is_core_pmu);
    let mut plan = Plan::default();
    let mut model_is_known = true;
    for device in devices {
        for &cpu in cpus.iter().filter(|cpu| {
            device
                .cpus
                .as_ref()
                .is_none_or(|served| served.contains(cpu))
        }) {
            let codes = codes_for(root, host, &device, cpu);
            model_is_known &= codes.is_some();
            plan.add_cpu(host, &device, cpu, codes);
        }
    }
    if plan.groups.is_empty() {
        let problem = Reason::NoPmu {
            virtualized: host.virtualized == Some(true),
        };
        plan.gaps = ALL_GAPS.map(|gap| (gap, problem.clone())).into();
        return plan;
    }
    plan.add_amd_l3(root, host, cpus);
    for gap in ALL_GAPS.into_iter().filter(|gap| {
        !plan
            .groups
            .iter()
            .any(|planned| Gap::of_group(planned.group) == *gap)
    }) {
        let problem = match (model_is_known, gap) {
            (false, _) => Reason::UnknownCpuModel,
            (_, Gap::Llc) if is_amd(host) => Reason::NoAmdL3,
            (_, Gap::WalkCycles) => Reason::NoWalkCycleEvent,
            _ => Reason::NoSuchEvent,
        };
        plan.gaps.insert(gap, problem);
    }
    plan
}

fn is_amd(host: &Host) -> bool {
    host.cpu.vendor.as_deref() == Some("AuthenticAMD")
}

fn is_intel(host: &Host) -> bool {
    host.cpu.vendor.as_deref() == Some("GenuineIntel")
}

fn codes_for(root: &Root, host: &Host, device: &Device, cpu: u32) -> Option<Codes> {
    if host.arch != Arch::Aarch64 {
        let vendor = is_intel(host)
            .then_some("intel")
            .or(is_amd(host).then_some("amd"))?;
        return events::lookup(
            vendor,
            Some(host.cpu.x86.map(|id| (id.family, id.model))?),
            &device.name,
        );
    }
    let core = host
        .cpu
        .arm_cores
        .get(&cpu)
        .map(|core| (core.implementer, core.part));
    core.and_then(|id| events::lookup("arm", Some(id), "arm"))
        .or_else(|| {
            let listed = root.list(&format!("{DEVICES}/{}/events", device.name));
            let if_listed = |name: &str, code: Option<u64>| {
                code.filter(|_| listed.iter().any(|event| event == name))
            };
            let common = events::lookup("arm", None, "arm")?;
            Some(Codes {
                dtlb_load_walks: if_listed("dtlb_walk", common.dtlb_load_walks),
                itlb_walks: if_listed("itlb_walk", common.itlb_walks),
                llc_references: if_listed("ll_cache_rd", common.llc_references),
                llc_misses: if_listed("ll_cache_miss_rd", common.llc_misses),
                ..common
            })
        })
}

impl Plan {
    fn add(&mut self, cpu: u32, group: Group, needed: [Option<Event>; 2], optional: Option<Event>) {
        if let [Some(leader), Some(member)] = needed {
            self.groups.push(Planned {
                cpu,
                group,
                events: [leader, member].into_iter().chain(optional).collect(),
            });
        }
    }

    fn add_cpu(&mut self, host: &Host, device: &Device, cpu: u32, known: Option<Codes>) {
        const ARM_CYCLES: u64 = 0x11;
        const ARM_INSTRUCTIONS: u64 = 0x08;
        let (cycles, instructions) = match host.arch {
            Arch::Aarch64 => (
                device.raw(Some(ARM_CYCLES)),
                device.raw(Some(ARM_INSTRUCTIONS)),
            ),
            _ => (device.generic(0), device.generic(1)),
        };
        let codes = known.unwrap_or_default();
        let raw = |code| device.raw(code);
        self.add(cpu, Group::Ipc, [cycles, instructions], None);
        self.add(
            cpu,
            Group::DtlbWalks,
            [instructions, raw(codes.dtlb_load_walks)],
            raw(codes.dtlb_store_walks),
        );
        self.add(
            cpu,
            Group::ItlbWalks,
            [instructions, raw(codes.itlb_walks)],
            None,
        );
        self.add(
            cpu,
            Group::DtlbCycles,
            [cycles, raw(codes.dtlb_load_cycles)],
            raw(codes.dtlb_store_cycles),
        );
        self.add(
            cpu,
            Group::ItlbCycles,
            [cycles, raw(codes.itlb_cycles)],
            None,
        );
        // The generic cache events count the last level on Intel alone: L2 on AMD, L1 on Arm.
        match known {
            None if is_intel(host) => self.add(
                cpu,
                Group::Llc,
                [device.generic(2), device.generic(3)],
                None,
            ),
            _ if is_amd(host) => {}
            _ => self.add(
                cpu,
                Group::Llc,
                [raw(codes.llc_references), raw(codes.llc_misses)],
                None,
            ),
        }
    }

    fn add_amd_l3(&mut self, root: &Root, host: &Host, cpus: &[u32]) {
        let codes = host
            .cpu
            .x86
            .filter(|_| is_amd(host))
            .and_then(|id| events::lookup("amd", Some((id.family, id.model)), "cpu"));
        let (Some(codes), Some(device)) = (codes, Device::read(root, "amd_l3", "cpumask")) else {
            return;
        };
        for &cpu in device
            .cpus
            .iter()
            .flatten()
            .filter(|cpu| cpus.contains(cpu))
        {
            self.add(
                cpu,
                Group::SharedLlc,
                [
                    device.raw(codes.llc_references),
                    device.raw(codes.llc_misses),
                ],
                None,
            );
        }
    }
}

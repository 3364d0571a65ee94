//! `kptitop estimate`: the model on typed rates, for one busy CPU.

use anyhow::Result;

use super::args::{self, RatesFrom, Switch, TextOrJson};
use super::profile_choice::choose_profile;
use super::streams::{note, print};
use crate::analysis::report::Breakdown;
use crate::cost::{CostModel, Estimate, Memory, Workload};
use crate::host::{self, Root};
use crate::model::entry::Entry;
use crate::model::host::Tlb;
use crate::model::value::Quality;
use crate::output::{json, text};
use crate::text::human::{bytes, count};

const MOST_ENTRIES_PER_S: f64 = 20e6;

pub fn run(args: &args::Estimate) -> Result<()> {
    let host = host::read(&Root::live());
    let profile = choose_profile(args.profile.profile.as_deref(), &host)?;
    if let Some(message) = &profile.note {
        note(message);
    }
    let tlb = match args.pcid {
        Some(Switch::On) => Tlb::Kept,
        Some(Switch::Off) => Tlb::Flushed,
        None => host.tlb(),
    };
    let model = CostModel::new(&host, profile.profile.as_ref());
    let workload = typed_workload(args);
    if workload.entries.sum() > MOST_ENTRIES_PER_S {
        note(
            "no one CPU enters the kernel that often; divide a host's rates by its number of busy CPUs",
        );
    }
    let charge = model.charge_at(tlb, &workload, args.rates_from == RatesFrom::KptiOn);
    let loss_pct = charge.ns * (100.0 / workload.busy_ns);
    let estimate = Estimate {
        cpu_pct: loss_pct.mid,
        loss_pct: Some(loss_pct),
        basis: model.prices(tlb).basis,
        quality: Quality::Exact,
    };
    if args.format == TextOrJson::Json {
        return print(&json::line(&json::estimate(&estimate)));
    }
    let causes =
        Breakdown::of(charge, &workload.entries, model.prices(tlb)).causes(estimate.cpu_pct);
    print(&text::estimate(&estimate, &describe(args, tlb), &causes))
}

fn typed_workload(args: &args::Estimate) -> Workload {
    let mut workload = Workload::of_syscalls(args.syscalls);
    workload.entries[Entry::Switch] = args.cswch;
    workload.entries[Entry::Fault] = args.faults;
    workload.working_set = args.wss.map(|size| Memory {
        small_page_bytes: size as f64,
        huge_page_bytes: 0.0,
    });
    workload
}

fn describe(args: &args::Estimate, tlb: Tlb) -> String {
    let seen = if args.rates_from == RatesFrom::KptiOn {
        "on"
    } else {
        "off"
    };
    let with = if tlb == Tlb::Kept { "with" } else { "without" };
    let size = args
        .wss
        .map_or("unknown size".into(), |size| bytes(size as f64));
    format!(
        "{} syscalls, {} switches and {} faults a second on a busy CPU, seen with KPTI {seen};\n\
         {with} PCID, and a working set of {size}",
        count(args.syscalls),
        count(args.cswch),
        count(args.faults),
    )
}

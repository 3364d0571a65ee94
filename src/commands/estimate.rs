//! `kptitop estimate`: the model on typed rates, for one busy CPU.

use anyhow::Result;

use super::args::{self, RatesFrom, Switch, TextOrJson};
use super::profile_choice::choose_profile;
use super::streams::{note, print};
use crate::analysis::report::Causes;
use crate::cost::{CostModel, Estimate, Span, Workload};
use crate::host::{self, Root};
use crate::model::entry::{Entry, PerEntry};
use crate::model::host::Tlb;
use crate::model::value::Quality;
use crate::output::{json, text};
use crate::text::human::{bytes, count};

const MOST_ENTRIES_PER_S: f64 = 20e6;

pub fn run(args: &args::Estimate) -> Result<()> {
    let host = host::read(&Root::live());
    let profile = choose_profile(args.profile.profile.as_deref(), &host)?;
    profile.note.iter().for_each(|message| note(message));
    let tlb = args.pcid.map_or(host.tlb(), |pcid| {
        if pcid == Switch::On {
            Tlb::Kept
        } else {
            Tlb::Flushed
        }
    });
    let model = CostModel::new(&host, profile.profile.as_ref());
    let prices = model.prices(tlb);

    let mut workload = Workload {
        tlb_entries: args.wss.map(|size| size as f64 / 4096.0),
        ..Workload::of_syscalls(args.syscalls)
    };
    (
        workload.entries[Entry::Switch],
        workload.entries[Entry::Fault],
    ) = (args.cswch, args.faults);
    if workload.entries.sum() > MOST_ENTRIES_PER_S {
        note(
            "no one CPU enters the kernel that often; divide a host's rates by its number of busy CPUs",
        );
    }
    let (charge, seen) = match args.rates_from {
        RatesFrom::KptiOn => (prices.already_paid(&workload), "on"),
        RatesFrom::KptiOff => (prices.would_pay(&workload, Span::default()), "off"),
    };
    let loss_pct = charge.ns * (100.0 / workload.busy_ns);
    let estimate = Estimate {
        cpu_pct: loss_pct.mid,
        loss_pct: Some(loss_pct),
        basis: prices.basis,
        quality: Quality::Exact,
    };
    if args.format == TextOrJson::Json {
        return print(&json::line(&json::estimate(&estimate)));
    }
    let by_entry_ns = PerEntry::from_fn(|entry| {
        workload.entries[entry] * prices.entry_ns[entry].mid * charge.list_share
    });
    let causes = Causes::sharing(
        estimate.cpu_pct,
        &by_entry_ns,
        workload.entries.sum() * charge.refill_ns,
    );
    let inputs = format!(
        "{} syscalls, {} switches and {} faults a second on a busy CPU, seen with KPTI {seen};\n{} PCID, and a working set {}",
        count(args.syscalls),
        count(args.cswch),
        count(args.faults),
        if tlb == Tlb::Kept { "with" } else { "without" },
        args.wss.map_or("of unknown size".into(), |size| format!(
            "of {}",
            bytes(size as f64)
        )),
    );
    print(&text::estimate(&estimate, &inputs, &causes))
}

//! The microbenchmark, which gives a `Profile`, and the load that holds one point of it.

mod basket;
mod code;
mod conditions;
pub mod confidence;
pub mod load;
mod memory;
mod sweep;
mod timing;
pub mod trial;

use std::time::Duration;

use anyhow::Result;

use crate::model::host::Host;
use crate::model::profile::{self, Pattern, Profile, Series, SweepPoint};
use crate::sys::process::unix_ms_now;
use crate::text::human::bytes;
use basket::Basket;
use conditions::Conditions;
use memory::{Flusher, Reader};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// How hard a run works. The entries are timed between the sweep's series, so a passing
/// disturbance spoils only some of their rounds.
struct Effort {
    working_sets: &'static [(Pattern, u64)],
    sweep_rounds: usize,
    basket_time_per_series: Duration,
}

const QUICK: Effort = Effort {
    working_sets: &[
        (Pattern::Hot, 4 * MIB),
        (Pattern::Hot, 256 * KIB),
        (Pattern::Hot, 128 * MIB),
        (Pattern::Stream, 128 * MIB),
    ],
    sweep_rounds: 11,
    basket_time_per_series: Duration::from_millis(450),
};
const FULL: Effort = Effort {
    working_sets: &[
        (Pattern::Hot, 4 * MIB),
        (Pattern::Hot, 256 * KIB),
        (Pattern::Hot, MIB),
        (Pattern::Hot, 32 * MIB),
        (Pattern::Hot, 128 * MIB),
        (Pattern::Stream, MIB),
        (Pattern::Stream, 32 * MIB),
        (Pattern::Stream, 128 * MIB),
        (Pattern::Stream, 512 * MIB),
    ],
    sweep_rounds: 31,
    basket_time_per_series: Duration::from_millis(900),
};

/// `progress` gets the share done and the profile so far.
pub fn run(
    host: &Host,
    quick: bool,
    cpus: Option<&[u32]>,
    mut progress: impl FnMut(f64, &Profile),
) -> Result<Profile> {
    let effort = if quick { QUICK } else { FULL };
    let mut profile = Profile {
        format: profile::FORMAT.into(),
        version: profile::VERSION,
        created_unix_ms: unix_ms_now(),
        quick,
        host: host.clone(),
        entries: Default::default(),
        sweep: Vec::new(),
        doubts: Vec::new(),
        notes: Vec::new(),
        baseline: None,
    };
    let conditions = Conditions::pin(cpus)?;
    let mut basket = Basket::new(&mut profile.notes)?;
    let mut flusher = Flusher::new()?;
    let both_page_sizes = |&(pattern, working_set_bytes)| {
        [false, true].map(|huge_pages| Series {
            pattern,
            working_set_bytes,
            huge_pages,
        })
    };
    let [no_working_set, code] = [Pattern::Hot, Pattern::Code].map(|pattern| Series {
        pattern,
        working_set_bytes: 0,
        huge_pages: false,
    });
    let all_series: Vec<Series> = effort
        .working_sets
        .iter()
        .flat_map(both_page_sizes)
        .chain([no_working_set])
        .collect();
    for (done, &series) in all_series.iter().enumerate() {
        basket.time_for(effort.basket_time_per_series)?;
        profile.entries = basket.timings();
        // Much rests on this one point, so it is timed again and again, and the least disturbed is kept.
        let timed = sweep::measure(
            code,
            &mut Reader::new(code)?,
            &mut flusher,
            2 * effort.sweep_rounds,
        )?
        .pop();
        let kept = profile
            .sweep
            .iter()
            .position(|point| point.series == code)
            .map(|at| profile.sweep.remove(at));
        let total_ns = |point: &SweepPoint| {
            point.after_nothing_ns + point.after_syscall_ns + point.after_flush_ns.unwrap_or(0.0)
        };
        profile.sweep.extend(
            timed
                .into_iter()
                .chain(kept)
                .min_by(|a, b| total_ns(a).total_cmp(&total_ns(b))),
        );
        progress(done as f64 / all_series.len() as f64, &profile);
        match prepare(series) {
            Ok(mut reader) => profile.sweep.extend(sweep::measure(
                series,
                &mut reader,
                &mut flusher,
                effort.sweep_rounds,
            )?),
            Err(why) if profile.notes.contains(&why) => {}
            Err(why) => profile.notes.push(why),
        }
    }
    if host.flushes_at_each_entry() {
        profile.notes.push(
            "each syscall flushes the TLB here, so refill is timed against no call, and the PCID curves are modelled"
                .into(),
        );
    }
    if profile.refill_per_page_ns().is_none() {
        profile
            .notes
            .push("a flush made no difference that could be timed, so the published refill cost stays in use".into());
    }
    profile.doubts = conditions.doubts(profile.noise_pct());
    progress(1.0, &profile);
    Ok(profile)
}

fn prepare(series: Series) -> Result<Reader, String> {
    let reader = Reader::new(series).map_err(|error| {
        format!(
            "{} was left out: {error:#}",
            bytes(series.working_set_bytes as f64)
        )
    })?;
    if series.huge_pages && !reader.has_huge_pages() {
        return Err(
            "the kernel granted no huge pages (see /sys/kernel/mm/transparent_hugepage), so those curves are missing"
                .into(),
        );
    }
    Ok(reader)
}

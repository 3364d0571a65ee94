//! Loss against entry rate: the lines of the Curve view and of `bench`'s plot.

use super::{CostModel, Span, Workload, published};
use crate::model::entry::Entry;
use crate::model::host::{Host, KptiState, Tlb};
use crate::model::profile::{Pattern, Profile, Series, SweepPoint};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The host does this, and it was timed.
    Measured,
    /// The TLB was flushed on purpose and the refill timed; the page-table switch is modelled.
    Emulated,
    Modelled,
    Published,
}

impl Origin {
    pub fn name(self) -> &'static str {
        match self {
            Self::Measured => "measured",
            Self::Emulated => "emulated",
            Self::Modelled => "modelled",
            Self::Published => "published",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Curve {
    pub tlb: Tlb,
    /// `None` for the published curves.
    pub series: Option<Series>,
    pub origin: Origin,
    /// Entries per busy second, as the host would show them now, and percent lost.
    pub points: Vec<(f64, f64)>,
}

impl Curve {
    pub fn label(&self) -> String {
        let tlb = if self.tlb == Tlb::Kept {
            "PCID"
        } else {
            "no PCID"
        };
        let pages = self.series.map_or("", |series| {
            if series.huge_pages {
                ", huge pages"
            } else {
                ", small pages"
            }
        });
        format!("{tlb}{pages} ({})", self.origin.name())
    }
}

pub const RATE_RANGE_PER_S: (f64, f64) = (1e3, 1e7);

/// The published curves, for an unknown working set.
pub fn published(host: &Host) -> [Curve; 2] {
    [Tlb::Flushed, Tlb::Kept].map(|tlb| {
        let prices = published::prices(tlb);
        let point = |step: i32| {
            let workload =
                Workload::of_syscalls(RATE_RANGE_PER_S.0 * 10f64.powf(f64::from(step) / 8.0));
            let charge = match host.kpti {
                KptiState::On => prices.already_paid(&workload),
                _ => prices.would_pay(&workload, Span::default()),
            };
            (
                workload.entries.sum(),
                100.0 * charge.ns.mid / workload.busy_ns,
            )
        };
        Curve {
            tlb,
            series: None,
            origin: Origin::Published,
            points: (0..=32).map(point).collect(),
        }
    })
}

/// The working sets that a profile swept, with the one that shows refill best first.
pub fn working_sets(profile: &Profile) -> Vec<(Pattern, u64)> {
    let mut sets: Vec<_> = profile
        .sweep
        .iter()
        .map(|p| (p.series.pattern, p.series.working_set_bytes))
        .collect();
    sets.sort_by_key(|&(pattern, bytes)| (bytes != 4 << 20, pattern != Pattern::Hot, bytes));
    sets.dedup();
    sets.retain(|&(_, bytes)| bytes > 0);
    sets
}

/// The curves of one working set: with and without PCID, on small and on huge pages.
pub fn calibrated(profile: &Profile, (pattern, working_set_bytes): (Pattern, u64)) -> Vec<Curve> {
    let host = &profile.host;
    let model = CostModel::new(host, Some(profile));
    let switch_ns = |tlb| model.prices(tlb).entry_ns[Entry::Null].mid;
    let paid_ns = if host.kpti == KptiState::On {
        switch_ns(host.tlb())
    } else {
        0.0
    };
    let call_ns =
        (profile.entry_ns(Entry::Null).unwrap_or(0.0) - paid_ns).max(published::FASTEST_SYSCALL_NS);
    let mut curves = Vec::new();
    for (tlb, huge_pages) in [
        (Tlb::Flushed, false),
        (Tlb::Flushed, true),
        (Tlb::Kept, false),
        (Tlb::Kept, true),
    ] {
        let origin = match (host.kpti == KptiState::On && host.tlb() == tlb, tlb) {
            (true, _) => Origin::Measured,
            (false, Tlb::Flushed) => Origin::Emulated,
            (false, Tlb::Kept) => Origin::Modelled,
        };
        let point = |point: &SweepPoint| {
            let refill_ns = match (tlb, origin) {
                (Tlb::Flushed, _) => point.refill_ns(host)?,
                (Tlb::Kept, Origin::Measured) => {
                    (point.after_syscall_ns - point.after_nothing_ns).max(0.0)
                }
                (Tlb::Kept, _) => 0.0,
            };
            let (cost_ns, work_ns) = (switch_ns(tlb) + refill_ns, call_ns + point.after_nothing_ns);
            let period_ns = if host.kpti == KptiState::On {
                work_ns + cost_ns
            } else {
                work_ns
            };
            Some((1e9 / period_ns, 100.0 * cost_ns / (work_ns + cost_ns)))
        };
        let series = Series {
            pattern,
            working_set_bytes,
            huge_pages,
        };
        let mut points: Vec<_> = profile
            .sweep
            .iter()
            .filter(|p| p.series == series)
            .filter_map(point)
            .collect();
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
        if !points.is_empty() {
            curves.push(Curve {
                tlb,
                series: Some(series),
                origin,
                points,
            });
        }
    }
    curves
}

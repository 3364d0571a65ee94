//! What `kptitop bench` ends with: its tables and its plot.

use super::plot::{Plot, curve_tag};
use crate::cost::{Basis, CostModel, curve};
use crate::model::entry::Entry;
use crate::model::host::KptiState;
use crate::model::profile::{Pattern, Profile, SweepPoint};
use crate::text::human::{bytes, count, nanos, percent};

pub fn working_set_label((pattern, size): (Pattern, u64)) -> String {
    format!(
        "{} {}",
        bytes(size as f64),
        if pattern == Pattern::Hot {
            "hot"
        } else {
            "streamed"
        }
    )
}

pub fn text(profile: &Profile, unicode: bool) -> String {
    let mut lines = vec![
        super::text::host_phrases(&profile.host).join("  "),
        String::new(),
    ];
    lines.extend(entries(profile));
    lines.push(String::new());
    lines.extend(refill(profile));
    if let Some(&set) = curve::working_sets(profile).first() {
        let curves = [
            curve::calibrated(profile, set),
            curve::published(&profile.host).into(),
        ]
        .concat();
        lines.push(format!(
            "\nLoss against syscalls a second on one CPU, with {}",
            working_set_label(set)
        ));
        lines.extend(Plot::of_curves(&curves).text(78, 14, unicode));
        let legend: Vec<String> = curves
            .iter()
            .enumerate()
            .map(|(at, curve)| format!("  {} {:36}", curve_tag(at), curve.label()))
            .collect();
        lines.extend(
            legend
                .chunks(2)
                .map(|pair| pair.concat().trim_end().to_owned()),
        );
    }
    lines.extend(profile.notes.iter().map(|note| format!("Note: {note}.")));
    lines.join("\n") + "\n"
}

fn entries(profile: &Profile) -> Vec<String> {
    let model = CostModel::new(&profile.host, Some(profile));
    let prices = model.prices(model.tlb);
    let share_title = match (profile.host.kpti, prices.basis) {
        (KptiState::On, Basis::Paired) => "KPTI'S SHARE (paired)",
        (KptiState::On, _) => "KPTI'S SHARE (bounded from one boot)",
        _ => "KPTI WOULD ADD (published)",
    };
    let line = |(entry, timing): (&Entry, &crate::model::profile::Timing)| {
        let share = prices.entry_ns[*entry];
        let noise = format!("{}%", percent(timing.noise_pct));
        format!(
            "{:16}{:>9}{noise:>8}  {:>8}  ({} to {})",
            entry.label(),
            nanos(timing.ns),
            nanos(share.mid),
            nanos(share.low),
            nanos(share.high)
        )
    };
    [format!(
        "{:16}{:>9}{:>8}    {share_title}",
        "KERNEL ENTRY", "IN ALL", "NOISE"
    )]
    .into_iter()
    .chain(profile.entries.iter().map(line))
    .collect()
}

/// For each working set and page size, the point nearest to a busy server's rate.
fn refill(profile: &Profile) -> Vec<String> {
    const TYPICAL_GAP_NS: f64 = 4_000.0;
    let distance = |point: &SweepPoint| {
        (point.after_nothing_ns.max(1.0) / TYPICAL_GAP_NS)
            .ln()
            .abs()
    };
    let mut lines = vec![format!(
        "{:18}{:>6}{:>10}{:>12}{:>14}{:>8}",
        "WORKING SET", "PAGES", "CALLS/s", "EACH READ", "FLUSH ADDS", "NOISE"
    )];
    let mut series: Vec<&[SweepPoint]> = profile
        .sweep
        .chunk_by(|a, b| a.series == b.series)
        .collect();
    series.sort_by_key(|points| {
        points
            .first()
            .map(|p| (p.series.pattern != Pattern::Hot, p.series.working_set_bytes))
    });
    for point in series.into_iter().filter_map(|points| {
        points
            .iter()
            .min_by(|a, b| distance(a).total_cmp(&distance(b)))
    }) {
        let series = point.series;
        let set = match series.pattern {
            Pattern::Code => "varied code".into(),
            _ if series.working_set_bytes == 0 => "none".into(),
            pattern => working_set_label((pattern, series.working_set_bytes)),
        };
        let per_s = count(
            1e9 / (point.after_nothing_ns + profile.entry_ns(Entry::Null).unwrap_or(0.0)).max(1.0),
        );
        let each = if point.reads == 0 {
            "-".into()
        } else {
            nanos(point.after_nothing_ns / f64::from(point.reads))
        };
        let noise_ns = point.after_nothing_ns * point.noise_pct / 100.0;
        let added = point.refill_ns(&profile.host).map_or("-".into(), |ns| {
            if ns > noise_ns.max(1.0) {
                nanos(ns)
            } else {
                "in noise".into()
            }
        });
        let pages = if series.huge_pages { "huge" } else { "small" };
        lines.push(format!(
            "{set:18}{pages:>6}{per_s:>10}{each:>12}{added:>14}{:>7}%",
            percent(point.noise_pct)
        ));
    }
    lines
}

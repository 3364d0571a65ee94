//! Prices from a profile: bounded from one boot, or by difference from a boot without KPTI.

use super::prices::Prices;
use super::published::{self, FASTEST_SYSCALL_NS, OTHER_MITIGATIONS_NS};
use super::refill::{ColdCode, Refill};
use super::{Basis, Span};
use crate::model::entry::{Entry, PerEntry};
use crate::model::host::{KptiState, Tlb};
use crate::model::profile::Profile;

/// How a program's own code may compare with the benchmark's stand-in for it.
const CODE_UNLIKENESS: Span = Span::new(0.3, 1.0, 2.0);

pub fn prices(profile: &Profile, tlb: Tlb) -> Prices {
    let mut prices = Prices {
        basis: Basis::Calibrated,
        ..published::prices(tlb)
    };
    if let (Tlb::Flushed, Some(per_page_ns)) = (tlb, profile.refill_per_page_ns()) {
        prices.refill = refill_at(prices.refill, per_page_ns);
    }
    let (whole_ns, code) = (
        whole_entry_ns(profile),
        profile.cold_code().filter(|_| tlb == Tlb::Flushed),
    );
    let mut priced_ns = whole_ns;
    // A profile shows the cost of page-table switches only as the host was making them.
    if profile.host.kpti == KptiState::On && profile.host.tlb() == tlb {
        prices.entry_ns = match &profile.baseline {
            Some(baseline) => {
                let noise = (profile.noise_pct().unwrap_or(0.0)
                    + baseline.noise_pct().unwrap_or(0.0))
                    / 100.0;
                prices.basis = Basis::Paired;
                PerEntry::from_fn(|entry| {
                    paired(entry, &whole_ns, &whole_entry_ns(baseline), noise)
                })
            }
            None => {
                let null_ns =
                    share_of_null(profile, whole_ns[Entry::Null], prices.entry_ns[Entry::Null]);
                let share = share_beyond_null(
                    tlb,
                    code.map(|(warm_ns, added_ns)| added_ns / (warm_ns + added_ns)),
                );
                let beyond_ns = |entry| {
                    if entry == Entry::Switch {
                        0.0
                    } else {
                        (whole_ns[entry] - whole_ns[Entry::Null]).max(0.0)
                    }
                };
                PerEntry::from_fn(|entry| null_ns + share * beyond_ns(entry))
            }
        };
        priced_ns =
            PerEntry::from_fn(|entry| (whole_ns[entry] - prices.entry_ns[entry].mid).max(0.0));
    }
    prices.cold_code = code.map(|(warm_ns, added_ns)| ColdCode {
        slowdown: CODE_UNLIKENESS * (added_ns / warm_ns),
        most_ns: CODE_UNLIKENESS * added_ns,
        priced_ns,
    });
    prices
}

/// An entry that was not timed is taken to cost what a null syscall does, the least that it can.
pub fn whole_entry_ns(profile: &Profile) -> PerEntry<f64> {
    PerEntry::from_fn(|entry| {
        profile
            .entry_ns(entry)
            .or(profile.entry_ns(Entry::Null))
            .unwrap_or(0.0)
    })
}

/// The published refill on a host whose page walks are slower or faster: the same pages, at its price.
fn refill_at(published: Refill, per_page_ns: f64) -> Refill {
    let factor = per_page_ns / published.per_page_ns;
    Refill {
        near_ns: published.near_ns * factor,
        far_ns: published.far_ns * factor,
        knee_ns: published.knee_ns * factor,
        per_page_ns,
        ..published
    }
}

/// KPTI's part of a timed null syscall: what is left after the call itself and the other mitigations.
fn share_of_null(profile: &Profile, whole_ns: f64, published_ns: Span) -> Span {
    let is_active = |words: &str| {
        profile
            .host
            .mitigations
            .values()
            .any(|s| s.starts_with("Mitigation") && s.contains(words))
    };
    let others = OTHER_MITIGATIONS_NS
        .iter()
        .filter(|(words, _)| is_active(words));
    let others_ns = others.fold(Span::default(), |sum, (_, ns)| sum + *ns);
    let most_ns = (whole_ns - FASTEST_SYSCALL_NS).max(0.0);
    // A slow host's own call is slow too, so it is allowed a share as well as a fixed time.
    let left = |call_ns: f64, call_share: f64, others_ns: f64| {
        whole_ns - call_ns.max(whole_ns * call_share) - others_ns
    };
    Span::new(
        left(2.0 * FASTEST_SYSCALL_NS, 0.3, others_ns.high),
        left(1.2 * FASTEST_SYSCALL_NS, 0.1, others_ns.mid),
        most_ns - others_ns.low,
    )
    .zip(
        Span::new(0.8 * published_ns.low, published_ns.low, published_ns.mid),
        |ns, least| ns.max(least).min(most_ns),
    )
}

/// KPTI's part of what an entry takes beyond a null syscall. With the TLB flushed, the kernel misses
/// on each of its own pages, so a longer path pays more; one boot can only bound how much.
fn share_beyond_null(tlb: Tlb, share_in_user_code: Option<f64>) -> Span {
    // Gregg's page fault takes 1,644 ns more than his null syscall without PCID, 183 ns of it from
    // KPTI; with PCID it is 37 ns of 1,498. Kernel code is mostly on huge pages, so it suffers less
    // than the user code that was timed here: the guess lies between the two.
    match tlb {
        Tlb::Kept => Span::new(0.0, 0.025, 0.1),
        Tlb::Flushed => Span::new(0.05, (0.11 + share_in_user_code.unwrap_or(0.11)) / 2.0, 0.9),
    }
}

fn paired(entry: Entry, with_ns: &PerEntry<f64>, without_ns: &PerEntry<f64>, noise: f64) -> Span {
    /// Real calls of one kind differ from the one that was timed.
    const UNLIKENESS: f64 = 0.25;
    let added = |entry: Entry| with_ns[entry] - without_ns[entry];
    // No entry can escape the two page-table switches of a null syscall; a context switch is no entry.
    let least_ns = if entry == Entry::Switch {
        0.0
    } else {
        added(Entry::Null).max(0.0)
    };
    let mid = added(entry).max(least_ns);
    let doubt_ns = mid * UNLIKENESS + with_ns[entry] * noise;
    Span::new(
        (mid - doubt_ns).max(least_ns * (1.0 - UNLIKENESS)),
        mid,
        mid + doubt_ns,
    )
}

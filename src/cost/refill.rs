//! What a program pays after an entry to get its own pages back into the TLB.

use super::Span;
use crate::model::entry::PerEntry;

/// The cost grows with the time between entries, since more pages are touched, until the TLB or the
/// working set is covered.
#[derive(Clone, Copy, Debug)]
pub struct Refill {
    /// The few code and data pages that are touched at once.
    pub near_ns: Span,
    /// The rest, as a share of a long gap, and its ceiling.
    pub far_share: Span,
    pub far_ns: Span,
    pub per_page_ns: f64,
    /// The gap at which half of `far_share` applies. Any longer, and a loss could fall as the rate rises.
    pub knee_ns: f64,
}

impl Refill {
    /// Those few pages take at most this share of a short gap.
    const NEAR_SHARE: Span = Span::new(0.03, 0.3, 0.9);

    /// `code_ns` is what a calibration says of the near pages; the larger figure counts.
    pub fn after(&self, gap_ns: Span, code_ns: Span, tlb_entries: Option<f64>) -> Span {
        let near = Self::NEAR_SHARE
            .zip(gap_ns, |share, gap| share * gap)
            .zip(self.near_ns, f64::min);
        let far = self.far_share.zip(gap_ns, |share, gap| {
            share * gap * gap / (gap + self.knee_ns)
        });
        let refill = near.zip(code_ns, f64::max) + far.zip(self.far_ns, f64::min);
        match tlb_entries {
            Some(entries) => refill.zip(
                Span::new(0.5, 1.0, 2.0) * (entries * self.per_page_ns),
                f64::min,
            ),
            None => refill,
        }
    }
}

/// Between syscalls a real program runs through much code once, and all of it starts cold. A tight
/// benchmark loop has none of that.
#[derive(Clone, Debug)]
pub struct ColdCode {
    /// The time added for each unit of time that such code takes, and the most that is added.
    pub slowdown: Span,
    pub most_ns: Span,
    /// What each timed entry takes without KPTI. Its price covers that part of a gap already.
    pub priced_ns: PerEntry<f64>,
}

impl ColdCode {
    /// The cost per entry of this mix, given the gap. A fault or an interrupt breaks into a loop, so
    /// only syscalls count.
    pub fn by_gap(&self, entries: &PerEntry<f64>) -> impl Fn(Span) -> Span {
        let priced_ns = entries
            .iter()
            .map(|(entry, count)| count * self.priced_ns[entry])
            .sum::<f64>()
            / entries.sum();
        let most_ns = self.most_ns * (entries.syscalls() / entries.sum());
        move |gap_ns| {
            self.slowdown
                .zip(gap_ns, |slowdown, gap| {
                    slowdown * (gap - priced_ns).max(0.0)
                })
                .zip(most_ns, f64::min)
        }
    }
}

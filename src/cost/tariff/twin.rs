//! The joint price of the mitigations that a baseline boot ran without.

use super::{Rate, rates_of};
use crate::cost::calibrated::paired_ns;
use crate::model::entry::Entry;
use crate::model::mitigation::{Defences, Mitigation, Trigger};
use crate::model::profile::Profile;
use crate::model::span::Span;

/// How a real program's kernel work may compare with the benchmark's short, hot paths.
const WORK_UNLIKENESS: f64 = 1.5;

#[derive(Clone, Debug)]
pub struct Twin {
    pub members: Vec<Mitigation>,
    pub entry_ns: Span,
    pub switch_ns: Span,
    /// The share of the kernel's work, as it runs now, that is due to them.
    pub share_of_work: Span,
}

impl Twin {
    /// `None` without a baseline, or with one that differs in KPTI alone.
    pub fn of(profile: &Profile) -> Option<Self> {
        let baseline = profile.baseline.as_deref()?;
        if profile.kpti_baseline().is_some() {
            return None;
        }
        let [here, there] = [profile, baseline].map(|it| Defences::of(&it.host));
        let mut twin = Self {
            members: here.timed_beyond(&there),
            entry_ns: paired_ns(profile, baseline, Entry::Null),
            switch_ns: Span::default(),
            share_of_work: share_of_work(profile, baseline),
        };
        if is_timed_in_both(profile, baseline, Entry::Switch) {
            twin.switch_ns = paired_ns(profile, baseline, Entry::Switch);
        }
        let replacements = there.timed_beyond(&here);
        for rate in rates_of(&baseline.host, &there, Some(baseline)) {
            if replacements.contains(&rate.mitigation) {
                twin.add_back(&rate);
            }
        }
        Some(twin)
    }

    /// The difference is short by whatever the baseline ran in their place.
    fn add_back(&mut self, rate: &Rate) {
        self.entry_ns += rate.per_syscall_ns();
        for (trigger, price) in &rate.prices {
            let price = price.unwrap_or_default();
            match trigger {
                Trigger::Switch => self.switch_ns += price,
                Trigger::KernelWork => self.share_of_work += price.map(|it| it / (1.0 + it)),
                _ => {}
            }
        }
    }
}

fn is_timed_in_both(profile: &Profile, baseline: &Profile, entry: Entry) -> bool {
    profile.entries.contains_key(&entry) && baseline.entries.contains_key(&entry)
}

/// Over all the kinds of entry, what they gained beyond the null syscall's gain.
fn share_of_work(profile: &Profile, baseline: &Profile) -> Span {
    let beyond_null_ns = |side: &Profile| {
        let null_ns = side.entry_ns(Entry::Null).unwrap_or(0.0);
        let mut sum_ns = 0.0;
        for (&entry, timing) in &side.entries {
            if entry != Entry::Switch && is_timed_in_both(profile, baseline, entry) {
                sum_ns += (timing.ns - null_ns).max(0.0);
            }
        }
        sum_ns
    };
    let share = (1.0 - beyond_null_ns(baseline) / beyond_null_ns(profile).max(1.0)).max(0.0);
    let noise = (profile.noise_pct().unwrap_or(0.0) + baseline.noise_pct().unwrap_or(0.0)) / 100.0;
    Span::new(share - noise, share, share + noise)
        .widened(WORK_UNLIKENESS)
        .map(|share| share.clamp(0.0, 1.0))
}

//! From repeated timings to one figure and its noise.

use crate::model::profile::Timing;

/// Disturbances only ever add time, so the lower quartile is steadier than the mean, and unlike the
/// minimum it does not fall as rounds are added. Noise is half the spread of the middle half.
pub fn summarize(timings_ns: &[f64]) -> Option<Timing> {
    let mut sorted = timings_ns.to_vec();
    sorted.sort_by(f64::total_cmp);
    let quartile = |number: usize| sorted.get(sorted.len().saturating_sub(1) * number / 4).copied();
    Some(Timing { ns: quartile(1)?, noise_pct: 50.0 * (quartile(3)? - quartile(1)?) / quartile(2)?.max(1.0) })
}

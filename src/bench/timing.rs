//! From repeated timings to one figure and its noise.

use crate::model::profile::Timing;

/// Disturbances only ever add time, so a low rank is steadier than the mean, and unlike the minimum
/// it does not fall as rounds are added. Among a few rounds it takes the lower quartile. Hundreds
/// allow the fastest twentieth, which holds even if a neighbour shares the core most of the time.
/// Noise is half the spread of the middle half.
pub fn summarize(timings_ns: &[f64]) -> Option<Timing> {
    const MANY_ROUNDS: usize = 100;
    let mut sorted = timings_ns.to_vec();
    sorted.sort_by(f64::total_cmp);
    let percentile = |pct: usize| {
        sorted
            .get(sorted.len().saturating_sub(1) * pct / 100)
            .copied()
    };
    Some(Timing {
        ns: percentile(if sorted.len() < MANY_ROUNDS { 25 } else { 5 })?,
        usual_ns: percentile(50),
        noise_pct: 50.0 * (percentile(75)? - percentile(25)?) / percentile(50)?.max(1.0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_that_is_mostly_shared_gives_the_undisturbed_time() {
        let timings_ns: Vec<f64> = (0..400)
            .map(|round| if round % 10 == 0 { 200.0 } else { 310.0 })
            .collect();
        assert_eq!(summarize(&timings_ns).map(|timing| timing.ns), Some(200.0));
        assert!(summarize(&[]).is_none());
    }
}

//! How a process's CPU time fell inside and outside the probe's windows.

use super::Draft;
use super::scaling::Exposure;
use crate::collect::probe::Watch;
use crate::model::sample::{CpuShare, Source};
use crate::sources::procfs::cpu_time::StolenShares;

/// The share of a process's time on its CPUs that the hypervisor left to it.
fn unstolen_share(shares: &[CpuShare], stolen_shares: &StolenShares) -> f64 {
    let stolen_ns =
        |share: &CpuShare| share.cpu_ns as f64 * stolen_shares.get(&share.cpu).unwrap_or(&0.0);
    let timed_ns: u64 = shares.iter().map(|share| share.cpu_ns).sum();
    1.0 - shares.iter().map(stolen_ns).sum::<f64>() / timed_ns.max(1) as f64
}

pub(super) fn exposure(
    draft: &Draft,
    watch: &Watch,
    duty: f64,
    elapsed_ns: u64,
    stolen_shares: &StolenShares,
) -> Exposure {
    /// How far the probe's cost to a process can be from what was timed.
    const COST_DOUBT: f64 = 0.3;
    let shares = &draft.process.live.by_cpu;
    // The hooks' times include steal, and /proc's do not.
    let unstolen = unstolen_share(shares, stolen_shares);
    let cpu_ns = draft.process.cpu_ns.unwrap_or(0) as f64
        * if draft.process.live.placed_exactly {
            unstolen
        } else {
            1.0
        };
    let calls = shares.iter().map(CpuShare::calls).sum::<u64>() as f64;
    let (mut watched_ns, mut probes) = match watch.sample.source {
        _ if watch.unbroken => (cpu_ns, calls),
        Source::Bpf => (
            draft.watched_ns as f64 * unstolen,
            calls + draft.watched_switches as f64 * watch.switch_cost,
        ),
        // perf does not tell who ran in a window. Only a process with no time to spare was slowed.
        _ if cpu_ns > 0.85 * elapsed_ns as f64 => (cpu_ns * duty, calls),
        _ => (cpu_ns * duty, 0.0),
    };
    let unwatched_ns = (cpu_ns - watched_ns).max(0.0);
    // A process that keeps a pace does as much in a window as outside one. Where that agrees with
    // taking the probe's cost out, it is the better figure, as it does not rest on that cost.
    let (paced_ns, probe_ns) = (
        unwatched_ns * duty / (1.0 - duty),
        probes * watch.call_cost_ns,
    );
    if (watched_ns - probe_ns - paced_ns).abs() < COST_DOUBT * probe_ns {
        (watched_ns, probes) = (paced_ns, 0.0);
    }
    Exposure {
        watched_ns,
        probes,
        unwatched_ns,
        short_lived: draft.short_lived,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::process;
    use crate::model::sample::ProbeSample;

    #[test]
    fn steal_is_left_out_of_both_times_whichever_clock_gave_them() {
        let watch = Watch {
            ledger: Default::default(),
            sample: ProbeSample {
                source: Source::Bpf,
                ..ProbeSample::default()
            },
            unbroken: false,
            one_window: false,
            call_cost_ns: 0.0,
            null_syscall_ns: 0.0,
            switch_cost: 0.0,
        };
        let half_stolen = StolenShares::from_iter([(0, 0.0), (3, 0.5)]);
        for (by_hooks, cpu_pct) in [(true, 100.0), (false, 50.0)] {
            let mut process = process(7, "worker", cpu_pct, &[]);
            process.live.by_cpu = vec![CpuShare {
                cpu: 3,
                cpu_ns: 1_000_000_000,
                ..CpuShare::default()
            }];
            process.live.placed_exactly = by_hooks;
            let draft = Draft {
                process,
                watched_ns: 100_000_000,
                watched_switches: 0,
                short_lived: false,
                unpolled: false,
            };
            let found = exposure(&draft, &watch, 0.1, 1_000_000_000, &half_stolen);
            assert_eq!((found.watched_ns, found.unwatched_ns), (50e6, 450e6));
        }
    }
}

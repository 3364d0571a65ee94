//! Makes the CPUs' figures and the processes' agree.

use rustc_hash::FxHashMap;

use crate::model::sample::{CpuShare, ProcessSample, Sample};
use crate::sources::procfs::cpu_time::StolenShares;

/// Each CPU's syscalls are the sum of its processes', so the rows add up to the total. Its busy
/// time is at least theirs: /proc/stat is sampled at ticks, which a paced process can dodge. But the
/// hooks' clock runs on while the hypervisor has the CPU, so stolen time comes off the processes.
pub fn reconcile(sample: &mut Sample, stolen_shares: &StolenShares) {
    let mut sums: FxHashMap<u32, (u64, u64)> = FxHashMap::default();
    for process in &sample.processes {
        let weights: u64 = process.live.by_cpu.iter().map(|share| share.cpu_ns).sum();
        let is_placed = process.live.placed_exactly || process.live.by_cpu.len() == 1;
        for share in &process.live.by_cpu {
            let (calls, cpu_ns) = sums.entry(share.cpu).or_default();
            *calls += share.calls();
            *cpu_ns += (process.cpu_ns.filter(|_| is_placed).unwrap_or(0) as f64
                * share.cpu_ns as f64
                / weights.max(1) as f64) as u64;
        }
    }
    let mut excess_shares = FxHashMap::default();
    for cpu in &mut sample.cpus {
        let stolen_ns =
            (stolen_shares.get(&cpu.cpu).unwrap_or(&0.0) * sample.elapsed_ns as f64) as u64;
        let (calls, cpu_ns) = sums.get(&cpu.cpu).copied().unwrap_or_default();
        cpu.syscalls = Some(calls);
        cpu.busy_ns = cpu
            .busy_ns
            .map(|busy_ns| busy_ns.max(cpu_ns.min(sample.elapsed_ns).saturating_sub(stolen_ns)));
        // Steal also delays an idle CPU's waking, and that part is in no process's time.
        let excess_ns = cpu
            .busy_ns
            .map_or(0, |busy_ns| cpu_ns.saturating_sub(busy_ns).min(stolen_ns));
        if excess_ns > 0 && cpu.busy_ns > Some(0) {
            excess_shares.insert(cpu.cpu, excess_ns as f64 / cpu_ns as f64);
        }
    }
    for process in sample
        .processes
        .iter_mut()
        .filter(|process| process.live.placed_exactly)
    {
        take_off_steal(process, &excess_shares);
    }
}

fn take_off_steal(process: &mut ProcessSample, excess_shares: &FxHashMap<u32, f64>) {
    let stolen_from = |share: &CpuShare| {
        excess_shares
            .get(&share.cpu)
            .map_or(0, |part| (part * share.cpu_ns as f64) as u64)
    };
    for share in &mut process.live.by_cpu {
        let stolen_ns = stolen_from(share);
        share.cpu_ns = share.cpu_ns.saturating_sub(stolen_ns);
        process.cpu_ns = process
            .cpu_ns
            .map(|cpu_ns| cpu_ns.saturating_sub(stolen_ns));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{process, sample};

    const MS: u64 = 1_000_000;

    /// Two processes timed at 600 and 200 ms on one CPU. Returns its busy time and theirs.
    fn reconciled_ms(busy_ms: u64, stolen_ms: u64, by_hooks: bool) -> [u64; 3] {
        let timed = |cpu_pct| {
            let mut row = process(7, "worker", cpu_pct, &[]);
            row.live.by_cpu = vec![CpuShare {
                cpu_ns: row.cpu_ns.unwrap(),
                ..CpuShare::default()
            }];
            row.live.placed_exactly = by_hooks;
            row
        };
        let mut sample = sample(1, vec![timed(60.0), timed(20.0)]);
        sample.cpus[0].busy_ns = Some(busy_ms * MS);
        reconcile(
            &mut sample,
            &StolenShares::from_iter([(0, stolen_ms as f64 / 1000.0)]),
        );
        [
            sample.cpus[0].busy_ns,
            sample.processes[0].cpu_ns,
            sample.processes[1].cpu_ns,
        ]
        .map(|ns| ns.unwrap() / MS)
    }

    #[test]
    fn time_stolen_from_running_processes_is_not_theirs() {
        assert_eq!(reconciled_ms(400, 400, true), [400, 300, 100]);
        assert_eq!(reconciled_ms(400, 550, true), [400, 300, 100]);
    }

    #[test]
    fn time_stolen_from_an_idle_cpu_or_already_left_out_changes_nothing() {
        assert_eq!(reconciled_ms(800, 150, true), [800, 600, 200]);
        assert_eq!(reconciled_ms(780, 150, false), [780, 600, 200]);
    }

    #[test]
    fn runs_that_the_ticks_missed_count_as_busy() {
        assert_eq!(reconciled_ms(100, 0, true), [800, 600, 200]);
        assert_eq!(reconciled_ms(0, 900, true), [0, 600, 200]);
    }
}

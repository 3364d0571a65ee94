//! Hardware counter readings to IPC, TLB-walk and cache figures.

use crate::model::counters::Group;
use crate::model::reason::Reason;
use crate::model::sample::{CpuSample, Gap, Sample, total_of};
use crate::model::value::{Measured, Quality, Value, measured};

/// Counts are per interval, as tlbstat prints them.
#[derive(Clone, Debug, PartialEq)]
pub struct Counters {
    pub cycles: Value,
    pub instructions: Value,
    pub ipc: Value,
    pub dtlb_walks: Value,
    pub itlb_walks: Value,
    pub dtlb_walks_per_kinstr: Value,
    pub itlb_walks_per_kinstr: Value,
    pub dtlb_walk_cycles: Value,
    pub itlb_walk_cycles: Value,
    pub dtlb_walk_pct: Value,
    pub itlb_walk_pct: Value,
    pub llc_hit_pct: Value,
}

/// Scaled totals of one group over some CPUs.
#[derive(Clone, Copy, Default)]
struct Totals {
    base: f64,
    events: f64,
    quality: Quality,
}

/// Works out figures for any CPUs of one sample.
pub struct CounterReader<'a> {
    sample: &'a Sample,
    dead: Vec<Group>,
}

impl<'a> CounterReader<'a> {
    pub fn new(sample: &'a Sample) -> Self {
        let mut dead = Group::ALL.to_vec();
        dead.retain(|group| {
            total_of(*group, &sample.cpus).is_some_and(|(total, busy_ns)| total.is_dead(busy_ns))
        });
        Self { sample, dead }
    }

    fn why_not_open(&self, group: Group, cpus: &[&CpuSample]) -> Reason {
        let gap = Gap::of_group(group);
        let is_chosen = cpus.iter().any(|cpu| self.sample.scope.has_cpu(cpu.cpu));
        if is_chosen || self.sample.gaps.contains_key(&gap) {
            self.sample.why_missing(gap)
        } else {
            Reason::CpuNotChosen
        }
    }

    pub fn figures(&self, cpus: &[&CpuSample]) -> Counters {
        let group = |group: Group| match totals(cpus, group) {
            Some(Ok(_)) if self.dead.contains(&group) => Err(Reason::DeadCounter),
            Some(found) => found,
            None => Err(self.why_not_open(group, cpus)),
        };
        let has_shared_llc = || {
            self.sample
                .cpus
                .iter()
                .flat_map(|cpu| &cpu.counters)
                .any(|r| r.group == Group::SharedLlc)
        };
        let llc = match group(Group::Llc) {
            Err(_) if cpus.len() == self.sample.cpus.len() && has_shared_llc() => {
                group(Group::SharedLlc)
            }
            Err(_) if !self.sample.gaps.contains_key(&Gap::Llc) && has_shared_llc() => {
                Err(Reason::CountedPerComplex)
            }
            own => own,
        };
        let [ipc, dtlb, itlb, dtlb_cycles, itlb_cycles] = [
            Group::Ipc,
            Group::DtlbWalks,
            Group::ItlbWalks,
            Group::DtlbCycles,
            Group::ItlbCycles,
        ]
        .map(group);
        let events = |totals: &Result<Totals, Reason>| {
            totals.clone().and_then(|t| measured(t.events, t.quality))
        };
        let ratio = |totals: &Result<Totals, Reason>, scale: f64| match totals.clone()? {
            t if t.base > 0.0 => measured(scale * t.events / t.base, t.quality),
            _ => Err(Reason::NothingRan),
        };
        Counters {
            cycles: ipc.clone().and_then(|t| measured(t.base, t.quality)),
            instructions: events(&ipc),
            ipc: ratio(&ipc, 1.0),
            dtlb_walks: events(&dtlb),
            itlb_walks: events(&itlb),
            dtlb_walks_per_kinstr: ratio(&dtlb, 1e3),
            itlb_walks_per_kinstr: ratio(&itlb, 1e3),
            dtlb_walk_cycles: events(&dtlb_cycles),
            itlb_walk_cycles: events(&itlb_cycles),
            dtlb_walk_pct: ratio(&dtlb_cycles, 100.0),
            itlb_walk_pct: ratio(&itlb_cycles, 100.0),
            // Prefetches can make misses exceed references.
            llc_hit_pct: ratio(&llc, 100.0).map(|miss| Measured {
                value: (100.0 - miss.value).max(0.0),
                ..miss
            }),
        }
    }
}

/// `None` where none of the CPUs has the group open.
fn totals(cpus: &[&CpuSample], group: Group) -> Option<Result<Totals, Reason>> {
    let mut sum = Totals::default();
    let mut opened = 0;
    let mut ran = 0;
    let mut had_turn = false;
    for reading in cpus
        .iter()
        .flat_map(|cpu| &cpu.counters)
        .filter(|reading| reading.group == group)
    {
        opened += 1;
        had_turn |= reading.enabled_ns > 0;
        if reading.running_ns > 0 {
            ran += 1;
            let scale = (reading.enabled_ns as f64 / reading.running_ns as f64).max(1.0);
            sum.base += reading.base as f64 * scale;
            sum.events += reading.events as f64 * scale;
            if scale > 1.001 {
                sum.quality = Quality::Scaled;
            }
        }
    }
    if ran
        < if group == Group::SharedLlc {
            opened
        } else {
            cpus.len()
        }
    {
        sum.quality = Quality::Partial;
    }
    (opened > 0).then_some(if ran > 0 {
        Ok(sum)
    } else if had_turn {
        Err(Reason::NeverScheduled)
    } else {
        Err(Reason::AwaitingTurn)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{process, reading, sample, shared_table};
    use crate::model::counters::Reading;
    use crate::model::value::number;

    fn figures(per_cpu: &[&[Reading]]) -> Counters {
        let mut sample = sample(per_cpu.len() as u32, vec![process(1, "busy", 100.0, &[])]);
        sample
            .cpus
            .iter_mut()
            .zip(per_cpu)
            .for_each(|(cpu, readings)| cpu.counters = readings.to_vec());
        CounterReader::new(&sample).figures(&sample.cpus.iter().collect::<Vec<_>>())
    }

    #[test]
    fn a_multiplexed_group_is_scaled_and_marked() {
        let quarter = Reading {
            running_ns: 250_000_000,
            ..reading(Group::Ipc, 500_000_000, 250_000_000)
        };
        let found = figures(&[&[quarter]]);
        assert_eq!(found.cycles, measured(2e9, Quality::Scaled));
        assert_eq!(number(&found.ipc), Some(0.5));
    }

    #[test]
    fn groups_that_never_ran_or_never_moved_are_unavailable() {
        let live = reading(Group::Ipc, 2_000_000_000, 1_000_000_000);
        assert_eq!(
            figures(&[&[Reading {
                running_ns: 0,
                ..live
            }]])
            .ipc,
            Err(Reason::NeverScheduled)
        );
        assert_eq!(
            figures(&[&[reading(Group::Ipc, 900, 800)]]).ipc,
            Err(Reason::DeadCounter)
        );
        assert_eq!(
            figures(&[&[live, reading(Group::DtlbWalks, 1_000_000_000, 0)]]).dtlb_walks,
            Err(Reason::DeadCounter)
        );
        assert_eq!(
            figures(&[&[live], &[]]).cycles,
            measured(2e9, Quality::Partial)
        );
    }

    #[test]
    fn the_hit_ratio_stays_at_or_above_zero_and_a_shared_cache_covers_the_host() {
        assert_eq!(
            number(&figures(&[&[reading(Group::Llc, 100, 120)]]).llc_hit_pct),
            Some(0.0)
        );
        assert_eq!(
            figures(&[&[reading(Group::SharedLlc, 100, 25)], &[]]).llc_hit_pct,
            measured(75.0, Quality::Exact)
        );
    }

    #[test]
    fn ratios_match_tlbstat_on_greggs_runs() {
        let Some(rows) = shared_table("s1bench-tlbstat.tsv") else {
            return;
        };
        for row in rows {
            let field = |name: &str| row[name].parse::<f64>().unwrap();
            let thousands = |name: &str| field(name) as u64 * 1000;
            let found = figures(&[&[
                reading(Group::Ipc, thousands("K_CYCLES"), thousands("K_INSTR")),
                reading(
                    Group::DtlbCycles,
                    thousands("K_CYCLES"),
                    thousands("K_DTLBCYC"),
                ),
                reading(
                    Group::ItlbCycles,
                    thousands("K_CYCLES"),
                    thousands("K_ITLBCYC"),
                ),
            ]]);
            for (ours, name) in [
                (found.ipc, "IPC"),
                (found.dtlb_walk_pct, "DTLB_pct"),
                (found.itlb_walk_pct, "ITLB_pct"),
            ] {
                assert!(
                    (number(&ours).unwrap() - field(name)).abs() < 0.011,
                    "{name} of {row:?}: {ours:?}"
                );
            }
        }
    }
}

//! The columns and layout of Brendan Gregg's tlbstat, for scripts that read it.

use anyhow::{Result, anyhow};

use crate::analysis::report::Row;
use crate::model::value::Value;

pub const HEADER_EVERY: usize = 25;

fn line(cells: [String; 9]) -> String {
    let [
        cycles,
        instructions,
        ipc,
        dtlb,
        itlb,
        dtlb_cycles,
        itlb_cycles,
        dtlb_pct,
        itlb_pct,
    ] = cells;
    format!(
        "{cycles:<10} {instructions:<10} {ipc:>5} {dtlb:<10} {itlb:<10} {dtlb_cycles:<10} {itlb_cycles:<10} {dtlb_pct:>5} {itlb_pct:>5}\n"
    )
}

pub fn header() -> String {
    line(
        [
            "K_CYCLES",
            "K_INSTR",
            "IPC",
            "DTLB_WALKS",
            "ITLB_WALKS",
            "K_DTLBCYC",
            "K_ITLBCYC",
            "DTLB%",
            "ITLB%",
        ]
        .map(String::from),
    )
}

/// Fails if not even cycles are counted, since every column would be empty.
pub fn row(row: &Row) -> Result<String> {
    let counters = row
        .counters
        .as_ref()
        .ok_or_else(|| anyhow!("this row has no hardware counters"))?;
    counters
        .cycles
        .as_ref()
        .map_err(|why| anyhow!("--format tlbstat needs hardware counters: {why}"))?;
    let whole = |value: &Value, per: f64| {
        value.as_ref().map_or("-".into(), |figure| {
            format!("{:.0}", (figure.value / per).trunc())
        })
    };
    let ratio = |value: &Value| {
        value
            .as_ref()
            .map_or("-".into(), |figure| format!("{:.2}", figure.value))
    };
    Ok(line([
        whole(&counters.cycles, 1e3),
        whole(&counters.instructions, 1e3),
        ratio(&counters.ipc),
        whole(&counters.dtlb_walks, 1.0),
        whole(&counters.itlb_walks, 1.0),
        whole(&counters.dtlb_walk_cycles, 1e3),
        whole(&counters.itlb_walk_cycles, 1e3),
        ratio(&counters.dtlb_walk_pct),
        ratio(&counters.itlb_walk_pct),
    ]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{host, process, reading, report, sample};
    use crate::model::counters::Group;
    use crate::model::host::KptiState;

    #[test]
    fn greggs_bare_syscall_without_pcid_prints_as_tlbstat_does() {
        let mut sample = sample(1, vec![process(1, "s1bench", 100.0, &[])]);
        let total = |sample: &_| report(&host(KptiState::On, false), sample).total;
        assert!(
            row(&total(&sample))
                .unwrap_err()
                .to_string()
                .contains("no PMU")
        );
        let cycles = 2_892_748_000;
        let instructions = 376_183_000;
        sample.cpus[0].counters = vec![
            reading(Group::Ipc, cycles, instructions),
            reading(Group::DtlbWalks, instructions, 108_460_401),
            reading(Group::ItlbWalks, instructions, 75_528_638),
            reading(Group::DtlbCycles, cycles, 1_018_591_000),
            reading(Group::ItlbCycles, cycles, 686_315_000),
        ];
        assert_eq!(
            header(),
            "K_CYCLES   K_INSTR      IPC DTLB_WALKS ITLB_WALKS K_DTLBCYC  K_ITLBCYC  DTLB% ITLB%\n"
        );
        assert_eq!(
            row(&total(&sample)).unwrap(),
            "2892748    376183      0.13 108460401  75528638   1018591    686315     35.21 23.73\n"
        );
    }
}

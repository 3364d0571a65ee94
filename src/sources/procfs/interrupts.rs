//! Interrupts per CPU from /proc/interrupts, each counted once.

use std::{fs, io};

use rustc_hash::FxHashMap;

use crate::sys::process::kernel_is_before;

/// Rows that repeat another (PMI is in NMI) or count no interrupt.
const REPEATS: [&str; 7] = ["PMI", "VPMI", "MCP", "RTR", "ERR", "Err", "MIS"];
/// Under Xen these arrive as events, which have numbered rows of their own.
const XEN_REPEATS: [&str; 4] = ["RES", "CAL", "IWI", "HYP"];
/// s390 gives a total for each class and then its parts.
const S390_PARTS: [&str; 3] = ["[EXT]", "[I/O]", "[AIO]"];

#[derive(Debug, Default)]
pub struct Interrupts {
    cpus: Vec<u32>,
    /// The kernel's counts are 32 bits wide and wrap, so rows are kept apart until subtracted.
    rows: FxHashMap<String, Vec<u32>>,
}

impl Interrupts {
    pub fn read() -> io::Result<Self> {
        // Until 4.8 the kernel took TLB shootdowns out of the CAL row, which now holds them too.
        let tlb_is_apart = kernel_is_before(4, 8);
        let bytes = fs::read("/proc/interrupts")?;
        let table = Self::parse_with(&String::from_utf8_lossy(&bytes), tlb_is_apart);
        // Container runtimes put an empty file in its place.
        if table.rows.is_empty() {
            Err(io::Error::other("it is empty"))
        } else {
            Ok(table)
        }
    }

    fn parse_with(text: &str, tlb_is_apart: bool) -> Self {
        let mut lines = text.lines().skip_while(|line| line.trim().is_empty());
        let header = lines.next().unwrap_or_default().split_ascii_whitespace();
        let cpus: Vec<u32> = header
            .filter_map(|word| word.strip_prefix("CPU")?.parse().ok())
            .collect();
        let mut rows = FxHashMap::default();
        let mut xen_ipis = false;
        for (label, rest) in lines.filter_map(|line| line.split_once(':')) {
            let mut words = rest.split_ascii_whitespace();
            let count = |word: &str| word.parse::<u64>().ok().map(|count| count as u32);
            let counts: Vec<u32> = words.by_ref().take(cpus.len()).map_while(count).collect();
            let description: Vec<&str> = words.collect();
            xen_ipis |= description
                .first()
                .is_some_and(|chip| chip.starts_with("xen-percpu"))
                && description.iter().any(|word| word.starts_with("resched"));
            let is_part = description
                .first()
                .is_some_and(|word| S390_PARTS.contains(word));
            if counts.len() == cpus.len() && !REPEATS.contains(&label.trim()) && !is_part {
                rows.insert(label.trim().to_owned(), counts);
            }
        }
        let has_class_totals = rows.contains_key("I/O");
        rows.retain(|label, _| {
            let repeated = (label == "TLB" && (xen_ipis || !tlb_is_apart))
                || (xen_ipis && XEN_REPEATS.contains(&label.as_str()))
                || (has_class_totals
                    && (label == "AIO" || label.starts_with(|c: char| c.is_ascii_digit())));
            !repeated
        });
        Self { cpus, rows }
    }

    /// The interrupts that each CPU took, for CPUs that are in both tables.
    pub fn since(&self, earlier: &Self) -> FxHashMap<u32, u64> {
        let earlier_column: FxHashMap<u32, usize> = earlier.cpus.iter().copied().zip(0..).collect();
        let columns: Vec<Option<usize>> = self
            .cpus
            .iter()
            .map(|cpu| earlier_column.get(cpu).copied())
            .collect();
        let mut taken = vec![0u64; self.cpus.len()];
        for (now, then) in self
            .rows
            .iter()
            .filter_map(|(label, now)| Some((now, earlier.rows.get(label)?)))
        {
            for ((sum, now), column) in taken.iter_mut().zip(now).zip(&columns) {
                let moved = column
                    .and_then(|at| then.get(at))
                    .map_or(0, |then| now.wrapping_sub(*then));
                // A row that fell without being near the top was reset: its device was set up anew.
                *sum += u64::from(if moved > u32::MAX / 16 { 0 } else { moved });
            }
        }
        let in_both = self
            .cpus
            .iter()
            .zip(taken)
            .zip(columns)
            .filter(|(_, column)| column.is_some());
        in_both.map(|((cpu, taken), _)| (*cpu, taken)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{seeded, shared_data, shared_table};
    use proptest::prelude::*;

    impl Interrupts {
        fn parse(text: &str) -> Self {
            Self::parse_with(text, false)
        }
    }

    #[test]
    fn an_old_kernels_tlb_shootdowns_are_counted_beside_its_calls() {
        let table =
            |n: u32| Interrupts::parse_with(&format!(" CPU0\nCAL: {n} c\nTLB: {n} d\n"), true);
        assert_eq!(table(5).since(&table(0))[&0], 10);
    }

    fn taken(before: &str, after: &str) -> Vec<(u32, u64)> {
        let mut taken: Vec<_> = Interrupts::parse(after)
            .since(&Interrupts::parse(before))
            .into_iter()
            .collect();
        taken.sort_unstable();
        taken
    }

    #[test]
    fn a_count_that_touches_its_label_wraps_or_is_reset() {
        let before = "  CPU0 CPU2\nIPI0:4294967290 7  Rescheduling\n 24: 90000 0 PCI eth0\n";
        assert_eq!(
            taken(
                before,
                "  CPU0 CPU2\nIPI0:4 9  Rescheduling\n 24: 0 0 PCI eth0\n"
            ),
            [(0, 10), (2, 2)]
        );
    }

    #[test]
    fn repeated_rows_are_counted_once() {
        let table =
            |n: u32| format!(" CPU0\nNMI: {n} a\nPMI: {n} b\nCAL: {n} c\nTLB: {n} d\nERR: {n}\n");
        assert_eq!(taken(&table(0), &table(5)), [(0, 10)]);
        let xen = |n: u32| {
            format!(
                " CPU0\n 49: {n} xen-percpu -ipi resched0\nRES: {n} Rescheduling\nHYP: {n} Hypervisor\n"
            )
        };
        assert_eq!(taken(&xen(0), &xen(5)), [(0, 5)]);
    }

    #[test]
    fn columns_follow_a_cpu_going_offline() {
        assert_eq!(
            taken(
                " CPU0 CPU1 CPU2\nLOC: 1 50 900 x\n",
                " CPU0 CPU2 CPU3\nLOC: 2 903 7 x\n"
            ),
            [(0, 1), (2, 3)]
        );
    }

    #[test]
    fn every_captured_table_parses() {
        let (Some(folder), Some(files)) = (
            shared_data("interrupts"),
            shared_table("interrupts/SOURCES.tsv"),
        ) else {
            return;
        };
        for file in files {
            let path = folder.join(&file["file"]);
            let reader = if file["file"].ends_with(".bz2") {
                "bzcat"
            } else {
                "cat"
            };
            let text = std::process::Command::new(reader)
                .arg(path)
                .output()
                .unwrap()
                .stdout;
            let table = Interrupts::parse(&String::from_utf8_lossy(&text));
            assert_eq!(
                table.cpus.len().to_string(),
                file["cpu_columns"],
                "{}",
                file["file"]
            );
            assert!(
                table.rows.values().flatten().any(|count| *count > 0),
                "{}",
                file["file"]
            );
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]
        #[test]
        fn any_table_differs_from_itself_by_nothing(text in "( CPU[0-9]){0,3}\n([A-Z0-9 ]{0,3}:[ 0-9a]{0,24}\n){0,4}\\PC{0,9}") {
            prop_assert!(taken(&text, &text).len() <= 3);
            let table = Interrupts::parse(&text);
            let distinct = table.cpus.iter().collect::<std::collections::BTreeSet<_>>().len() == table.cpus.len();
            prop_assert!(!distinct || taken(&text, &text).iter().all(|(_, count)| *count == 0));
        }
    }
}

//! arm64, where the emulator runs the kernel's own PMU driver.

use std::sync::OnceLock;

use crate::support::guest::{Guest, Results};
use crate::support::*;

const SCRIPT: &str = r#"
kptitop check --format json >check
kptitop stat --exact --format json -o names -- sh -c 'workload named caller 100; ls -l / >/dev/null'
workload only-fault 2 999 &
kptitop stat 0.3 2 --format json >alone
kptitop stat 0.3 2 --format tlbstat >tlbstat
# As a Neoverse N1 it is asked for DTLB_WALK, which the emulator opens and never counts.
sed 's/0xd08/0xd0c/' /proc/cpuinfo >/tmp/cpuinfo; mount --bind /tmp/cpuinfo /proc/cpuinfo
kptitop check --format json >dead-check
# The kernel rotates groups that don't fit from this timer.
count_rotating() { for n in 1 2 3 4 5 6; do sleep 0.1; cat /proc/timer_list; done | grep -c perf_mux_hrtimer; }
kptitop stat 0.5 3 --format json >dead & sleep 0.6; count_rotating >rotating-alone; wait $!
kptitop stat 0.3 1 --format json --no-pmu >no-pmu; umount /proc/cpuinfo
for n in 1 2 3 4 5; do kptitop stat 9 --source proc >/dev/null 2>&1 & done
sleep 0.3; count_rotating >rotating-shared
kptitop stat 0.5 2 --format json --source proc >shared
kptitop stat 0.5 2 --format tlbstat --source proc >shared-tlbstat
"#;

fn results() -> &'static Results {
    static RESULTS: OnceLock<Results> = OnceLock::new();
    RESULTS.get_or_init(|| Guest::arm64("kpti=1").run(SCRIPT))
}

/// The last row's cycles a second.
fn cycles_per_s(file: &str, interval_s: f64) -> f64 {
    1e3 * results()
        .text(file)
        .lines()
        .last()
        .unwrap()
        .split(' ')
        .next()
        .unwrap()
        .parse::<f64>()
        .unwrap()
        / interval_s
}

#[test]
fn kpti_is_found_under_not_affected() {
    let check = results().last("check");
    assert_eq!(
        [
            &check["arch"],
            &check["kpti_state"],
            &check["mitigations"]["meltdown"]
        ],
        ["aarch64", "on", "Not affected"]
    );
    assert!(
        check["pcid"].is_null()
            && number(&results().last("alone")["total"]["kpti"]["cpu_pct"]) > 0.0
    );
}

#[test]
fn syscalls_have_arm64s_names() {
    let reports = results().reports("names");
    assert_near(calls_of(&reports, "caller", "getppid"), 100.0, 0.1);
    assert!(calls_of(&reports, "ls", "newfstatat") > 0.0);
}

#[test]
fn ipc_is_a_half() {
    assert_near(number(&results().last("alone")["total"]["ipc"]), 0.5, 1.0);
    assert_eq!(
        results()
            .text("tlbstat")
            .lines()
            .last()
            .unwrap()
            .split_whitespace()
            .nth(2),
        Some("0.50")
    );
}

#[test]
fn multiplexed_counts_scale_to_the_whole() {
    let shared = results().last("shared");
    assert_eq!(shared["inexact"]["ipc"], "scaled");
    assert_near(number(&shared["total"]["ipc"]), 0.5, 1.0);
    assert_near(
        cycles_per_s("shared-tlbstat", 0.5),
        cycles_per_s("tlbstat", 0.3),
        10.0,
    );
}

#[test]
fn an_event_that_never_moves_is_unavailable() {
    let report = results().last("dead");
    assert!(report["total"]["dtlb_walks_per_kinstr"].is_null());
    assert!(
        report["unavailable"]["dtlb_walks_per_kinstr"]
            .as_str()
            .unwrap()
            .contains("does not count"),
        "{}",
        report["unavailable"]
    );
}

#[test]
fn the_kernel_rotates_our_counters_only_beside_other_users() {
    assert_eq!(results().text("rotating-alone"), "0\n");
    assert_ne!(results().text("rotating-shared"), "0\n");
    assert_near(number(&results().last("dead")["total"]["ipc"]), 0.5, 1.0);
}

#[test]
fn check_does_not_say_that_a_dead_counter_works_and_no_pmu_opens_none() {
    let check = results().last("dead-check");
    assert_eq!(source(&check, "pmu")["works"], true);
    assert_eq!(source(&check, "tlb_walks")["works"], false);
    let why = &results().last("no-pmu")["unavailable"]["ipc"];
    assert!(why.to_string().contains("--no-pmu"), "{why}");
}

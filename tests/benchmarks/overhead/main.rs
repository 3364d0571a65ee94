//! What kptitop and its peers cost a workload and themselves, and how right their rates are.
//! docs/overhead.md has the method. As root: `cargo bench --bench overhead [-- PART...]`.

#[path = "../../support/mod.rs"]
mod support;

mod monitors;
mod slowdown;
mod stacks;

use std::thread::sleep;
use std::time::{Duration, Instant};

use monitors::{Monitor, monitors};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use support::*;

/// The workload has this CPU, and the monitors have CPU 0.
const WORK_CPU: usize = 1;

fn pin_this_thread(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu)
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &only))
        .unwrap();
}

fn cpu_time_s(pid: u32) -> f64 {
    let clock = nix::time::clock_getcpuclockid(Pid::from_raw(pid as i32)).unwrap();
    Duration::from(clock.now().unwrap()).as_secs_f64()
}

fn own_cost() {
    for processes in [0, 10_000] {
        let mut sleepers = Running::start(&mut workload(&format!("sleepers {processes} 999")));
        sleepers.line();
        println!(
            "\nWith {processes} extra processes\n\n| monitor | CPU | peak resident |\n|---|---|---|"
        );
        for monitor in monitors().iter().skip(1) {
            let watching = monitor.start();
            let (pid, start) = (watching.process.pid(), Instant::now());
            let before_s = cpu_time_s(pid);
            sleep(Duration::from_secs(5));
            let cpu_pct = 100.0 * (cpu_time_s(pid) - before_s) / start.elapsed().as_secs_f64();
            println!(
                "| {} | {cpu_pct:.2}% | {:.1} MB |",
                monitor.name,
                status_field(pid, "VmHWM").unwrap() * 1024.0 / 1e6
            );
            watching.stop();
        }
    }
}

fn sampled_rates() {
    println!(
        "\nSampled rates over 20 s\n\n| workload | true rate | error | duty | probe's own cost |\n|---|---|---|---|---|"
    );
    for (name, arguments, known_per_s) in [
        ("paced", "pace 500 0.001 99", Some(5e5)),
        ("bursts", "pace 200000 1 99", Some(2e5)),
        ("saturated", "spin 20.2", None),
    ] {
        let mut load = Running::start(&mut pinned(WORK_CPU, &workload(arguments)));
        let reports = json_lines(&stdout_of(&mut pinned(
            0,
            &kptitop("stat 1 20 --format json"),
        )));
        // The machine's speed drifts by more than the probe slows the loop, so its own count is the best truth.
        let true_per_s = known_per_s.unwrap_or_else(|| load.line().trim().parse().unwrap());
        let error_pct = 100.0
            * (calls_of(&reports, "workload", "getppid") / seconds_in(&reports) / true_per_s - 1.0);
        let mean = |field: &str| {
            reports
                .iter()
                .map(|report| number(&report["probe"][field]))
                .sum::<f64>()
                / reports.len() as f64
        };
        println!(
            "| {name} | {true_per_s:.0}/s | {error_pct:+.1}% | {:.1}% | {:.2}% |",
            mean("duty_pct"),
            mean("overhead_pct")
        );
    }
}

fn fork_storm() {
    println!(
        "\nA storm of 100,000 processes of 10 calls each\n\n| monitor | processes seen | calls counted | dropped | resident, early and at the end |\n|---|---|---|---|---|"
    );
    for monitor in &monitors()[1..3] {
        let watching = Monitor {
            command: monitor.command.replace("--top 1", ""),
            ..*monitor
        }
        .start();
        let resident_mb = || status_field(watching.process.pid(), "VmRSS").unwrap() * 1024.0 / 1e6;
        let storm = |count: u32| {
            stdout_of(&mut pinned(
                WORK_CPU,
                &workload(&format!("forks {count} 10")),
            ))
        };
        storm(30_000);
        let early_mb = resident_mb();
        storm(70_000);
        let late_mb = resident_mb();
        sleep(Duration::from_millis(1500));
        let reports = json_lines(&watching.stop().join("\n"));
        let seen = reports
            .iter()
            .flat_map(|report| list(&report["processes"]))
            .filter(|p| p["name"] == "workload" && p["exited"] == true)
            .count();
        let dropped: f64 = reports
            .iter()
            .map(|report| number(&report["probe"]["dropped"]))
            .sum();
        println!(
            "| {} | {seen} | {:.0} | {dropped} | {early_mb:.1} MB, {late_mb:.1} MB |",
            monitor.name,
            calls_of(&reports, "workload", "getppid")
        );
    }
}

fn main() {
    assert!(source_works("bpf"), "run this as root");
    pin_this_thread(0);
    let wanted: Vec<String> = std::env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with('-'))
        .collect();
    let rounds = std::env::var("ROUNDS").map_or(6, |rounds| rounds.parse().unwrap());
    let parts: [(&str, &dyn Fn()); 6] = [
        ("loop", &|| slowdown::syscall_loop(rounds)),
        ("redis", &|| slowdown::redis(rounds)),
        ("own", &own_cost),
        ("rates", &sampled_rates),
        ("storm", &fork_storm),
        ("stacks", &|| stacks::capturing(rounds)),
    ];
    parts
        .iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|part| part == name))
        .for_each(|(_, run)| run());
}

//! What kptitop and its peers cost a workload and themselves, and how right their rates are.
//! docs/overhead.md has the method. As root: `cargo bench --bench overhead [-- PART...]`.

#[path = "../support/mod.rs"]
mod support;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;
use support::*;

/// The workload has this CPU, and the monitors have CPU 0.
const WORK_CPU: usize = 1;

struct Monitor {
    name: &'static str,
    command: String,
    traces: bool,
}

fn monitors() -> Vec<Monitor> {
    let monitor = |name, traces, command: &str| Monitor { name, command: command.replace("KPTITOP", KPTITOP), traces };
    vec![
        monitor("none", false, "sleep 999"),
        monitor("none, again", false, "sleep 999"),
        monitor("kptitop", true, "KPTITOP stat --format json --top 1"),
        monitor("kptitop --exact", true, "KPTITOP stat --format json --top 1 --exact"),
        monitor("kptitop --source perf", true, "KPTITOP stat --format json --top 1 --source perf"),
        monitor("perf stat", true, "perf stat -a -e raw_syscalls:sys_enter -I 1000 -x, --log-fd 1"),
        monitor("syscount", true, "syscount -P -i 1"),
        monitor(
            "bpftrace",
            true,
            "bpftrace -e 'tracepoint:raw_syscalls:sys_enter { @[pid, args->id] = count(); } interval:s:1 { print(@); clear(@); }'",
        ),
        monitor("top", false, "top -b -d 1"),
        monitor("htop", false, "htop -d 10"),
    ]
}

/// A monitor that is running, with its output being collected.
struct Watching {
    process: Running,
    output: std::thread::JoinHandle<Vec<String>>,
}

impl Monitor {
    /// In a private mount namespace, since the peers need tracefs and the host may not have it mounted.
    fn start(&self) -> Watching {
        let script = format!(
            "mount -t tracefs nodev /sys/kernel/tracing; mount -t debugfs nodev /sys/kernel/debug; exec env --default-signal=INT taskset -c 0 {}",
            self.command
        );
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", &script]).env("TERM", "xterm").env("XDG_STATE_HOME", "/nonexistent");
        let mut process = Running::start(command.stdin(Stdio::piped()).stderr(Stdio::null()));
        let stdout = BufReader::new(process.0.stdout.take().unwrap());
        let keeps = self.traces;
        let output = std::thread::spawn(move || {
            stdout.split(b'\n').map_while(Result::ok).filter(|_| keeps).map(|line| text(&line)).collect()
        });
        sleep(Duration::from_millis(if ["bpftrace", "syscount"].contains(&self.name) { 1500 } else { 250 }));
        assert!(process.0.try_wait().unwrap().is_none(), "{} does not run here", self.name);
        Watching { process, output }
    }
}

impl Watching {
    fn stop(mut self) -> Vec<String> {
        self.process.signal(Signal::SIGINT);
        self.process.0.wait().unwrap();
        self.output.join().unwrap()
    }
}

fn cpu_time_s(pid: u32) -> f64 {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid as i32)).unwrap();
    Duration::from(clock.now().unwrap()).as_secs_f64()
}

fn spin_per_s(seconds: f64) -> f64 {
    stdout_of(&mut pinned(WORK_CPU, &workload(&format!("spin {seconds}")))).trim().parse().unwrap()
}

/// A result over that of the runs on either side, their mean, and what the monitor printed.
type Run = (f64, f64, Vec<String>);

/// Runs each monitor in each round, between two runs with none. Also returns the median of those.
fn interleaved(rounds: usize, measure: impl Fn() -> f64) -> (f64, Vec<Vec<Run>>) {
    let monitors = monitors();
    let (mut results, mut controls) = (vec![Vec::new(); monitors.len()], vec![measure()]);
    for _ in 0..rounds {
        for (monitor, results) in monitors.iter().zip(&mut results).skip(1) {
            let watching = monitor.start();
            let watched = measure();
            let output = watching.stop();
            controls.push(measure());
            let control = controls[controls.len() - 2..].iter().sum::<f64>() / 2.0;
            results.push((watched / control, control, output));
        }
    }
    (median(&controls), results)
}

/// The highest rate of an interval that a monitor printed.
fn reported_per_s(name: &str, output: &[String]) -> Option<f64> {
    let rate = |line: &String| match name {
        "perf stat" => line.split(',').nth(1)?.parse().ok(),
        "syscount" | "bpftrace" => line.split_whitespace().last()?.parse().ok(),
        _ => serde_json::from_str::<Value>(line).ok()?["total"]["syscalls_per_s"].as_f64(),
    };
    output.iter().filter_map(rate).reduce(f64::max)
}

fn spread_pct(ratios: &[f64]) -> f64 {
    let middle = median(ratios);
    100.0 * median(&ratios.iter().map(|ratio| (ratio - middle).abs()).collect::<Vec<_>>())
}

fn syscall_loop(rounds: usize) {
    let (control_per_s, results) = interleaved(rounds, || spin_per_s(2.0));
    println!(
        "\nA getppid loop, {:.0} ns a call unwatched\n\n| monitor | ns added | time added | spread | error in its rate |\n|---|---|---|---|---|",
        1e9 / control_per_s
    );
    for (monitor, runs) in monitors().iter().zip(results).skip(1) {
        let slowdowns: Vec<f64> = runs.iter().map(|(ratio, ..)| 1.0 / ratio).collect();
        let errors: Vec<f64> = runs
            .iter()
            .filter_map(|(_, control, output)| Some(reported_per_s(monitor.name, output)? / control - 1.0))
            .collect();
        let error = if errors.is_empty() { "-".into() } else { format!("{:+.0}%", 100.0 * median(&errors)) };
        let added = median(&slowdowns) - 1.0;
        println!(
            "| {} | {:.1} | {:+.1}% | {:.1}% | {error} |",
            monitor.name,
            added * 1e9 / control_per_s,
            100.0 * added,
            spread_pct(&slowdowns)
        );
    }
}

fn redis(rounds: usize) {
    let port = free_port().to_string();
    let mut server = Command::new("redis-server");
    let _server = Running::start(&mut pinned(
        WORK_CPU,
        server.args(["--bind", "127.0.0.1", "--port", &port, "--save", "", "--loglevel", "warning"]),
    ));
    sleep(Duration::from_millis(500));
    let requests_per_s = || {
        let start = Instant::now();
        stdout_of(&mut pinned(
            0,
            Command::new("redis-benchmark").args(["-p", &port, "-q", "-t", "get", "-n", "100000"]),
        ));
        100_000.0 / start.elapsed().as_secs_f64()
    };
    let (control_per_s, results) = interleaved(rounds, requests_per_s);
    println!(
        "\nRedis, {control_per_s:.0} requests a second unwatched\n\n| monitor | throughput | spread |\n|---|---|---|"
    );
    for (monitor, runs) in monitors().iter().zip(results).skip(1) {
        let ratios: Vec<f64> = runs.iter().map(|(ratio, ..)| *ratio).collect();
        println!("| {} | {:+.1}% | {:.1}% |", monitor.name, 100.0 * (median(&ratios) - 1.0), spread_pct(&ratios));
    }
}

fn own_cost() {
    for processes in [0, 10_000] {
        let mut sleepers = Running::start(&mut workload(&format!("sleepers {processes} 999")));
        sleepers.line();
        println!("\nWith {processes} extra processes\n\n| monitor | CPU | peak resident |\n|---|---|---|");
        for monitor in monitors().iter().skip(2) {
            let watching = monitor.start();
            sleep(Duration::from_millis(1500));
            let (pid, start) = (watching.process.pid(), Instant::now());
            let before_s = cpu_time_s(pid);
            sleep(Duration::from_secs(3));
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
        ("saturated", "spin 99", None),
    ] {
        let unwatched_per_s = || known_per_s.unwrap_or_else(|| spin_per_s(3.0));
        let (before, load) = (unwatched_per_s(), Running::start(&mut pinned(WORK_CPU, &workload(arguments))));
        let reports = json_lines(&stdout_of(&mut pinned(0, &kptitop("stat 1 20 --format json"))));
        drop(load);
        let true_per_s = (before + unwatched_per_s()) / 2.0;
        let error_pct = 100.0 * (calls_of(&reports, "workload", "getppid") / seconds_in(&reports) / true_per_s - 1.0);
        let mean = |field: &str| {
            reports.iter().map(|report| number(&report["probe"][field])).sum::<f64>() / reports.len() as f64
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
    for monitor in &monitors()[2..4] {
        let watching = Monitor { command: monitor.command.replace("--top 1", ""), ..*monitor }.start();
        let resident_mb = || status_field(watching.process.pid(), "VmRSS").unwrap() * 1024.0 / 1e6;
        let storm = |count: u32| stdout_of(&mut pinned(WORK_CPU, &workload(&format!("forks {count} 10"))));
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
        let dropped: f64 = reports.iter().map(|report| number(&report["probe"]["dropped"])).sum();
        println!(
            "| {} | {seen} | {:.0} | {dropped} | {early_mb:.1} MB, {late_mb:.1} MB |",
            monitor.name,
            calls_of(&reports, "workload", "getppid")
        );
    }
}

fn main() {
    assert!(source_works("bpf"), "run this as root");
    let wanted: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let rounds = std::env::var("ROUNDS").map_or(3, |rounds| rounds.parse().unwrap());
    let parts: [(&str, &dyn Fn()); 5] = [
        ("loop", &|| syscall_loop(rounds)),
        ("redis", &|| redis(rounds)),
        ("own", &own_cost),
        ("rates", &sampled_rates),
        ("storm", &fork_storm),
    ];
    parts
        .iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|part| part == name))
        .for_each(|(_, run)| run());
}

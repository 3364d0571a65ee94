//! What capturing stacks costs a flat-out loop, beside perf and strace, and how soon it answers.

use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use crate::support::*;
use crate::{WORK_CPU, pin_this_thread};

const CALLS_PER_BATCH: usize = 200;
/// From 50 to 200 ms, in which the machine's speed drifts little and a window is a small part.
const BATCHES_PER_STRETCH: usize = 1000;
const CONTROL: Duration = Duration::from_secs(1);

struct Tool {
    name: &'static str,
    command: &'static str,
    /// It costs nothing between its windows, so its cost can be told from the machine's drift.
    comes_in_lumps: bool,
}

const TOOLS: [Tool; 4] = [
    Tool {
        name: "none",
        command: "sleep 3",
        comes_in_lumps: true,
    },
    Tool {
        name: "kptitop stacks",
        command: "KPTITOP stacks -p PID --format json",
        comes_in_lumps: true,
    },
    Tool {
        name: "perf record, 1 in 5,000",
        command: "perf record -q -o /dev/null --call-graph dwarf -e raw_syscalls:sys_enter -c 5000 -p PID -- sleep 1",
        comes_in_lumps: false,
    },
    Tool {
        name: "strace",
        command: "timeout -s INT 0.5 strace -qq -o /dev/null -p TID",
        comes_in_lumps: false,
    },
];

#[derive(Default)]
struct Loop {
    batches_s: Mutex<Vec<f64>>,
    is_done: AtomicBool,
}

impl Loop {
    fn run(&self) {
        pin_this_thread(WORK_CPU);
        let mut last = Instant::now();
        while !self.is_done.load(Relaxed) {
            for _ in 0..CALLS_PER_BATCH {
                let _ = nix::unistd::getppid();
            }
            let now = Instant::now();
            self.batches_s
                .lock()
                .unwrap()
                .push((now - last).as_secs_f64());
            last = now;
        }
    }

    fn batches_during(&self, work: impl FnOnce()) -> Vec<f64> {
        self.batches_s.lock().unwrap().clear();
        work();
        self.batches_s.lock().unwrap().clone()
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn with_error(shares: &[f64]) -> String {
    crate::budget::with_error(&shares.iter().map(|share| 100.0 * share).collect::<Vec<_>>())
}

/// The time taken, over what it would be if each batch took the median of its stretch, less 1.
pub fn added_in_lumps(batches_s: &[f64]) -> f64 {
    let stretches = batches_s.chunks(BATCHES_PER_STRETCH);
    let smooth_s: f64 = stretches
        .map(|stretch| median(stretch) * stretch.len() as f64)
        .sum();
    batches_s.iter().sum::<f64>() / smooth_s - 1.0
}

/// perf needs tracefs, which is mounted in a namespace of its own.
fn run_tool(tool: &Tool, tid: i32) -> String {
    let command = (tool.command.replace("PID", &std::process::id().to_string()))
        .replace("TID", &tid.to_string())
        .replace("KPTITOP", KPTITOP);
    let script = format!("mount -t tracefs nodev /sys/kernel/tracing; exec {command}");
    let output = Command::new("unshare")
        .args(["--mount", "sh", "-c", &script])
        .output()
        .unwrap();
    // That is how timeout says that it ended its command.
    let has_worked = matches!(output.status.code(), Some(0 | 124));
    assert!(has_worked, "{}: {}", tool.name, text(&output.stderr));
    text(&output.stdout)
}

#[derive(Default)]
struct Runs {
    added: Vec<f64>,
    in_lumps: Vec<f64>,
    own_figure: Vec<f64>,
    rate_error: Vec<f64>,
}

fn measure(load: &Loop, tid: i32, rounds: usize) -> [Runs; TOOLS.len()] {
    let mut all = TOOLS.map(|_| Runs::default());
    let control_s = || mean(&load.batches_during(|| sleep(CONTROL)));
    let mut before_s = control_s();
    for _ in 0..rounds {
        for (tool, runs) in TOOLS.iter().zip(&mut all) {
            let mut output = String::new();
            let batches_s = load.batches_during(|| output = run_tool(tool, tid));
            let after_s = control_s();
            runs.added
                .push(mean(&batches_s) / before_s.midpoint(after_s) - 1.0);
            runs.in_lumps.push(added_in_lumps(&batches_s));
            before_s = after_s;
            if let Some(capture) = json_lines(&output).first() {
                let per_s: f64 = list(&capture["sites"])
                    .iter()
                    .map(|it| number(&it["per_s"]))
                    .sum();
                runs.rate_error
                    .push(per_s * mean(&batches_s) / CALLS_PER_BATCH as f64 - 1.0);
                runs.own_figure
                    .push(number(&capture["probe"]["overhead_pct"]) / 100.0);
            }
        }
    }
    all
}

pub fn capturing(rounds: usize) {
    let load = Loop::default();
    let (sender, tid) = std::sync::mpsc::channel();
    let all = std::thread::scope(|scope| {
        scope.spawn(|| {
            sender.send(nix::unistd::gettid().as_raw()).unwrap();
            load.run();
        });
        let tid = tid.recv().unwrap();
        let load = &load;
        let all = scope
            .spawn(move || measure(load, tid, rounds.max(2)))
            .join();
        load.is_done.store(true, Relaxed);
        all.unwrap()
    });
    println!("\nStacks of a getppid loop, from each tool's start to its exit\n");
    println!(
        "| tool | time added | in lumps | its own figure | error in its rate |\n|---|---|---|---|---|"
    );
    for (tool, runs) in TOOLS.iter().zip(all) {
        let shown = |shares: &[f64]| {
            if shares.is_empty() {
                "-".into()
            } else {
                with_error(shares)
            }
        };
        let in_lumps = shown(if tool.comes_in_lumps {
            &runs.in_lumps
        } else {
            &[]
        });
        println!(
            "| {} | {} | {in_lumps} | {} | {} |",
            tool.name,
            shown(&runs.added),
            shown(&runs.own_figure),
            shown(&runs.rate_error)
        );
    }
    answer_for_a_large_program();
}

/// Node, or the program that `LARGE_PROGRAM` runs with its arguments.
fn answer_for_a_large_program() {
    let script = in_repository("tests/support/programs/shop.js");
    let words = std::env::var("LARGE_PROGRAM").unwrap_or(format!("node {}", script.display()));
    let mut words = words.split(' ');
    let mut program = Command::new(words.next().unwrap());
    let mut program = Running::start(&mut pinned(WORK_CPU, program.args(words)));
    program.line();
    let size_mb = std::fs::metadata(format!("/proc/{}/exe", program.pid()))
        .unwrap()
        .len()
        / 1_000_000;
    let mut command = kptitop(&format!("stacks --format json -p {}", program.pid()));
    let mut capturing = Running(command.stdout(Stdio::piped()).spawn().unwrap());
    let mut peak_kb = 0.0;
    let pid = capturing.pid();
    let (answer, answered) = std::thread::scope(|scope| {
        let reading = scope.spawn(|| (capturing.line(), SystemTime::now()));
        while !reading.is_finished() {
            peak_kb = status_field(pid, "VmHWM").unwrap_or(peak_kb);
            sleep(Duration::from_millis(1));
        }
        reading.join().unwrap()
    });
    let ended = humantime::parse_rfc3339(json_lines(&answer)[0]["time"].as_str().unwrap()).unwrap();
    println!(
        "\nFor a program of {size_mb} MB, the answer came {} ms after the capture's end, with a peak of {:.0} MB resident.",
        answered.duration_since(ended).unwrap().as_millis(),
        peak_kb * 1024.0 / 1e6
    );
}

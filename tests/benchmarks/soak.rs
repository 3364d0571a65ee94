//! Runs the screen, `serve` and `record` under process churn, and fails if memory or descriptors grow.
//! As root: `cargo bench --bench soak [-- MINUTES]`; 30 minutes by default.

#[path = "../support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use portable_pty::{CommandBuilder, PtySize, native_pty_system};
use support::*;

const CHECKPOINTS: u32 = 6;

fn main() {
    assert!(source_works("bpf"), "run this as root");
    let minutes: f64 = std::env::args()
        .skip(1)
        .find_map(|argument| argument.parse().ok())
        .unwrap_or(30.0);
    let folder = tempfile::tempdir().unwrap();
    let pty = native_pty_system()
        .openpty(PtySize {
            rows: 50,
            cols: 160,
            ..PtySize::default()
        })
        .unwrap();
    let mut screen = pty
        .slave
        .spawn_command(CommandBuilder::new(KPTITOP))
        .unwrap();
    let mut frames = pty.master.try_clone_reader().unwrap();
    std::thread::spawn(move || std::io::copy(&mut frames, &mut std::io::sink()));
    let serve = Running::start(&mut kptitop(&format!(
        "serve --listen 127.0.0.1:{}",
        free_port()
    )));
    let record = Running::start(kptitop("record").arg(folder.path().join("soak.kpti")));
    let watched = [
        ("screen", screen.process_id().unwrap()),
        ("serve", serve.pid()),
        ("record", record.pid()),
    ];

    // Under a name of its own, so that tests can run beside it.
    let churner = folder.path().join("churn");
    std::fs::copy(workload_path(), &churner).unwrap();
    let churn = |arguments: &str| {
        stdout_of(std::process::Command::new(&churner).args(arguments.split(' ')))
    };
    let (start, mut round, mut readings) = (Instant::now(), 0, Vec::new());
    for checkpoint in 1..=CHECKPOINTS {
        while start.elapsed() < Duration::from_secs_f64(minutes * 60.0) * checkpoint / CHECKPOINTS {
            // Every fifth round goes over budget, so that windows are soaked too.
            round += 1;
            churn("forks 200 10");
            churn(&format!(
                "named churn-{round} {}",
                if round % 5 == 0 { 200_000 } else { 1000 }
            ));
            std::thread::sleep(Duration::from_secs(1));
        }
        let read = |pid: u32| {
            (
                status_field(pid, "VmRSS").unwrap() * 1024.0 / 1e6,
                std::fs::read_dir(format!("/proc/{pid}/fd"))
                    .unwrap()
                    .count(),
            )
        };
        readings.push(watched.map(|(_, pid)| read(pid)));
        let cells = watched
            .iter()
            .zip(readings[readings.len() - 1])
            .map(|((name, _), (mb, fds))| format!("{name} {mb:.1} MB, {fds} fds"));
        println!(
            "{:3.0} min: {}",
            start.elapsed().as_secs_f64() / 60.0,
            cells.collect::<Vec<_>>().join("; ")
        );
    }
    screen.kill().unwrap();
    // The screen's history is full by half time, and a window holds two more descriptors.
    for (half, end) in readings[readings.len() / 2]
        .iter()
        .zip(&readings[readings.len() - 1])
    {
        assert!(
            end.0 <= half.0 * 1.1 + 1.0 && end.1 <= half.1 + 3,
            "it grew from {half:?} to {end:?}"
        );
    }
}

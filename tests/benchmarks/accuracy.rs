//! KPTI's true cost to real programs, beside kptitop's three estimates of it. docs/accuracy.md has
//! the method. Run with `cargo bench --bench accuracy`; it takes about 15 minutes.

#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use support::guest::Guest;
use support::{in_repository, json_lines, kptitop, median, number, stdout_of};

/// A shared machine is often slow for many seconds, so it takes this many to meet it at full speed.
const BOOTS_A_SIDE: usize = 7;
/// It makes next to no syscalls, so its estimate should be small.
const CONTROL: &str = "gzip";

/// Each does a fixed amount of work and keeps the one CPU busy.
const PROGRAMS: [(&str, &str); 8] = [
    (
        "dd",
        "/host/dd if=/dev/zero of=/tmp/dd bs=512 count=20000 status=none",
    ),
    ("redis", "/host/redis-benchmark -q -t set -n 2000 -c 8"),
    ("sqlite", "rm -f /tmp/db; /host/sqlite3 /tmp/db </tmp/sql"),
    (
        "find",
        "for i in 1 2 3 4; do /host/find /tmp/tree -size +9; done",
    ),
    ("tar", "/host/tar -cf /tmp/tar -C /tmp tree"),
    (
        "fork",
        "i=0; while [ $i -lt 100 ]; do /bin/true; i=$((i+1)); done",
    ),
    (
        "pipe",
        "/host/dd if=/dev/zero bs=256 count=8000 status=none | /host/cat",
    ),
    ("gzip", "/host/gzip -c /bin/busybox"),
];

const SET_UP: &str = r#"
for d in $(seq 25); do mkdir -p /tmp/tree/$d; for f in $(seq 100); do echo $f >/tmp/tree/$d/$f; done; done
(echo 'create table t(a,b);'; for i in $(seq 500); do echo "insert into t values($i, 'row $i');"; done) >/tmp/sql
kptitop bench --quick -o profile.json 2>/dev/null
/host/redis-server --save '' --bind 127.0.0.1 --hz 1 >/dev/null &
sleep 1
now() { cut -d' ' -f1 /proc/uptime; }
"#;

fn boot(kpti: &str, round: usize, kept: &Path) {
    let mut script = SET_UP.to_owned();
    for (name, command) in PROGRAMS {
        script += &format!(
            "run() {{ ({command}) >/dev/null; }}\nfor n in 1 2 3; do a=$(now); run; echo $a $(now) >>{name}.times; done\n"
        );
        if kpti == "on" {
            // The recording is of the whole guest, since Redis's server is not the command's child.
            script += &format!(
                "while [ ! -e /tmp/stop ]; do run; done &\nloop=$!\nkptitop record 2>/dev/null {name}.kpti --duration 3\n"
            );
            script += "touch /tmp/stop; wait $loop; rm /tmp/stop\n";
        }
    }
    let mut guest = Guest {
        cpus: 1,
        time_limit_s: 900,
        ..Guest::x86("6.1", &format!("pti={kpti}"))
    };
    [
        "dd",
        "cat",
        "redis-server",
        "redis-benchmark",
        "sqlite3",
        "find",
        "tar",
        "gzip",
    ]
    .iter()
    .for_each(|name| guest.add_program(name));
    eprintln!("boot {} of {BOOTS_A_SIDE} with pti={kpti}", round + 1);
    let results = guest.run(&format!("exec >/dev/null\n{script}"));
    for entry in fs::read_dir(results.0.path()).unwrap().flatten() {
        fs::copy(
            entry.path(),
            kept.join(format!("{kpti}{round}-{}", entry.file_name().display())),
        )
        .unwrap();
    }
}

fn files(kept: &Path, kpti: &str, name: &str) -> Vec<PathBuf> {
    (0..BOOTS_A_SIDE)
        .map(|round| kept.join(format!("{kpti}{round}-{name}")))
        .collect()
}

/// The best time in the second-fastest boot, so that one lucky boot can't set a side's time.
fn undisturbed_time_s(kept: &Path, kpti: &str, program: &str) -> f64 {
    let time = |line: &str| {
        line.split_once(' ')
            .map(|(from, to)| to.parse::<f64>().unwrap() - from.parse::<f64>().unwrap())
            .unwrap()
    };
    let best_time = |path: &PathBuf| {
        fs::read_to_string(path)
            .unwrap()
            .lines()
            .map(time)
            .fold(f64::MAX, f64::min)
    };
    let mut times_s: Vec<f64> = files(kept, kpti, &format!("{program}.times"))
        .iter()
        .map(best_time)
        .collect();
    times_s.sort_by(f64::total_cmp);
    times_s[1]
}

/// The host's loss and its range, in the median second of the recording where the program ran fastest.
fn estimate(kept: &Path, program: &str, profile: &Path) -> [f64; 3] {
    let pace = |report: &Value| {
        number(&report["total"]["syscalls_per_s"]) + number(&report["total"]["faults_per_s"])
    };
    let median_second = |recording: &PathBuf| {
        let replay = stdout_of(
            kptitop("replay --format json")
                .arg(recording)
                .arg("--profile")
                .arg(profile),
        );
        let mut reports = json_lines(&replay);
        reports.sort_by(|a, b| pace(a).total_cmp(&pace(b)));
        reports.swap_remove(reports.len() / 2)
    };
    let recordings = files(kept, "on", &format!("{program}.kpti"));
    let fastest = recordings
        .iter()
        .map(median_second)
        .max_by(|a, b| pace(a).total_cmp(&pace(b)))
        .unwrap();
    ["loss_pct", "loss_low_pct", "loss_high_pct"]
        .map(|field| number(&fastest["total"]["kpti"][field]))
}

fn fastest_profile(kept: &Path, kpti: &str) -> Value {
    let read = |path: &PathBuf| serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap();
    let total_ns = |profile: &Value| {
        profile["entries"]
            .as_object()
            .unwrap()
            .values()
            .map(|t| number(&t["ns"]))
            .sum()
    };
    let profiles = files(kept, kpti, "profile.json");
    profiles
        .iter()
        .map(read)
        .min_by(|a, b| f64::total_cmp(&total_ns(a), &total_ns(b)))
        .unwrap()
}

/// For the published, the one-boot and the paired estimate. The pair is joined as `bench --baseline` does it.
fn profiles(kept: &Path) -> [PathBuf; 3] {
    let (mut profile, paths) = (
        fastest_profile(kept, "on"),
        ["one-boot.json", "paired.json"].map(|name| kept.join(name)),
    );
    fs::write(&paths[0], profile.to_string()).unwrap();
    profile["baseline"] = fastest_profile(kept, "off");
    fs::write(&paths[1], profile.to_string()).unwrap();
    let [one_boot, paired] = paths;
    ["none".into(), one_boot, paired]
}

fn main() {
    let kept = in_repository("target/accuracy");
    // With --again, the model is run afresh on the last run's recordings.
    if !std::env::args().any(|argument| argument == "--again") {
        fs::create_dir_all(&kept).unwrap();
        (0..BOOTS_A_SIDE).for_each(|round| {
            ["off", "on"]
                .into_iter()
                .for_each(|kpti| boot(kpti, round, &kept))
        });
    }
    let profiles = profiles(&kept);
    println!(
        "| program | true loss | published | one boot (range) | paired | paired error |\n|---|---|---|---|---|---|"
    );
    let (mut errors_pct, mut outside, mut widest) = (Vec::new(), Vec::new(), 0f64);
    for (name, _) in PROGRAMS {
        let [off_s, on_s] = ["off", "on"].map(|kpti| undisturbed_time_s(&kept, kpti, name));
        let truth = 100.0 * (1.0 - off_s / on_s);
        let [[published, ..], [one_boot, low, high], [paired, ..]] = profiles
            .each_ref()
            .map(|profile| estimate(&kept, name, profile));
        let error_pct = (name != CONTROL).then(|| 100.0 * (paired / truth - 1.0));
        errors_pct.extend(error_pct.map(f64::abs));
        outside.extend(
            error_pct
                .filter(|_| !(low..=high).contains(&truth))
                .map(|_| name),
        );
        widest = widest.max(high / low);
        let error = error_pct.map_or("control".into(), |pct| format!("{pct:+.0}%"));
        println!(
            "| {name} | {truth:.1}% | {published:.1}% | {one_boot:.1}% ({low:.1}-{high:.1}) | {paired:.1}% | {error} |"
        );
    }
    let worst = errors_pct.iter().copied().fold(0.0, f64::max);
    println!(
        "\nPaired error: median {:.0}%, worst {worst:.0}%. Outside the one-boot range: {outside:?}. Widest range: {widest:.1} times.",
        median(&errors_pct)
    );
}

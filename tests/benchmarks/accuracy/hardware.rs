//! What a call would cost real programs without PCID on this machine: the refill that `trial`
//! measures plus the page-table switches, beside the what-if that kptitop shows for them.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

use crate::score::{
    Half, Range, Score, kept_rounds, loss_pct, median_range, new_round, read_json, replay,
};
use crate::support::{Running, in_repository, list, median, number, pinned, stdout_of};

/// `trial` can't make the switches, so they are taken at their published price.
const SWITCHES_NS: f64 = 300.0;
const SERVERS: [&str; 6] = [
    "redis",
    "nginx",
    "memcached",
    "lighttpd",
    "node-http",
    "mariadb",
];
const PROGRAM_CPU: usize = 1;
const CLIENT_CPU: usize = 0;

fn programs(half: Half) -> [&'static str; 10] {
    match half {
        Half::BuiltOn => [
            "dd",
            "redis",
            "nginx",
            "python-json",
            "python-files",
            "sqlite",
            "find",
            "php",
            "node-files",
            "wc",
        ],
        Half::HeldOut => [
            "memcached",
            "lighttpd",
            "node-http",
            "mariadb",
            "perl",
            "ruby",
            "tcl",
            "tar",
            "grep",
            "git",
        ],
    }
}

fn script(arguments: &[&str]) -> Command {
    let mut command = Command::new(in_repository("tests/benchmarks/accuracy/programs.sh"));
    command.args(arguments);
    command
}

/// The release build, whichever build of kptitop does the pricing.
fn measuring_kptitop(arguments: &str, folder: &Path) -> Command {
    let mut command = Command::new(in_repository("target/dist/kptitop-x86_64"));
    command.args(arguments.split(' ')).current_dir(folder);
    command.env("XDG_STATE_HOME", "/nonexistent");
    command.stdin(Stdio::null()).stderr(Stdio::null());
    command
}

fn start(cpu: usize, arguments: &[&str], folder: &Path) -> Running {
    let mut command = pinned(cpu, &script(arguments));
    command
        .current_dir(folder)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    Running(command.spawn().unwrap())
}

fn start_client(name: &str, folder: &Path) -> Option<Running> {
    std::thread::sleep(Duration::from_millis(if name == "mariadb" {
        1200
    } else {
        400
    }));
    SERVERS
        .contains(&name)
        .then(|| start(CLIENT_CPU, &["load", name], folder))
}

pub fn measure(round: &str) {
    stdout_of(Command::new(in_repository("assets/package/static.sh")).arg("x86_64"));
    let kept = new_round("hardware", round);
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    stdout_of(script(&["prepare"]).current_dir(folder));
    stdout_of(measuring_kptitop("bench --quick -o", folder).arg(kept.join("profile.json")));
    for name in [Half::BuiltOn, Half::HeldOut]
        .into_iter()
        .flat_map(programs)
    {
        eprintln!("round {round}: {name}");
        let program = pinned(PROGRAM_CPU, &script(&["run", name]));
        let mut trial = measuring_kptitop("trial no-pcid --duration 3 --format json --", folder);
        let trial = Running::start(trial.arg(program.get_program()).args(program.get_args()));
        let client = start_client(name, folder);
        fs::write(kept.join(format!("{name}.json")), trial.finish()).unwrap();
        drop(client);

        let program = start(PROGRAM_CPU, &["run", name], folder);
        let _client = start_client(name, folder);
        let options = format!("record --duration 3 -p {}", program.pid());
        let recording = kept.join(format!("{name}.kpti"));
        let _ = measuring_kptitop(&options, folder).arg(recording).status();
    }
}

/// The nanoseconds a call that the last second's what-if loss comes to.
fn estimate_ns(recording: &Path, profile: Option<&Path>) -> Option<Range> {
    recording.exists().then_some(())?;
    let reports = replay(recording, profile);
    let report = reports
        .iter()
        .rfind(|report| number(&report["interval_s"]) > 0.9)?;
    let process: &Value = list(&report["processes"]).first()?;
    // A what-if's loss is of the time without KPTI, which the host may be paying today.
    let work_pct = number(&process["cpu_pct"]) - number(&process["kpti"]["cpu_pct"]);
    let gap_ns = 1e7 * work_pct / process["syscalls_per_s"].as_f64()?;
    Some(loss_pct(&process["what_if"]["no_pcid"]).map(|pct| gap_ns * pct / (100.0 - pct)))
}

/// Truth and estimate are each the median of the rounds.
pub fn report(half: Half) {
    let rounds = kept_rounds("hardware");
    if rounds.is_empty() {
        return;
    }
    println!(
        "\nOn hardware, {}, in ns a call without PCID:\n",
        half.title()
    );
    println!("| program | truth (its rounds) | after `bench` | with no `bench` | published |");
    println!("|---|---|---|---|---|");
    let mut scores: [Score; 3] = Default::default();
    for name in programs(half) {
        let mut truths = Vec::new();
        let mut estimates: [Vec<Range>; 3] = Default::default();
        for round in &rounds {
            let trial = read_json(&round.join(format!("{name}.json")));
            truths.extend(
                trial["added_ns_per_call"]
                    .as_f64()
                    .map(|ns| ns + SWITCHES_NS),
            );
            let recording = round.join(format!("{name}.kpti"));
            let profile = round.join("profile.json");
            let profiles = [Some(profile.as_path()), None, Some(Path::new("none"))];
            for (found, profile) in estimates.iter_mut().zip(profiles) {
                found.extend(estimate_ns(&recording, profile));
            }
        }
        if truths.is_empty() || estimates[0].is_empty() {
            println!("| {name} | not measured | | | |");
            continue;
        }
        truths.sort_by(f64::total_cmp);
        let truth = median(&truths);
        print!(
            "| {name} | {truth:.0} ({:.0}-{:.0}) |",
            truths[0],
            truths[truths.len() - 1]
        );
        for (score, found) in scores.iter_mut().zip(&estimates) {
            print!(" {} |", score.add(truth, median_range(found)));
        }
        println!();
    }
    println!();
    for (score, title) in scores
        .iter()
        .zip(["After bench", "With no bench", "Published"])
    {
        score.print(title);
    }
}

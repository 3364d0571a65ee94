//! The command line's contract: names, formats, exit codes and messages.

use std::process::Stdio;

use crate::support::*;

#[test]
fn bad_input_gets_one_clear_line_and_the_right_status() {
    for (arguments, status, words) in [
        ("--nonsense", 2, "--nonsense"),
        ("sta", 2, "stat"),
        ("stat 0", 2, "more than zero"),
        ("stat -d -1", 2, "negative"),
        ("stat 1 0", 2, "above zero"),
        ("stat --format yaml", 2, "json"),
        ("stat -p abc", 2, "pid"),
        ("stat -p 4194305", 1, "no process has pid"),
        ("stat -C 3-1", 2, "backwards"),
        ("stat -C 9999", 2, "not online"),
        ("stat --cgroup /no/such", 1, "no cgroup"),
        ("stat --budget 200%", 2, "at most 100%"),
        ("stat --profile /no/such", 1, "/no/such"),
        ("estimate", 2, "--syscalls"),
        ("estimate --syscalls 1,5", 2, "ambiguous"),
        ("estimate --syscalls 5k --wss 3parsecs", 2, "parsecs"),
        ("check --root /no/such", 1, "/no/such"),
        ("check --root assets", 1, "holds no host"),
        ("check --root Cargo.toml", 1, "unpack it"),
        ("replay Cargo.toml", 1, "not a kptitop recording"),
        ("record -", 2, "not to stdout"),
        (
            "replay tests/formats/recording-v1.kpti --cgroup /typo",
            1,
            "no process",
        ),
        ("bench --baseline Cargo.toml", 1, "not valid JSON"),
        ("bench -o /no/such/file", 1, "can't write"),
        ("serve --listen nowhere", 2, "127.0.0.1:9784"),
        ("stat -- /no/such", 127, "can't run"),
    ] {
        let output = kptitop(arguments).output().unwrap();
        let message = text(&output.stderr);
        assert_eq!(
            (
                output.status.code(),
                message.lines().count(),
                output.stdout.len()
            ),
            (Some(status), 1, 0),
            "{arguments}: {message}"
        );
        assert!(
            message.starts_with("kptitop: ") && message.contains(words),
            "{arguments}: {message}"
        );
    }
}

#[test]
fn help_lists_every_name_that_scripts_rely_on() {
    let subcommands = [
        "", "stat", "check", "estimate", "bench", "load", "wss", "record", "replay", "diff",
        "serve",
    ];
    insta::assert_snapshot!(
        subcommands
            .map(|name| stdout_of(kptitop(&format!("{name} -h")).env("COLUMNS", "100")))
            .join("\n")
    );
    assert!(stdout_of(&mut kptitop("man")).contains("KPTITOP RECORD"));
    assert!(stdout_of(&mut kptitop("completions bash")).contains("--rates-from"));
}

#[test]
fn every_null_in_json_has_a_reason_whatever_the_privileges() {
    let _alone = crate::alone();
    for source in ["auto", "proc"] {
        let report = json_lines(&stdout_of(&mut kptitop(&format!(
            "--source {source} stat 0.2 1 --format json"
        ))))
        .remove(0);
        assert_eq!(report["schema"], 1);
        for row in [&report["total"]]
            .into_iter()
            .chain(list(&report["cpus"]))
            .chain(list(&report["processes"]))
        {
            for (field, _) in row
                .as_object()
                .unwrap()
                .iter()
                .filter(|(_, value)| value.is_null())
            {
                assert!(
                    row["unavailable"][field].is_string()
                        || report["unavailable"][field].is_string(),
                    "{field} of {row}"
                );
            }
        }
        assert_eq!(
            source == "proc" || !source_works("bpf") && !source_works("perf"),
            report["inexact"]["syscalls_per_s"] == "partial"
        );
    }
}

#[test]
fn text_csv_and_tlbstat() {
    let _alone = crate::alone();
    assert_eq!(stdout_of(&mut kptitop("stat 100ms 2")).lines().count(), 4);
    let csv = stdout_of(&mut kptitop("stat 0.1 2 --format csv --per-cpu --top 1"));
    let widths: std::collections::BTreeSet<usize> =
        csv.lines().map(|line| line.split(',').count()).collect();
    assert!(
        widths.len() == 1 && csv.contains(",cpu,") && csv.contains(",total,"),
        "{csv}"
    );
    let tlbstat = kptitop("stat 0.1 1 --format tlbstat").output().unwrap();
    match source_works("pmu") {
        true => assert!(text(&tlbstat.stdout).starts_with("K_CYCLES")),
        false => assert!(
            tlbstat.status.code() == Some(1)
                && tlbstat.stdout.is_empty()
                && text(&tlbstat.stderr).contains("hardware counters")
        ),
    }
}

#[test]
fn without_a_terminal_it_acts_as_stat_and_a_closed_pipe_is_no_failure() {
    let _alone = crate::alone();
    let mut running = Running::start(kptitop("-d 50ms").stderr(Stdio::null()));
    assert!(running.line().starts_with("KPTI ") && running.line().starts_with("TIME"));
    drop(running.0.stdout.take());
    assert!(running.0.wait().unwrap().success());
}

#[test]
fn a_commands_status_and_stdout_are_its_own() {
    let _alone = crate::alone();
    let output = kptitop("stat -- sh -c")
        .arg("echo hello; exit 7")
        .output()
        .unwrap();
    assert_eq!(
        (output.status.code(), text(&output.stdout).as_str()),
        (Some(7), "hello\n")
    );
    assert!(text(&output.stderr).contains("elapsed"));
    for (signal, status) in [(15, 143), (35, 163)] {
        assert_eq!(
            kptitop("stat -- sh -c")
                .arg(format!("kill -{signal} $$"))
                .output()
                .unwrap()
                .status
                .code(),
            Some(status)
        );
    }
    assert_eq!(
        kptitop("stat -o /dev/full -- sh -c")
            .arg("exit 7")
            .output()
            .unwrap()
            .status
            .code(),
        Some(7)
    );
}

#[test]
fn what_a_captured_host_lacks_is_unknown() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("uname"), "Linux db1 5.15.0").unwrap();
    let check = json_lines(&stdout_of(
        kptitop("check --format json --root").arg(folder.path()),
    ))
    .remove(0);
    assert!(
        check["kpti_state"] == "unknown"
            && check["cpus_online"].is_null()
            && check["pcid"].is_null()
    );
}

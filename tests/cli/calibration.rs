//! `bench`, profiles, `load` and `wss`.

use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::*;

#[test]
fn a_profile_is_made_found_again_and_set_aside_when_stale() {
    let _alone = crate::alone();
    let state = tempfile::tempdir().unwrap();
    let default = state.path().join("kptitop/profile.json");
    std::fs::create_dir(state.path().join("kptitop")).unwrap();
    let table = stdout_of(kptitop("bench --quick -o").arg(&default));
    assert!(
        [
            "null syscall",
            "socket",
            "page fault",
            "4 MiB hot",
            "(published)"
        ]
        .iter()
        .all(|words| table.contains(words)),
        "{table}"
    );

    let estimate = |options: &str| {
        let output = kptitop(&format!("estimate --syscalls 50k {options}"))
            .env("XDG_STATE_HOME", state.path())
            .output()
            .unwrap();
        text(&output.stdout) + &text(&output.stderr)
    };
    assert!(estimate("").contains("calibrated"));
    assert!(estimate("--profile none").contains("published"));
    assert_eq!(
        estimate(""),
        estimate(&format!("--profile {}", default.display()))
    );
    let mut profile: Value = serde_json::from_slice(&std::fs::read(&default).unwrap()).unwrap();
    profile["host"]["kernel"] = "2.6.32".into();
    std::fs::write(&default, profile.to_string()).unwrap();
    assert!(estimate("").contains("stale"));

    let mut interrupted = Running::start(
        kptitop("bench --quick")
            .env("XDG_STATE_HOME", state.path())
            .stderr(Stdio::piped()),
    );
    std::io::Read::read_exact(interrupted.0.stderr.as_mut().unwrap(), &mut [0; 5]).unwrap();
    interrupted.signal(Signal::SIGTERM);
    assert!(!interrupted.0.wait().unwrap().success());
    assert_eq!(
        std::fs::read_to_string(&default).unwrap(),
        profile.to_string()
    );
}

#[test]
fn with_no_profile_the_host_is_timed_at_start_and_a_recording_carries_that() {
    let folder = tempfile::tempdir().unwrap();
    for (options, basis) in [("", "calibrated"), ("--profile none", "published")] {
        let recording = folder.path().join(basis);
        stdout_of(kptitop(&format!("record -d 100ms --duration 0.3 {options}")).arg(&recording));
        let reports = json_lines(&stdout_of(kptitop("replay --format json").arg(&recording)));
        assert_eq!(reports[0]["total"]["what_if"]["pcid"]["basis"], basis);
    }
}

#[test]
fn a_version_1_profile_is_still_used() {
    let options = "estimate --syscalls 50k --format json --profile tests/formats/profile-v1.json";
    assert_eq!(
        json_lines(&stdout_of(&mut kptitop(options)))[0]["basis"],
        "calibrated"
    );
}

#[test]
fn a_run_beside_kptitop_serve_never_becomes_the_default() {
    let _alone = crate::alone();
    if !has_bpf() {
        return;
    }
    let state = tempfile::tempdir().unwrap();
    let serve = Running::start(kptitop("serve --listen 127.0.0.1:0").stderr(Stdio::null()));
    let output = kptitop("bench --quick")
        .env("XDG_STATE_HOME", state.path())
        .output()
        .unwrap();
    assert!(
        text(&output.stderr).contains(&format!(
            "tracer was running: kptitop (pid {})",
            serve.pid()
        )),
        "{}",
        text(&output.stderr)
    );
    assert!(!state.path().join("kptitop/profile.json").exists());
}

#[test]
fn load_holds_its_rate_and_wss_finds_its_memory() {
    let _alone = crate::alone();
    let mut load = Running::start(&mut kptitop(
        "load --rate 20k --wss 192MiB --duration 3 --format json",
    ));
    load.line();
    let set = json_lines(&stdout_of(&mut kptitop(&format!(
        "wss {} 0.5 --format json",
        load.pid()
    ))))
    .remove(0);
    assert_near(number(&set["referenced_bytes"]), f64::from(192 << 20), 15.0);
    assert_near(
        number(&json_lines(&load.finish())[0]["syscalls_per_s"]),
        20_000.0,
        10.0,
    );
}

#[test]
fn a_working_set_beyond_free_memory_is_refused() {
    let output = kptitop("load --wss 900TB").output().unwrap();
    assert!(output.status.code() == Some(1) && text(&output.stderr).contains("free"));
}

//! With each kind of privilege taken away it starts, shows what it can, names the true cause, and
//! the cure that it prints works.

use std::sync::OnceLock;

use serde_json::Value;

use crate::HELPERS;
use crate::support::guest::{Guest, Results};
use crate::support::*;

/// `try NAME LAUNCHER...` saves what check and stat say. `cure NAME SOURCE` runs the command that was printed.
const TRY: &str = r#"
try() { name=$1; shift; "$@" kptitop check --format json >$name.check; "$@" kptitop stat 0.5 1 --format json >$name.stat 2>$name.notes; }
cure() { sh -c "$(sed "s/.*\"name\":\"$2\"//; s/}.*//; s/.*run: //; s/\"//" $1.check)"; }
workload as-user '' workload writes 1 500 999 &
"#;

const SCRIPT: &str = r#"
user="workload as-user"
for level in 3 2 1 0 -1; do sysctl -w kernel.perf_event_paranoid=$level; try paranoid$level $user ''; done
sysctl -w kernel.perf_event_paranoid=3; try capabilities3 $user 38,39; try admin $user 21
cure paranoid3 software_events; try cured $user ''
sysctl -w kernel.perf_event_paranoid=2; try capabilities $user 38,39
try root
try no-bpf workload refuse bpf
cure no-bpf perf; try no-bpf-cured workload refuse bpf
try no-perf workload refuse perf
umount /sys/kernel/tracing
try few-files sh -c 'ulimit -n 20; exec "$@"' -
try soft-limit sh -c 'ulimit -S -n 12; exec "$@"' -
sh -c 'ulimit -n 6; exec kptitop stat' 2>no-files
mount -o remount,hidepid=2 /proc; try hidepid $user ''; try hidepid-root; $user '' kptitop stat -p 1 2>hidden-pid

chown 1000:1000 /home/user; echo precious >/etc/victim; mkdir /etc/folder
sudo="env SUDO_UID=1000 SUDO_GID=1000 SUDO_USER=user"
$user '' sh -c 'ln -s /etc/victim /tmp/planted; ln -s /etc/folder /tmp/folder; ln -s /etc/folder /home/user/.local'
for command in 'record --force --duration 0.2 /tmp/planted' 'record --duration 0.2 /tmp/folder/x' 'bench -o /tmp/planted' 'stat 1 1 -o /tmp/planted' bench; do
    $sudo kptitop $command 2>>refusals
done
cat /etc/victim >untouched; ls /etc/folder >>untouched
rm /home/user/.local
$user '' sh -c 'mkdir -p /home/user/.local/state/kptitop; kptitop bench --quick -o /home/user/.local/state/kptitop/profile.json'
$sudo kptitop check --format json >sudo.check
"#;

fn results() -> &'static Results {
    static RESULTS: OnceLock<Results> = OnceLock::new();
    RESULTS.get_or_init(|| Guest::x86("6.12", "pti=on").run(&format!("{TRY}{SCRIPT}")))
}

/// Checks which source the case ended up with, and that it saw the user's writes. Returns its report.
#[track_caller]
fn assert_uses(results: &Results, case: &str, source: &str) -> Value {
    let report = results.last(&format!("{case}.stat"));
    assert_eq!(report["probe"]["source"], source, "{case}");
    assert!(
        number(&report["total"]["syscalls_per_s"]) > 100.0
            && report["total"]["busy_pct"].is_number(),
        "{case}: {report}"
    );
    assert_eq!(
        report["inexact"]["syscalls_per_s"] == "partial",
        source == "proc",
        "{case}"
    );
    report
}

/// The reason and the cure, or nothing if the source works.
fn complaint(results: &Results, case: &str, name: &str) -> String {
    let check = results.last(&format!("{case}.check"));
    ["reason", "cure"]
        .map(|field| source(&check, name)[field].as_str().unwrap_or_default())
        .concat()
}

fn has_per_cpu_switches(report: &Value) -> bool {
    report["cpus"][0]["cswch_per_s"].is_number()
}

#[test]
fn root_and_capabilities_alone_get_everything() {
    for case in [
        "root",
        "capabilities",
        "admin",
        "soft-limit",
        "hidepid-root",
    ] {
        assert!(
            has_per_cpu_switches(&assert_uses(results(), case, "bpf")),
            "{case}"
        );
    }
    assert!(!has_per_cpu_switches(&assert_uses(
        results(),
        "capabilities3",
        "bpf"
    )));
    assert!(complaint(results(), "capabilities3", "software_events").contains("CAP_SYS_ADMIN"));
}

#[test]
fn an_ordinary_user_at_each_paranoid_level() {
    for level in [3, 2, 1, 0, -1] {
        let case = format!("paranoid{level}");
        let report = assert_uses(results(), &case, "proc");
        assert!(
            has_per_cpu_switches(&report) == (level <= 0)
                && report["total"]["cswch_per_s"].is_number()
        );
        assert_eq!(
            complaint(results(), &case, "software_events")
                .contains(&format!("paranoid is {level}")),
            level > 0
        );
        assert!(
            complaint(results(), &case, "bpf").contains("sudo")
                && complaint(results(), &case, "pmu").contains("no PMU")
        );
        assert!(
            results()
                .text(&format!("{case}.notes"))
                .contains("sudo adds")
        );
    }
    assert!(has_per_cpu_switches(&assert_uses(
        results(),
        "cured",
        "proc"
    )));
}

#[test]
fn a_seccomp_filter_is_named_and_the_other_source_takes_over() {
    assert_uses(results(), "no-bpf", "proc");
    assert_uses(results(), "no-bpf-cured", "perf");
    assert_uses(results(), "no-perf", "bpf");
    assert!(
        complaint(results(), "no-bpf", "bpf").contains("seccomp")
            && complaint(results(), "no-perf", "software_events").contains("seccomp")
    );
}

#[test]
fn a_low_descriptor_limit_is_named() {
    assert!(
        assert_uses(results(), "few-files", "proc")["probe"]["note"]
            .as_str()
            .unwrap()
            .contains("ulimit -n")
    );
    assert!(results().text("no-files").contains("limit of 6 open files"));
}

#[test]
fn hidepid_is_named() {
    assert_eq!(
        assert_uses(results(), "hidepid", "proc")["inexact"]["processes"],
        "partial"
    );
    assert!(
        complaint(results(), "hidepid", "proc").contains("hidepid")
            && results().text("hidden-pid").contains("hidepid")
    );
}

#[test]
fn root_follows_no_planted_symlink() {
    assert_eq!(
        results()
            .text("refusals")
            .lines()
            .filter(|line| line.contains("is a symlink"))
            .count(),
        5
    );
    assert_eq!(results().text("untouched"), "precious\n");
}

#[test]
fn sudo_finds_the_profile_made_without_it() {
    assert!(
        results().last("sudo.check")["profile"]
            .as_str()
            .unwrap()
            .starts_with("/home/user/")
    );
}

#[test]
fn under_lockdown_bpf_still_counts_and_isolated_cpus_are_not_interrupted() {
    let script = "try lockdown; workload spin 999 &
        watch isolated; await_text isolated --cycle; done_watching isolated
        watch cycled --cycle; await_text cycled sampled; done_watching cycled";
    let results = Guest::x86("6.1", "lockdown=confidentiality isolcpus=1").run(&format!(
        "{HELPERS}{TRY}mount -t tracefs none /sys/kernel/tracing\n{script}"
    ));
    assert_uses(&results, "lockdown", "bpf");
    assert!(complaint(&results, "lockdown", "perf").contains("lockdown"));
    let parked = results.last("isolated");
    assert!(
        parked["probe"]["duty_pct"] == 0.0
            && parked["probe"]["note"]
                .as_str()
                .unwrap()
                .contains("--cycle"),
        "{parked}"
    );
    let cycled = results.reports("cycled");
    assert!(
        cycled
            .iter()
            .all(|report| report["probe"]["source"] == "bpf")
    );
    assert!(
        cycled
            .iter()
            .any(|report| report["inexact"]["syscalls_per_s"] == "sampled")
    );
}

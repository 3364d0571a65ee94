//! Hosts whose /proc is not what it seems, made in private namespaces.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

#[test]
fn where_proc_stat_is_a_containers_view_the_total_is_of_its_processes() {
    let _alone = crate::alone();
    if !has_bpf() {
        return;
    }
    let stand_in = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&stand_in, "cpu  9 0 9 9\ncpu0 9 0 9 9\nctxt 5\n").unwrap();
    let script = r#"mount --bind "$1" /proc/stat
        taskset -c "$3" "$2" spin 60 & "$0" stat 0.5 2 --exact --format json"#;
    let mut command = Command::new("unshare");
    command
        .args([
            "--pid",
            "--fork",
            "--mount-proc",
            "sh",
            "-c",
            script,
            KPTITOP,
        ])
        .args([stand_in.path(), workload_path()])
        .arg(crate::counting::last_cpu().to_string());
    let report: Value = json_lines(&stdout_of(&mut command)).remove(1);
    let load = &report["processes"][0];
    assert_eq!(load["name"], "workload");
    assert_near(
        number(&report["total"]["syscalls_per_s"]),
        number(&load["syscalls_per_s"]),
        5.0,
    );
    assert!(!report["verdict"].to_string().contains("idle"), "{report}");
}

//! `serve`, alone and under a real Prometheus.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::*;

fn request(port: u16, line: &str) -> Option<(String, String)> {
    let (mut stream, mut response) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
    stream
        .write_all(format!("{line} HTTP/1.0\r\n\r\n").as_bytes())
        .ok()?;
    stream.read_to_string(&mut response).ok()?;
    response
        .split_once("\r\n\r\n")
        .map(|(head, body)| (head.into(), body.into()))
}

fn serve(interval: &str) -> (Running, u16) {
    let port = free_port();
    let server = Running::start(
        kptitop(&format!("serve -d {interval} --listen 127.0.0.1:{port}")).stderr(Stdio::null()),
    );
    wait_for("a page", || {
        request(port, "GET /metrics").filter(|(_, page)| page.contains("kptitop_busy_ratio"))
    });
    (server, port)
}

#[test]
fn idle_clients_block_nothing_and_scrapes_cause_no_sampling() {
    let _alone = crate::alone();
    let (_server, port) = serve("1");
    let _idle: Vec<TcpStream> = (0..200)
        .map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap())
        .collect();
    let pages: std::collections::BTreeSet<String> = (0..30)
        .map(|_| request(port, "GET /metrics").unwrap().1)
        .collect();
    assert!(pages.len() < 10);
    for (line, status) in [
        ("GET /other", "404"),
        ("POST /metrics", "405"),
        ("\x01", "400"),
        ("HEAD /metrics", "200"),
    ] {
        assert!(request(port, line).unwrap().0.contains(status), "{line}");
    }
}

#[test]
fn prometheus_scrapes_it_and_answers_the_dashboards_queries() {
    let _alone = crate::alone();
    if !has_bpf()
        || !can_run(
            "TOOLS",
            Command::new("promtool").arg("--version").output().is_ok(),
            "it needs Prometheus",
        )
    {
        return;
    }
    let _load = Running::start(&mut workload("pace 80 0.002 120"));
    let ((_server, port), folder) = (serve("200ms"), tempfile::tempdir().unwrap());
    std::fs::write(
        folder.path().join("page"),
        request(port, "GET /metrics").unwrap().1,
    )
    .unwrap();
    stdout_of(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(std::fs::File::open(folder.path().join("page")).unwrap()),
    );
    stdout_of(Command::new("promtool").args(["test", "rules", "tests/cli/alerts-test.yml"]));

    let config = format!(
        "scrape_configs: [{{job_name: kptitop, scrape_interval: 1s, static_configs: [{{targets: ['127.0.0.1:{port}']}}]}}]"
    );
    std::fs::write(folder.path().join("prometheus.yml"), config).unwrap();
    let (query_port, mut prometheus) = (free_port(), Command::new("prometheus"));
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address=127.0.0.1:{query_port}"),
    ]);
    let _prometheus = Running::start(prometheus.current_dir(folder.path()).stderr(Stdio::null()));
    let dashboard: Value =
        serde_json::from_slice(&std::fs::read("assets/dashboard.json").unwrap()).unwrap();
    for target in list(&dashboard["panels"])
        .iter()
        .flat_map(|panel| list(&panel["targets"]))
    {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$instance", ".*")
            .replace("$__rate_interval", "1m");
        let escaped: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer = || {
            serde_json::from_str::<Value>(
                &request(query_port, &format!("GET /api/v1/query?query={escaped}"))?.1,
            )
            .ok()
        };
        wait_for(&query, || {
            answer().filter(|answer| !list(&answer["data"]["result"]).is_empty())
        });
    }
}

#[test]
fn two_hundred_clients_at_once_are_all_answered() {
    let _alone = crate::alone();
    let (_server, port) = serve("1");
    let clients: Vec<TcpStream> = (0..200)
        .map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap())
        .collect();
    for mut client in &clients {
        client.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    }
    for client in clients {
        assert!(std::io::read_to_string(client).unwrap().contains("200 OK"));
    }
}

/// An old systemd passes over a name that it lacks, which turns a list of allowed calls into a trap.
#[test]
fn the_unit_only_denies_syscalls_and_names_no_group_of_them() {
    let unit = std::fs::read_to_string("assets/kptitop.service").unwrap();
    let filters: Vec<&str> = unit
        .lines()
        .filter_map(|line| line.strip_prefix("SystemCallFilter="))
        .collect();
    assert!(!filters.is_empty());
    for filter in filters {
        for name in filter.strip_prefix('~').unwrap().split(' ') {
            assert!(name.parse::<syscalls::Sysno>().is_ok(), "{name}");
        }
    }
}

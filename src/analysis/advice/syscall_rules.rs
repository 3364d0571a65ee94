//! Advice on what processes ask of the kernel: dominant syscalls, small I/O, and storms.

use super::{Advice, WORTH_CPU_PCT, payers, perf_target};
use crate::analysis::report::{Report, Row, SyscallRate};
use crate::model::entry::Entry;
use crate::model::host::Host;
use crate::model::syscall::{entry_for, suggests_sockets};
use crate::model::value::{Value, number};
use crate::text::human::{bytes, count, printable};

/// A family of syscalls dominates a process from this share of its calls.
const DOMINANT_SHARE: f64 = 0.4;
const LARGE_TRANSFER_BYTES: f64 = 32_768.0;
const SMALL_TRANSFER_BYTES: f64 = 4_096.0;

#[derive(Clone, Copy, PartialEq)]
enum Family<'a> {
    Files,
    Sockets,
    Futex,
    Clock,
    Other(&'a str),
}

pub fn advise(host: &Host, report: &Report) -> Vec<Advice> {
    let mut advice: Vec<Advice> = Vec::new();
    for found in payers(report).flat_map(|(row, _)| dominant_syscall(host, report, row)) {
        // Workers of one name would each get the same words.
        match advice
            .iter_mut()
            .find(|known| known.headline == found.headline)
        {
            Some(known) => {
                known.gain_cpu_pct = known
                    .gain_cpu_pct
                    .zip(found.gain_cpu_pct)
                    .map(|(a, b)| a + b)
            }
            None => advice.push(found),
        }
    }
    advice.extend(storms(report));
    advice
}

fn family_of(name: &str, uses_sockets: bool) -> Family<'_> {
    let transfers = ["read", "write", "send", "recv"]
        .iter()
        .any(|word| name.contains(word))
        && !name.contains("readlink");
    match entry_for(name, uses_sockets) {
        Entry::Socket if transfers => Family::Sockets,
        _ if transfers => Family::Files,
        _ if name.starts_with("futex") => Family::Futex,
        _ if matches!(
            name,
            "clock_gettime" | "clock_gettime64" | "gettimeofday" | "time"
        ) =>
        {
            Family::Clock
        }
        _ => Family::Other(name),
    }
}

fn dominant_syscall(host: &Host, report: &Report, row: &Row) -> Vec<Advice> {
    let all_per_s = number(&row.syscalls_per_s).unwrap_or(0.0);
    let uses_sockets = row
        .syscalls
        .iter()
        .any(|rate| suggests_sockets(&rate.name) && rate.per_s > 0.005 * all_per_s);
    let members = |like: &str| -> Vec<&SyscallRate> {
        row.syscalls
            .iter()
            .filter(|rate| family_of(&rate.name, uses_sockets) == family_of(like, uses_sockets))
            .collect()
    };
    let is_dominant = |top: &&SyscallRate| {
        members(&top.name)
            .iter()
            .map(|rate| rate.per_s)
            .sum::<f64>()
            >= DOMINANT_SHARE * all_per_s
    };
    let Some(top) = row
        .syscalls
        .iter()
        .take(4)
        .find(is_dominant)
        .filter(|top| top.name != "(unknown)")
    else {
        return Vec::new();
    };
    let family = family_of(&top.name, uses_sockets);
    let (per_s, cost_pct) = members(&top.name)
        .iter()
        .fold((0.0, 0.0), |(n, pct), rate| {
            (n + rate.per_s, pct + rate.cost_cpu_pct)
        });
    let transfer_bytes = row
        .process()
        .and_then(|process| process.io_bytes_per_s)
        .filter(|_| family == Family::Files)
        .map(|b| b / per_s);
    if cost_pct < WORTH_CPU_PCT / 2.0 || transfer_bytes >= Some(LARGE_TRANSFER_BYTES) {
        return Vec::new();
    }
    let name = printable(&row.name()).into_owned();
    let slow_clock = host
        .clocksource
        .as_deref()
        .filter(|source| !matches!(*source, "tsc" | "arch_sys_counter"));
    // The share of the calls that each cure is taken to remove.
    let (id, headline, cure, removable) = match (family, slow_clock) {
        (Family::Files, _) => (
            "larger_io",
            format!("Use larger reads and writes in {name}"),
            "Buffer them, or use readv and writev.".into(),
            0.75,
        ),
        (Family::Sockets, _) => (
            "batching",
            format!("Batch {name}'s network calls"),
            "Pipeline requests, or use sendmmsg, recvmmsg or io_uring.".into(),
            0.5,
        ),
        (Family::Futex, _) => (
            "futex_contention",
            format!("Ease lock contention in {name}"),
            "A futex call means that a thread had to wait. Use fewer threads or finer locks."
                .into(),
            0.5,
        ),
        (Family::Clock, Some(source)) => {
            let cure = format!(
                "The clock source is {source}, which can defeat the vDSO. See if tsc is in /sys/devices/system/clocksource/clocksource0/available_clocksource."
            );
            (
                "clock_source",
                format!("Change the clock source from {source}"),
                cure,
                1.0,
            )
        }
        _ => (
            "dominant_syscall",
            format!("Cut {name}'s {} calls", top.name),
            "Cache the result, or call less often.".to_owned(),
            0.5,
        ),
    };
    let names: Vec<&str> = members(&top.name)
        .iter()
        .take(2)
        .map(|rate| &*rate.name)
        .collect();
    let size = transfer_bytes.map_or(String::new(), |size| {
        format!(", moving {} each", bytes(size))
    });
    let evidence = format!(
        "{name} calls {} {}/s, {:.0}% of its syscalls{size}.",
        names.join(" and "),
        count(per_s),
        100.0 * per_s / all_per_s
    );
    let gain_cpu_pct = Some(removable * cost_pct / report.cpu_count() as f64);
    let stacks = format!(
        "perf record -g -e {} {} -- sleep 1 && perf report --stdio",
        tracepoint(&top.name),
        perf_target(row)
    );
    let mut advice = vec![Advice {
        id,
        headline,
        evidence: format!("{evidence} {cure}"),
        command: Some(stacks),
        gain_cpu_pct,
    }];
    if host.virtualized == Some(true)
        && transfer_bytes.is_some_and(|size| size <= SMALL_TRANSFER_BYTES)
    {
        advice.push(Advice {
            id: "small_io_in_guest",
            headline: format!("Make fewer, larger transfers from {name} in this guest"),
            evidence: format!("{evidence} In a guest, each one that reaches a device also exits to the hypervisor. SR-IOV or passthrough avoids the exits."),
            command: Some("iostat -x 1 3".into()),
            gain_cpu_pct: gain_cpu_pct.map(|gain| gain / 2.0),
        });
    }
    advice
}

/// A few tracepoints are named after the kernel's function and not the syscall.
fn tracepoint(syscall: &str) -> String {
    match syscall {
        "stat" | "fstat" | "lstat" | "uname" => format!("syscalls:sys_enter_new{syscall}"),
        "sendfile" => "syscalls:sys_enter_sendfile64".into(),
        _ if syscall.contains('-') || syscall.starts_with("syscall_") => {
            "raw_syscalls:sys_enter".into()
        }
        _ => format!("syscalls:sys_enter_{syscall}"),
    }
}

fn storms(report: &Report) -> impl Iterator<Item = Advice> {
    let storm = |id, event: &str, rate: fn(&Row) -> &Value, cost_cpu_pct: f64, cure: &str| {
        let per_s = number(rate(&report.total))?;
        let worst = report.processes.iter().max_by(|a, b| {
            number(rate(a))
                .unwrap_or(0.0)
                .total_cmp(&number(rate(b)).unwrap_or(0.0))
        })?;
        let share_of_cost = cost_cpu_pct / report.total.cost_cpu_pct(report.lead)?;
        let (name, words) = (
            printable(&worst.name()).into_owned(),
            event.replace('-', " "),
        );
        (cost_cpu_pct * report.cpu_count() as f64 >= WORTH_CPU_PCT && share_of_cost >= 0.15).then(
            || Advice {
                id,
                headline: format!("Cut {name}'s {words}"),
                evidence: format!(
                    "There are {} {words} a second, and {name} has most. {cure}",
                    count(per_s)
                ),
                command: Some(format!(
                    "perf record -g -e {event} {} -- sleep 1 && perf report --stdio",
                    perf_target(worst)
                )),
                gain_cpu_pct: Some(0.5 * cost_cpu_pct),
            },
        )
    };
    let reuse = "Reuse memory and processes in place of making new ones, or use huge pages.";
    let coarsen = "Use fewer threads, or hand work over in larger batches.";
    let faults = storm(
        "fault_storm",
        "page-faults",
        |row| &row.faults_per_s,
        report.causes.faults_cpu_pct,
        reuse,
    );
    let switches = storm(
        "switch_storm",
        "context-switches",
        |row| &row.cswch_per_s,
        report.causes.switches_cpu_pct,
        coarsen,
    );
    faults.into_iter().chain(switches)
}

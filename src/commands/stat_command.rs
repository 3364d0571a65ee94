//! `kptitop stat -- COMMAND`: one report over a command and all its descendants.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};

use anyhow::Result;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use rustc_hash::FxHashSet;
use tokio::signal::unix::{SignalKind, signal};

use super::args::Stat;
use super::streams::{Sink, note};
use crate::estimate::merge::{Match, Merger};
use crate::estimate::selection::keep_processes;
use crate::model::reason::Reason;
use crate::model::sample::{Gap, Identity, ProcessSample, Sample, Source};
use crate::model::syscall::{SyscallCount, SyscallId};
use crate::model::value::Quality;
use crate::output::batch::Batch;
use crate::sources::procfs::pid_files::{self, PidView};
use crate::sys::process::{die_with_parent, keep_descriptor_limit, reap_any_child};

pub async fn run(args: Stat) -> Result<ExitCode> {
    let setup = super::stat::prepare(&args)?;
    let mut sink = Sink::file_or(args.printing.output.as_deref(), Sink::stderr())?;
    let name = args.command[0].to_string_lossy();
    let mut command = Command::new(&args.command[0]);
    keep_descriptor_limit(die_with_parent(command.args(&args.command[1..])))?;
    // Orphans then come to kptitop, and stay in the family.
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut child_ended = signal(SignalKind::child())?;
    let mut sampler = setup.start()?;
    // A script that ends in `exec kptitop` leaves it children that are not the command's.
    let own_pid = PidView::detect().own_pid;
    let outsiders = pid_files::children(own_pid)
        .into_iter()
        .chain([own_pid])
        .collect();
    let child = match command.spawn() {
        Ok(child) => Pid::from_raw(child.id() as i32),
        Err(error) => {
            note(&format!("can't run {name}: {error}"));
            return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            }));
        }
    };
    let members = FxHashSet::from_iter([own_pid, child.as_raw() as u32]);
    let mut family = Family {
        outsiders,
        members,
        label: format!("command {name}"),
        merger: Merger::new(Match::Pid),
    };
    let status = loop {
        tokio::select! {
            next = sampler.next() => match next? {
                Ok(sample) => family.add(sample),
                // The terminal sends these to the command as well.
                Err(Signal::SIGINT | Signal::SIGQUIT) if io::IsTerminal::is_terminal(&io::stdin()) => {}
                Err(signal) => drop(kill(child, signal)),
            },
            _ = child_ended.recv() => if let Some(status) = reap(child) { break status },
        }
    };
    let reaped_io_calls = pid_files::reaped_io_calls(own_pid);
    sampler
        .feed
        .finish()
        .await
        .into_iter()
        .for_each(|sample| family.add(sample));
    let mut whole = family.merger.finish();
    if whole.scope.cpus.is_none() {
        let unseen = unseen_work(&whole, reaped_io_calls, &name)?;
        whole.processes.extend(unseen);
    } else if whole.probe.source != Source::Bpf {
        whole
            .gaps
            .insert(Gap::Processes, Reason::BriefProcessesMissed);
    }
    let report = Batch::new(
        &setup.host,
        setup.profile.profile.as_ref(),
        args.printing.options(),
    )
    .summary(&whole);
    // A failed command must not look like a success because its report had no reader.
    match report.and_then(|report| sink.emit(report)) {
        Err(error) if status == 0 => return Err(error),
        Err(error) => note(&format!("{error:#}")),
        Ok(()) => {}
    }
    Ok(ExitCode::from(status))
}

/// Reaps whatever has ended. Returns the command's status, as a shell would give it, once it has.
fn reap(command: Pid) -> Option<u8> {
    let ended =
        std::iter::from_fn(reap_any_child).filter(|(pid, _)| *pid == command.as_raw() as u32);
    ended.last().map(|(_, status)| {
        status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .unwrap_or(1) as u8
    })
}

struct Family {
    outsiders: FxHashSet<u32>,
    members: FxHashSet<u32>,
    label: String,
    merger: Merger,
}

impl Family {
    fn add(&mut self, mut sample: Sample) {
        let may_belong = |process: &ProcessSample| {
            !process.who.pid_is_hosts && !self.outsiders.contains(&process.who.pid)
        };
        let mut known = 0;
        while std::mem::replace(&mut known, self.members.len()) != self.members.len() {
            for process in sample
                .processes
                .iter()
                .filter(|process| may_belong(process))
            {
                if process
                    .live
                    .parent
                    .is_some_and(|parent| self.members.contains(&parent))
                {
                    self.members.insert(process.who.pid);
                }
            }
        }
        let is_member = |process: &ProcessSample| {
            may_belong(process) && self.members.contains(&process.who.pid)
        };
        keep_processes(&mut sample, self.label.clone(), is_member);
        for process in sample.processes.iter().filter(|process| process.exited) {
            self.members.remove(&process.who.pid);
        }
        self.merger.add(sample);
    }
}

/// What the kernel charged the reaped children beyond what the samples saw. Without scheduler hooks,
/// that is all of a process that came and went within an interval.
fn unseen_work(
    whole: &Sample,
    reaped_io_calls: Option<[u64; 2]>,
    name: &str,
) -> Result<Option<ProcessSample>> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let rest = |total: i64, seen: fn(&ProcessSample) -> Option<u64>| {
        (total.max(0) as u64).saturating_sub(whole.processes.iter().filter_map(seen).sum())
    };
    let all_ns = (usage.user_time() + usage.system_time()).num_nanoseconds();
    let cpu_ns = rest(all_ns, |process| process.cpu_ns);
    let io_calls = reaped_io_calls
        .filter(|_| whole.probe.source == Source::Proc)
        .map(|calls| {
            let counts = || {
                whole
                    .processes
                    .iter()
                    .filter_map(|process| process.syscalls.as_ref())
                    .flatten()
            };
            let unseen = |(id, calls): (SyscallId, u64)| SyscallCount {
                id,
                calls: calls.saturating_sub(counts().filter(|c| c.id == id).map(|c| c.calls).sum()),
            };
            [SyscallId::ANY_READ, SyscallId::ANY_WRITE]
                .into_iter()
                .zip(calls)
                .map(unseen)
                .collect()
        });
    let is_all_of_it = whole.processes.is_empty();
    let name = if is_all_of_it {
        name.rsplit('/').next().unwrap_or(name)
    } else {
        "(unattributed)"
    };
    Ok(
        (whole.probe.source != Source::Bpf && (is_all_of_it || cpu_ns > all_ns as u64 / 50)).then(
            || ProcessSample {
                who: Identity {
                    name: name.into(),
                    ..Identity::default()
                },
                exited: true,
                cpu_ns: Some(cpu_ns),
                switches: Some(rest(
                    usage.voluntary_context_switches() + usage.involuntary_context_switches(),
                    |process| process.switches,
                )),
                faults: Some(rest(
                    usage.minor_page_faults() + usage.major_page_faults(),
                    |process| process.faults,
                )),
                syscalls: io_calls,
                syscall_quality: Quality::Partial,
                ..ProcessSample::default()
            },
        ),
    )
}

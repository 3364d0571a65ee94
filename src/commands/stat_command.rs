//! `kptitop stat -- COMMAND`: one report over a command and all its descendants.

use std::io::{self, IsTerminal};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::Result;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};

use super::args::Stat;
use super::sampler::Sampler;
use super::streams::{Sink, note};
use crate::collect::Settings;
use crate::estimate::family::Family;
use crate::estimate::leftover::{self, Charged};
use crate::model::observation::Account;
use crate::model::reason::Reason;
use crate::model::sample::{Gap, Source};
use crate::output::batch::Batch;
use crate::sources::procfs::pid_files::{self, PidView};
use crate::sys::last_resort;
use crate::sys::process::{die_with_parent, keep_descriptor_limit, reap_orphans_until};

/// As a shell gives them.
const NOT_FOUND: u8 = 127;
const NOT_RUNNABLE: u8 = 126;
const KILLED_BY: i32 = 128;

pub async fn run(args: Stat) -> Result<ExitCode> {
    let mut setup = super::stat::prepare(&args)?;
    setup.settings.head_start = Settings::HEAD_START_FOR_A_COMMAND;
    let mut sink = Sink::file_or(args.printing.output.as_deref(), Sink::stderr())?;
    let name = args.command[0].to_string_lossy();
    let mut command = Command::new(&args.command[0]);
    keep_descriptor_limit(die_with_parent(command.args(&args.command[1..])))?;
    // Orphans then come to kptitop, and stay in the family.
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut child_ended = signal(SignalKind::child())?;
    let own_pid = PidView::detect().own_pid;
    let own_name = pid_files::Stat::of_process(own_pid)
        .map(|stat| stat.name)
        .unwrap_or_default();
    // A script that ends in `exec kptitop` leaves it children that are not the command's.
    let older_children = pid_files::children(own_pid);
    let mut sampler = Sampler::start(&setup)?;
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            note(&format!("can't run {name}: {error}"));
            return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
                NOT_FOUND
            } else {
                NOT_RUNNABLE
            }));
        }
    };
    let mut family = Family::new(
        format!("command {name}"),
        child.id(),
        (own_pid, &own_name),
        older_children,
    );
    loop {
        tokio::select! {
            next = sampler.next() => match next? {
                Ok(sample) => family.add(sample),
                Err(signal) => pass_on(signal, child.id()),
            },
            _ = child_ended.recv() => if reap_orphans_until(child.id()) { break },
        }
    }
    // Until the command is reaped, /proc still has its CPU time.
    for sample in sampler.feed.finish().await {
        family.add(sample);
    }
    let status = shell_status(child.wait()?);
    let mut whole = family.finish();
    if whole.scope.cpus.is_none() {
        leftover::add_to(&mut whole, &charged_to_children(own_pid)?, &name);
    } else if whole.probe.source != Source::Bpf {
        whole
            .gaps
            .insert(Gap::Processes, Reason::BriefProcessesMissed);
    }
    let mut batch = Batch::new(
        &setup.host,
        setup.profile.profile.as_ref(),
        args.printing.options(),
    );
    // A failed command must not look like a success because its report had no reader.
    match batch.summary(&whole).and_then(|report| sink.emit(report)) {
        Err(error) if status == 0 => return Err(error),
        Err(error) => note(&format!("{error:#}")),
        Ok(()) => {}
    }
    Ok(ExitCode::from(status))
}

/// The command decides whether a signal ends it, and kptitop waits to see.
fn pass_on(signal: Signal, command: u32) {
    last_resort::carry_on();
    let came_from_terminal =
        matches!(signal, Signal::SIGINT | Signal::SIGQUIT) && io::stdin().is_terminal();
    if !came_from_terminal && let Err(error) = kill(Pid::from_raw(command as i32), signal) {
        log::warn!("can't pass {signal} on to the command: {error}");
    }
}

fn shell_status(status: ExitStatus) -> u8 {
    status
        .code()
        .or(status.signal().map(|signal| KILLED_BY + signal))
        .unwrap_or(1) as u8
}

fn charged_to_children(own_pid: u32) -> Result<Charged> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let account = Account {
        cpu_ns: (usage.user_time() + usage.system_time()).num_nanoseconds() as u64,
        switches: (usage.voluntary_context_switches() + usage.involuntary_context_switches())
            as u64,
        faults: (usage.minor_page_faults() + usage.major_page_faults()) as u64,
    };
    Ok(Charged {
        account,
        io_calls: pid_files::reaped_io_calls(own_pid),
    })
}

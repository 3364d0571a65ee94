//! One run of the command, with every process that it starts. kptitop adopts their orphans, so a
//! server that detaches itself is still followed, and still ended.

use std::collections::HashMap;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use procfs::process::Process;

use crate::sys::process::{die_with_parent, process_cpu_time};
use crate::sys::trial::{Trace, is_interrupted, next_child_event, trace};

/// How long the command gets to end by itself, once asked.
const GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(5);

pub struct Family {
    first_pid: u32,
    /// How the first process ended, once it has.
    pub status: Option<ExitStatus>,
    pub has_ended: bool,
}

impl Family {
    pub fn start(command: &mut Command) -> io::Result<Self> {
        nix::sys::prctl::set_child_subreaper(true)?;
        command.stdin(repeatable_input()).stdout(Stdio::null());
        // In a group of its own, it gets no Ctrl-C before the last slice is read.
        let child = die_with_parent(command).process_group(0).spawn()?;
        Ok(Self {
            first_pid: child.id(),
            status: None,
            has_ended: false,
        })
    }

    pub fn note_end(&mut self, pid: u32, raw_status: i32) {
        if pid == self.first_pid {
            self.status = Some(ExitStatus::from_raw(raw_status));
        }
    }

    fn reap(&mut self) {
        loop {
            match next_child_event() {
                // A thread that the census could not let go of in time.
                Ok(Some((tid, status))) if libc::WIFSTOPPED(status) => {
                    let _ = trace(tid, Trace::Detach { signal: 0 });
                }
                Ok(Some((pid, status))) => self.note_end(pid, status),
                Ok(None) => return,
                Err(_) => {
                    self.has_ended = true;
                    return;
                }
            }
        }
    }

    /// Lets it run. Returns false, at once, if it ends or kptitop is told to stop.
    pub fn run_for(&mut self, time: Duration) -> bool {
        let start = Instant::now();
        loop {
            self.reap();
            if self.has_ended || is_interrupted() {
                return false;
            }
            match time.checked_sub(start.elapsed()) {
                Some(left) => std::thread::sleep(left.min(2 * POLL)),
                None => return true,
            }
        }
    }

    pub fn members(&self) -> Vec<Process> {
        let Ok(own) = Process::myself() else {
            return Vec::new();
        };
        let mut members = children_of(&own);
        let mut searched = 0;
        while let Some(parent) = members.get(searched) {
            members.extend(children_of(parent));
            searched += 1;
        }
        members
    }

    /// The CPU time of this run and all before it, ended processes included.
    pub fn cpu_time(&self) -> Duration {
        let mut total = reaped_cpu_time();
        for member in self.members() {
            total += process_cpu_time(member.pid as u32).unwrap_or_default();
            if let Ok(stat) = member.stat() {
                let ticks = (stat.cutime + stat.cstime).max(0) as f64;
                total += Duration::from_secs_f64(ticks / procfs::ticks_per_second() as f64);
            }
        }
        total
    }

    /// Its anonymous memory that is on huge pages now.
    pub fn huge_bytes(&self) -> u64 {
        let mut total = 0;
        for member in self.members() {
            if let Ok(rollup) = member.smaps_rollup() {
                for map in rollup.memory_map_rollup {
                    total += map.extension.map.get("AnonHugePages").unwrap_or(&0);
                }
            }
        }
        total
    }

    fn signal_all(&self, signal: Signal) {
        for member in self.members() {
            // It may have ended since it was listed.
            let _ = kill(Pid::from_raw(member.pid), signal);
        }
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        let asked = Instant::now();
        self.signal_all(Signal::SIGTERM);
        self.reap();
        // A process that has changed its user can't be signalled, so the wait has an end.
        while !self.has_ended && asked.elapsed() < 2 * GRACE {
            if asked.elapsed() > GRACE {
                self.signal_all(Signal::SIGKILL);
            }
            std::thread::sleep(POLL);
            self.reap();
        }
    }
}

pub fn reaped_cpu_time() -> Duration {
    getrusage(UsageWho::RUSAGE_CHILDREN).map_or(Duration::ZERO, |usage| {
        let micros = (usage.user_time() + usage.system_time()).num_microseconds();
        Duration::from_micros(micros.max(0) as u64)
    })
}

fn children_of(parent: &Process) -> Vec<Process> {
    let mut pids = Vec::new();
    for task in parent.tasks().into_iter().flatten().flatten() {
        match task.children() {
            Ok(children) => pids.extend(children),
            Err(_) if task.tid == parent.pid => {
                pids = children_by_search().remove(&parent.pid).unwrap_or_default();
                break;
            }
            Err(_) => {}
        }
    }
    pids.into_iter()
        .filter_map(|pid| Process::new(pid as i32).ok())
        .collect()
}

/// For a kernel that was built without the list of each task's children.
fn children_by_search() -> HashMap<i32, Vec<u32>> {
    let mut children: HashMap<i32, Vec<u32>> = HashMap::new();
    for process in procfs::process::all_processes()
        .into_iter()
        .flatten()
        .flatten()
    {
        if let Ok(stat) = process.stat() {
            children.entry(stat.ppid).or_default().push(stat.pid as u32);
        }
    }
    children
}

/// Standard input from its start if it is a file. A pipe or a terminal can't be read twice.
fn repeatable_input() -> Stdio {
    let Ok(descriptor) = io::stdin().as_fd().try_clone_to_owned() else {
        return Stdio::null();
    };
    let mut input = std::fs::File::from(descriptor);
    let is_file = input.metadata().is_ok_and(|about| about.is_file());
    if is_file && input.seek(SeekFrom::Start(0)).is_ok() {
        input.into()
    } else {
        Stdio::null()
    }
}

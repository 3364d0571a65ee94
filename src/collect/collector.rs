//! Opens every source that works, and joins their counts into one `Sample` per interval.

use std::os::fd::RawFd;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Settings;
use super::bpf::BpfTap;
use super::by_cpu::reconcile;
use super::governor::Policy;
use super::perf_group::Linux;
use super::pmu::Pmu;
use super::probe::Probe;
use super::processes::{Poller, Processes};
use super::software::SoftwareEvents;
use super::tap::Tap;
use super::tracepoint::PerfTap;
use crate::host::Root;
use crate::model::host::Host;
use crate::model::reason::{Reason, SystemFile};
use crate::model::sample::{CpuSample, Gap, Sample, Source, WorkingSet};
use crate::sources::denial;
use crate::sources::procfs::cpu_time::{self, CpuTimes, StolenShares};
use crate::sources::procfs::interrupts::Interrupts;
use crate::sources::procfs::pid_files::{PidView, Stat};
use crate::sources::procfs::tracers;
use crate::sys::process::{monotonic_time, unix_ms_now};

pub struct Collector {
    host: Host,
    settings: Settings,
    began: Duration,
    cpu_times: CpuTimes,
    /// Followed only while the software events can't give the total.
    host_faults: Option<u64>,
    interrupts: Result<Interrupts, Reason>,
    software: Result<SoftwareEvents, Reason>,
    pmu: Pmu,
    probe: Result<Probe, Reason>,
    processes: Processes,
    hidden_processes: Option<Reason>,
    _announcement: Option<tracers::Announcement>,
}

pub fn open_tap(
    source: Source,
    view: PidView,
    online: &[u32],
    fault_counters: &[(u32, RawFd)],
) -> Result<Box<dyn Tap>, Reason> {
    match source {
        Source::Bpf => Ok(Box::new(BpfTap::open(view, fault_counters)?)),
        Source::Perf if !view.proc_is_ours => Err(Reason::ForeignProc),
        Source::Perf => Ok(Box::new(PerfTap::open(online)?)),
        Source::Proc => Err(Reason::ProcSourceChosen),
    }
}

pub fn read_interrupts() -> Result<Interrupts, Reason> {
    Interrupts::read().map_err(|error| Reason::unreadable(SystemFile::Interrupts, &error))
}

pub fn hidden_processes() -> Option<Reason> {
    let hidden = Stat::of_process(1).is_none();
    hidden.then(|| Reason::Hidepid)
}

/// Keeps descriptors free for /proc while the sources take theirs, so that they fail first.
fn reserve_descriptors() -> Vec<std::fs::File> {
    (0..4)
        .filter_map(|_| std::fs::File::open("/proc/stat").ok())
        .collect()
}

impl Collector {
    /// Fails only without /proc, or if the source that the settings force does not work.
    pub fn open(host: &Host, settings: &Settings) -> Result<Self> {
        denial::raise_limits();
        let cpu_times = CpuTimes::read().context("can't read /proc/stat")?;
        let (view, online, hidden_processes) =
            (PidView::detect(), cpu_times.online(), hidden_processes());
        let reserved = reserve_descriptors();
        let software = SoftwareEvents::open(&online);
        let fault_counters = software
            .as_ref()
            .map(SoftwareEvents::fault_counters)
            .unwrap_or_default();
        let policy = match settings.budget {
            None => Policy::NeverDetach,
            Some(_) if !host.quiet_cpus.is_empty() && !settings.cycle_quiet_cpus => {
                Policy::DetachOnce
            }
            Some(_) => Policy::Windows,
        };
        let start = |source| {
            Probe::start(
                open_tap(source, view, &online, &fault_counters)?,
                source,
                settings.budget.unwrap_or(1.0),
                policy,
            )
        };
        let probe = match settings.source {
            Some(Source::Proc) => start(Source::Proc),
            Some(forced) => Ok(start(forced)
                .with_context(|| format!("--source {} does not work here", forced.name()))?),
            None => start(Source::Bpf)
                .or_else(|bpf_problem| start(Source::Perf).map_err(|_| bpf_problem)),
        };
        let announcement = probe.is_ok().then(tracers::announce).flatten();
        let pmu = Pmu::open(Linux, &Root::live(), host, &online);
        drop(reserved);
        let mut collector = Self {
            host: host.clone(),
            settings: settings.clone(),
            began: monotonic_time(),
            cpu_times,
            host_faults: None,
            interrupts: read_interrupts(),
            software,
            pmu,
            probe,
            processes: Processes::new(view),
            hidden_processes,
            _announcement: announcement,
        };
        collector.match_poller_to_probe();
        // The sources started at different times; this starts the first interval for all at once.
        collector.sample();
        // The probe was on for only part of that time.
        collector.processes.forget_densities();
        Ok(collector)
    }

    pub fn began(&self) -> Duration {
        self.began
    }

    /// When `step` next needs calling, by the monotonic clock.
    pub fn next_step(&self) -> Option<Duration> {
        let ration_ends = self
            .software
            .as_ref()
            .ok()
            .and_then(|software| software.stop_at);
        self.probe
            .as_ref()
            .ok()
            .map(Probe::next_step)
            .into_iter()
            .chain(ration_ends)
            .min()
    }

    pub fn step(&mut self) {
        self.software.iter_mut().for_each(SoftwareEvents::step);
        if let Ok(probe) = &mut self.probe {
            probe.step();
            if self.processes.poller.is_none() && probe.hook_is_shed() {
                self.match_poller_to_probe();
            }
        }
    }

    pub fn focus_on(&mut self, pid: Option<u32>) {
        self.processes.extras.focus_on(pid);
    }

    pub fn note_working_set(&mut self, pid: u32, working_set: WorkingSet) {
        self.processes.extras.working_sets.insert(pid, working_set);
    }

    /// Polls /proc whenever the hooks can't give whole figures. A `nohz_full` CPU has no tick to
    /// end a long slice.
    fn match_poller_to_probe(&mut self) {
        let counts_every_event = self.counts_every_event();
        let probe = self.probe.as_mut().ok();
        let with_io_calls = probe.as_ref().is_none_or(|probe| probe.is_parked());
        let hooks = probe.filter(|probe| probe.has_hooks());
        let hooks_suffice = hooks.as_ref().is_some_and(|probe| !probe.hook_is_shed())
            && counts_every_event
            && self.host.quiet_cpus.is_empty();
        let wanted = (!hooks_suffice).then_some(with_io_calls);
        if wanted != self.processes.poller.as_ref().map(Poller::with_io_calls) {
            let active = hooks
                .map(|probe| probe.trust_hooks(hooks_suffice))
                .filter(|_| self.host.quiet_cpus.is_empty());
            self.processes.set_polling(wanted, active);
        }
    }

    /// Sleeps out an interval, keeping to the budget meanwhile.
    pub fn sample_after(&mut self, interval: Duration) -> Sample {
        let due = self.began + interval;
        while monotonic_time() < due {
            std::thread::sleep(
                self.next_step()
                    .map_or(due, |step| step.min(due))
                    .saturating_sub(monotonic_time()),
            );
            self.step();
        }
        self.sample()
    }

    /// Ends the interval and starts the next.
    pub fn sample(&mut self) -> Sample {
        let now = monotonic_time();
        let elapsed_ns = now
            .saturating_sub(std::mem::replace(&mut self.began, now))
            .as_nanos() as u64;
        let mut sample = Sample {
            end_unix_ms: unix_ms_now(),
            elapsed_ns,
            ..Sample::default()
        };
        let was_online = self.cpu_times.online();
        let stolen_shares = self.fill_cpu_times(&mut sample);
        let counted = self
            .software
            .as_mut()
            .ok()
            .map(|software| software.fill(&mut sample, self.settings.budget));
        self.host_faults = if self.counts_every_event() {
            None
        } else {
            self.host_faults.or_else(cpu_time::host_faults)
        };
        sample.probe.overhead_ns = counted.as_ref().map_or(0, |counted| counted.cost_ns);
        let mut watch = self
            .probe
            .as_mut()
            .ok()
            .map(|probe| probe.take_watch(&sample.probe, elapsed_ns));
        self.pmu.fill(&mut sample.cpus);
        sample.processes = self.processes.rows(watch.as_mut(), &sample, &stolen_shares);
        self.fill_interrupts(&mut sample);
        let counts_calls = !self
            .processes
            .poller
            .as_ref()
            .is_some_and(Poller::with_io_calls);
        if let Some(watch) = watch {
            sample.probe = watch.sample;
            if counts_calls {
                reconcile(&mut sample, &stolen_shares);
            } else {
                sample.probe.source = Source::Proc;
                sample.gaps.insert(Gap::Syscalls, Reason::QuietCpusSpared);
            }
        }
        self.note_gaps(&mut sample);
        if counted.is_some_and(|counted| counted.reopened) || was_online != self.cpu_times.online()
        {
            self.follow_cpus();
        }
        if let Ok(probe) = &mut self.probe {
            probe.reconsider(&sample);
        }
        self.match_poller_to_probe();
        sample.threads = self.processes.extras.threads();
        self.settings.selection.narrow(&mut sample);
        sample
    }

    fn fill_cpu_times(&mut self, sample: &mut Sample) -> StolenShares {
        let now = CpuTimes::read().inspect_err(|error| {
            drop(
                sample
                    .gaps
                    .insert(Gap::Busy, Reason::unreadable(SystemFile::Stat, error)),
            )
        });
        let mut stolen_shares = StolenShares::default();
        for cpu in now.as_ref().unwrap_or(&self.cpu_times).online() {
            let shares = now
                .as_ref()
                .ok()
                .and_then(|now| now.shares_since(&self.cpu_times, cpu));
            let ns = |share: f64| (share * sample.elapsed_ns as f64) as u64;
            let rest = shares.unwrap_or_default();
            stolen_shares.insert(cpu, rest.stolen);
            sample.cpus.push(CpuSample {
                cpu,
                busy_ns: shares.map(|s| ns(s.busy)),
                user_ns: ns(rest.user),
                ..CpuSample::default()
            });
        }
        let moved = |now: Option<u64>, then: Option<u64>| now?.checked_sub(then?);
        if let Ok(now) = now {
            sample.host_switches = moved(now.switches, self.cpu_times.switches);
            self.cpu_times = now;
        }
        let faults = self.host_faults.and_then(|_| cpu_time::host_faults());
        sample.host_faults = moved(faults, std::mem::replace(&mut self.host_faults, faults));
        stolen_shares
    }

    fn counts_every_event(&self) -> bool {
        self.software
            .as_ref()
            .is_ok_and(|software| !software.is_rationed())
    }

    fn fill_interrupts(&mut self, sample: &mut Sample) {
        let earlier = std::mem::replace(&mut self.interrupts, read_interrupts());
        if let (Ok(now), Ok(earlier)) = (&self.interrupts, earlier) {
            let taken = now.since(&earlier);
            sample
                .cpus
                .iter_mut()
                .for_each(|cpu| cpu.interrupts = taken.get(&cpu.cpu).copied());
        }
    }

    fn note_gaps(&self, sample: &mut Sample) {
        // The hooks see every process, whatever /proc hides.
        let hidden = self
            .hidden_processes
            .as_ref()
            .filter(|_| sample.probe.source != Source::Bpf);
        let problems = [
            (Gap::Syscalls, self.probe.as_ref().err()),
            (Gap::SoftwareEvents, self.software.as_ref().err()),
            (Gap::Interrupts, self.interrupts.as_ref().err()),
            (Gap::Processes, hidden),
        ];
        let problems = problems
            .into_iter()
            .filter_map(|(gap, problem)| Some((gap, problem?)));
        for (gap, problem) in
            problems.chain(self.pmu.gaps.iter().map(|(gap, problem)| (*gap, problem)))
        {
            sample.gaps.insert(gap, problem.clone());
        }
    }

    fn follow_cpus(&mut self) {
        let online = self.cpu_times.online();
        self.pmu = Pmu::open(Linux, &Root::live(), &self.host, &online);
        let fault_counters = self
            .software
            .as_ref()
            .map(SoftwareEvents::fault_counters)
            .unwrap_or_default();
        if let Ok(probe) = &mut self.probe {
            probe.follow_cpus(&online, &fault_counters);
        }
    }
}

//! Opens every source that works, keeps them to the budget, and gives one `Sample` per interval.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;

use super::budget::Instrument;
use super::burdens::BurdenWatch;
use super::clock_samples::{ClockSamples, LEAST_BUSY_SHARE};
use super::forecast;
use super::governor::{Governor, News, Start};
use super::hardware::HardwareCounters;
use super::host_counts::HostCounts;
use super::mode::{Events, Mode, Policy};
use super::probe::{self, ProbeDriver};
use super::processes::{Polling, Processes};
use super::refusals::RefusalWatch;
use super::settings::Settings;
use crate::estimate::lineage::Lineage;
use crate::estimate::selection::keep_processes;
use crate::estimate::{Estimator, crowds};
use crate::model::host::Host;
use crate::model::observation::Observation;
use crate::model::reason::Reason;
use crate::model::sample::{Gap, Sample, Source, WorkingSet};
use crate::sources::denial;
use crate::sources::perf::software::SoftwareEvents;
use crate::sources::procfs::details::{IoMeter, ThreadReader};
use crate::sources::procfs::pid_files::{self, PidView};
use crate::sources::procfs::search;
use crate::sources::procfs::tracers::{self, Announcement};

use crate::sys::process::{monotonic_time, unix_ms_now};

/// Kept free for /proc while the sources take theirs, so that they fail first.
const DESCRIPTORS_FOR_PROC: usize = 4;
/// By then a few ticks have told which CPUs are busy enough for clock samples.
const FIRST_LOOK_AFTER: Duration = Duration::from_millis(30);

pub struct Collector {
    host: Host,
    settings: Settings,
    began: Duration,
    governor: Governor,
    estimator: Estimator,

    probe: Result<ProbeDriver, Reason>,
    /// `Ok(None)` while switches and faults are shed.
    software: Result<Option<SoftwareEvents>, Reason>,
    /// They were shed for some of this interval.
    events_were_shed: bool,
    hardware: HardwareCounters,
    clock: Option<ClockSamples>,
    /// When to look for busy CPUs before the interval ends.
    look_for_busy_at: Option<Duration>,
    host_counts: HostCounts,
    processes: Processes,
    descendants: Lineage,
    hides_processes: bool,
    refusals: RefusalWatch,
    burdens: BurdenWatch,

    io_meter: IoMeter,
    focus: Option<ThreadReader>,
    working_sets: FxHashMap<u32, WorkingSet>,
    _announcement: Option<Announcement>,
}

/// The probe of the source that the settings force, or else the best that works. It is loaded and
/// not yet attached.
fn open_probe(
    forced: Option<Source>,
    view: PidView,
    online: &[u32],
) -> Result<Result<ProbeDriver, Reason>> {
    let probe = match forced {
        Some(Source::Proc) => Err(Reason::ProcSourceChosen),
        Some(source) => Ok(probe::open(source, view).with_context(|| does_not_work(source))?),
        None => probe::open(Source::Bpf, view).or_else(|bpf_reason| {
            log::info!("the BPF source does not work: {bpf_reason:?}");
            probe::open_working_perf(view, online)
                .map_err(|perf_reason| Reason::neither_source(bpf_reason, perf_reason))
        }),
    };
    Ok(probe.map(|probe| ProbeDriver::new(probe, view.own_pid)))
}

fn does_not_work(source: Source) -> String {
    format!("--source {} does not work here", source.name())
}

fn policy_for(host: &Host, settings: &Settings) -> Policy {
    match settings.budget {
        None => Policy::NeverDetach,
        Some(_) if !host.quiet_cpus.is_empty() && !settings.cycle_quiet_cpus => Policy::DetachOnce,
        Some(_) => Policy::Windows,
    }
}

fn start_governor(
    host: &Host,
    settings: &Settings,
    cpus: &[u32],
    cycle_cost: Option<Duration>,
) -> Governor {
    Governor::new(Start {
        mode: if cycle_cost.is_some() {
            Mode::Counting(Events::Counted)
        } else {
            Mode::Parked(Events::Counted)
        },
        policy: policy_for(host, settings),
        share: settings.budget.unwrap_or(1.0),
        head_start: settings.head_start,
        cycle_cost_s: cycle_cost.unwrap_or_default().as_secs_f64(),
        cpus,
        now: monotonic_time(),
        seed: fastrand::u64(..),
    })
}

impl Collector {
    /// Fails only without /proc, or if the source that the settings force does not work.
    pub fn open(host: &Host, settings: &Settings) -> Result<Self> {
        denial::raise_limits();
        let host_counts = HostCounts::start().map_err(anyhow::Error::from)?;
        let online = host_counts.online();
        let view = PidView::detect();
        let hides_processes = pid_files::hides_processes();
        let chosen = settings.selection.processes.as_ref();
        let chosen_pids = chosen.map(search::running).unwrap_or_default();
        let reserved = denial::reserve_descriptors(DESCRIPTORS_FOR_PROC);
        let software = SoftwareEvents::open(&online).map(Some);
        let probe = open_probe(settings.source, view, &online)?;
        let mut collector = Self {
            host: host.clone(),
            settings: settings.clone(),
            began: monotonic_time(),
            governor: start_governor(
                host,
                settings,
                &online,
                probe.is_ok().then_some(Duration::ZERO),
            ),
            estimator: Estimator::new(fastrand::u64(..)),
            _announcement: probe.is_ok().then(tracers::announce).flatten(),
            probe,
            software,
            events_were_shed: false,
            hardware: HardwareCounters::open(host, settings, &online, monotonic_time()),
            clock: None,
            look_for_busy_at: None,
            host_counts,
            descendants: Lineage::of(chosen_pids.iter().copied()),
            processes: Processes::new(view, chosen_pids, settings.with_launches),
            hides_processes,
            refusals: RefusalWatch::default(),
            burdens: BurdenWatch::open(host, settings, view),
            io_meter: IoMeter::default(),
            focus: None,
            working_sets: FxHashMap::default(),
        };
        if view.proc_is_ours {
            collector.open_clock_samples(&online);
        }
        drop(reserved);
        collector.begin(&online)?;
        Ok(collector)
    }

    /// The syscall probe goes on last, since it costs from the moment that it does.
    fn begin(&mut self, online: &[u32]) -> Result<()> {
        self.tell_probe_of_cpus();
        self.match_sources_to_mode();
        let started = self.probe.as_mut().ok().map(ProbeDriver::start).transpose();
        let cycle_cost = match (started, self.settings.source) {
            (Ok(cycle_cost), _) => cycle_cost,
            (Err(reason), Some(forced)) => {
                return Err(reason).with_context(|| does_not_work(forced));
            }
            (Err(reason), None) => {
                self.probe = Err(reason);
                None
            }
        };
        self.governor = start_governor(&self.host, &self.settings, online, cycle_cost);
        self.obey_governor();
        log::info!(
            "started in mode {:?}, with {:?}",
            self.governor.mode(),
            self.probe.as_ref().map(ProbeDriver::source)
        );
        // The sources opened at different times; this starts the first interval for all at once.
        self.observe();
        self.governor.budget.take_spending();

        Ok(())
    }

    pub fn began(&self) -> Duration {
        self.began
    }

    /// When `step` next needs calling, by the monotonic clock, unless the alarm rings first.
    pub fn next_step(&self) -> Duration {
        let next = self.governor.next_step();
        [self.hardware.next_step(), self.look_for_busy_at]
            .into_iter()
            .flatten()
            .fold(next, Duration::min)
    }

    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.probe.as_ref().ok()?.alarm()
    }

    /// Pays for what has happened since the last step, and changes mode as the budget says.
    pub fn step(&mut self) {
        self.govern(false);
        let now = monotonic_time();
        self.hardware
            .step(now, self.settings.interval, &mut self.governor.budget);
        self.read_clock_samples(now);
        if self.look_for_busy_at.take_if(|due| now >= *due).is_some() {
            self.sample_clock_on(self.host_counts.busy_so_far());
        }
    }

    fn govern(&mut self, interval_is_ending: bool) {
        let now = monotonic_time();
        let mut news = News::default();
        if let Ok(probe) = &mut self.probe {
            news = probe.pay(&mut self.governor.budget);
            let overdue = self
                .governor
                .window_is_due(now)
                .filter(|_| !interval_is_ending);
            news.may_attach = overdue.is_some_and(|overdue| probe.take_turn(overdue));
        }
        let before = self.governor.mode();
        self.governor.step(
            now,
            News {
                interval_is_ending,
                ..news
            },
        );
        self.obey_governor();
        self.log_change(before);
    }

    fn log_change(&self, before: Mode) {
        let after = self.governor.mode();
        if before.describe() != after.describe() {
            let credit_ms = 1e3 * self.governor.budget.credit_s();
            log::info!(
                "from {} to {}, with {credit_ms:.1} ms of credit",
                before.describe(),
                after.describe()
            );
        }
    }

    fn obey_governor(&mut self) {
        if let Ok(probe) = &mut self.probe {
            probe.obey(&mut self.governor);
        }
        self.match_sources_to_mode();
    }

    fn match_sources_to_mode(&mut self) {
        let events = self.governor.mode().events();
        match (&self.software, events) {
            (Ok(Some(_)), Events::Shed) => {
                self.software = Ok(None);
                self.events_were_shed = true;
                self.tell_probe_of_cpus();
            }
            (Ok(None), Events::Counted) => self.reopen_software_events(),
            _ => {}
        }
        let polling = self.wanted_polling();
        if polling != self.processes.polling() {
            log::info!("polling of /proc: {polling:?}");
            let active = self
                .probe
                .as_mut()
                .ok()
                .and_then(|probe| probe.trust_hooks(polling == Polling::Off));
            let active =
                active.filter(|active| !active.is_empty() && self.host.quiet_cpus.is_empty());
            self.processes.set_polling(polling, active);
        }
    }

    /// /proc is polled whenever the hooks can't give whole figures. A `nohz_full` CPU has no tick
    /// to end a long slice.
    fn wanted_polling(&self) -> Polling {
        let has_hooks = self.probe.as_ref().is_ok_and(ProbeDriver::has_hooks);
        if matches!(self.governor.mode(), Mode::Parked(_)) {
            Polling::AccountsAndIo
        } else if has_hooks
            && matches!(self.software, Ok(Some(_)))
            && self.host.quiet_cpus.is_empty()
        {
            Polling::Off
        } else {
            Polling::Accounts
        }
    }

    fn reopen_software_events(&mut self) {
        self.software = Ok(None);
        self.software = SoftwareEvents::open(&self.host_counts.online()).map(Some);
        self.tell_probe_of_cpus();
    }

    fn tell_probe_of_cpus(&mut self) {
        let fault_counters = match &self.software {
            Ok(Some(software)) => software.fault_counters(),
            _ => Vec::new(),
        };
        if let Ok(probe) = &mut self.probe {
            probe.follow_cpus(&self.host_counts.online(), &fault_counters);
        }
    }

    fn open_clock_samples(&mut self, online: &[u32]) {
        let has_hooks = self.probe.as_ref().is_ok_and(ProbeDriver::has_hooks);
        self.clock = ClockSamples::open(&self.host, &self.settings, online, has_hooks);
        if has_hooks {
            self.sample_clock_on(online.to_vec());
        } else {
            self.look_for_busy_at = self
                .clock
                .as_ref()
                .map(|_| monotonic_time() + FIRST_LOOK_AFTER);
        }
    }

    fn sample_clock_on(&mut self, cpus: Vec<u32>) {
        if let Some(clock) = &mut self.clock {
            clock.follow_busy(cpus, self.probe.as_mut().ok());
        }
    }

    fn read_clock_samples(&mut self, now: Duration) {
        let probe = self.probe.as_ref().ok();
        let watching_at = |time_ns| probe?.watching_at(Duration::from_nanos(time_ns));
        self.burdens.step(&mut self.governor.budget, watching_at);
        let Some(clock) = &mut self.clock else { return };
        for sample in clock.read(now, &mut self.governor.budget) {
            let watching = watching_at(sample.time_ns);
            self.burdens.add_clock_sample(&sample, watching);
            self.estimator.add_clock_sample(sample, watching);
        }
    }

    pub fn set_interval(&mut self, interval: Duration) {
        self.settings.interval = interval;
    }

    /// Leaves this part of the budget to an instrument that runs outside the collector.
    pub fn lend(&mut self, part: f64) {
        const LEAST_KEPT: f64 = 0.1;
        let share = self.settings.budget.unwrap_or(1.0) * (1.0 - part).clamp(LEAST_KEPT, 1.0);
        self.governor.budget.set_share(share);
    }

    pub fn focus_on(&mut self, pid: Option<u32>) {
        if self.focus.as_ref().map(|threads| threads.pid) != pid {
            self.focus = pid.map(ThreadReader::new);
        }
    }

    pub fn note_working_set(&mut self, pid: u32, working_set: WorkingSet) {
        self.working_sets.insert(pid, working_set);
    }

    /// Ends the interval and starts the next.
    pub fn sample(&mut self) -> Sample {
        self.govern(true);
        let mut observation = self.observe();
        self.fold_crowds(&mut observation);
        let mut sample = self.estimator.sample(observation);
        self.plan_next_interval(&sample);
        self.add_details(&mut sample);
        self.burdens.add_to(&mut sample);
        self.narrow(&mut sample);
        sample
    }

    fn fold_crowds(&self, observation: &mut Observation) {
        let chosen = self.settings.selection.processes.as_ref();
        // Descendants are known by their parents, which a crowd does not keep.
        let needs_parents = chosen.is_some_and(|it| it.with_children);
        if let Some(kept_rows) = self.settings.kept_rows.filter(|_| !needs_parents) {
            let focus = self.focus.as_ref().map(|threads| threads.pid);
            crowds::fold(&mut observation.processes, kept_rows, |pid| {
                focus == Some(pid) || chosen.is_some_and(|it| it.pids.contains(&pid))
            });
        }
    }

    fn narrow(&mut self, sample: &mut Sample) {
        let selection = &self.settings.selection;
        if let Some(chosen) = selection.processes.as_ref().filter(|it| it.with_children) {
            self.descendants
                .mark_descendants(chosen, &mut sample.processes);
        }
        // There, busy time is known only by process, and the CPUs count other containers' work too.
        if self.host_counts.is_containers_view() {
            keep_processes(sample, "this container".into(), |it| !it.who.pid_is_hosts);
        }
        selection.narrow(sample);
    }

    fn observe(&mut self) -> Observation {
        let now = monotonic_time();
        let interval = std::mem::replace(&mut self.began, now)..now;
        let mut observation = Observation {
            end_unix_ms: unix_ms_now(),
            elapsed_ns: interval.end.saturating_sub(interval.start).as_nanos() as u64,
            clock_period_ns: self
                .clock
                .as_ref()
                .and_then(ClockSamples::timer_period)
                .unwrap_or_default()
                .as_nanos() as u64,
            overhead_ns: self.governor.budget.take_spending().as_nanos() as u64,
            ..Observation::default()
        };
        let was_online = self.host_counts.online();
        self.read_clock_samples(now);
        self.host_counts.read_times_into(&mut observation);
        let cpus_stayed =
            self.read_software_events(&mut observation) && was_online == self.host_counts.online();
        self.hardware
            .read_into(&mut observation, &mut self.governor.budget);
        self.observe_processes(interval, &mut observation);
        self.host_counts.read_interrupts_into(&mut observation);
        if !cpus_stayed {
            self.follow_cpus();
        }
        observation
    }

    /// Returns false if some CPU's were lost.
    fn read_software_events(&mut self, observation: &mut Observation) -> bool {
        let is_shed = matches!(self.software, Ok(None));
        observation.events_were_shed = std::mem::take(&mut self.events_were_shed) || is_shed;
        match &mut self.software {
            Ok(Some(software)) => return software.read_into(&mut observation.cpus),
            Ok(None) => {}
            Err(reason) => drop(observation.gaps.insert(Gap::SoftwareEvents, reason.clone())),
        }
        true
    }

    fn observe_processes(&mut self, interval: Range<Duration>, observation: &mut Observation) {
        let by_hooks = self.probe.as_ref().is_ok_and(ProbeDriver::has_hooks);
        // The hooks see every process, whatever /proc hides.
        if self.hides_processes && !by_hooks {
            observation.gaps.insert(Gap::Processes, Reason::Hidepid);
        }
        let probe = match &mut self.probe {
            Ok(probe) => probe,
            Err(reason) => {
                observation.gaps.insert(Gap::Syscalls, reason.clone());
                observation.processes = self.processes.observe(Vec::new(), false);
                return;
            }
        };
        let (observed, traces) = probe.take_interval(interval, self.governor.mode());
        observation.processes = self.processes.observe(traces.all, by_hooks);
        let was_looking = probe.finds_refusals && observed.unbroken_ns + observed.window_ns > 0;
        let has_filter = |pid| self.processes.has_seccomp_filter(pid);
        let should_look = self.refusals.review(
            &mut observation.processes,
            observation.elapsed_ns,
            was_looking,
            has_filter,
        );
        probe.finds_refusals = should_look && by_hooks;
        observation.probe = Some(observed);
    }

    fn follow_cpus(&mut self) {
        let online = self.host_counts.online();
        log::info!("CPUs have come or gone, and {} are online", online.len());
        self.hardware =
            HardwareCounters::open(&self.host, &self.settings, &online, monotonic_time());
        if self.clock.take().is_some() {
            self.open_clock_samples(&online);
        }
        if matches!(self.software, Ok(Some(_))) {
            self.reopen_software_events();
        } else {
            self.tell_probe_of_cpus();
        }
    }

    fn plan_next_interval(&mut self, sample: &Sample) {
        let has_hooks = self.probe.as_ref().is_ok_and(ProbeDriver::has_hooks);
        // The hooks charge for the software events as they go.
        if !has_hooks && matches!(self.software, Ok(Some(_))) {
            for cpu in &sample.cpus {
                self.governor.budget.charge(
                    Instrument::Events,
                    cpu.cpu,
                    forecast::software_events_s(cpu, sample),
                );
            }
        }
        let before = self.governor.mode();
        self.governor.end_interval(forecast::of(sample, has_hooks));
        self.obey_governor();
        self.log_change(before);
        let least_ns = (LEAST_BUSY_SHARE * sample.elapsed_ns as f64) as u64;
        let spares_idle = self
            .clock
            .as_ref()
            .is_some_and(ClockSamples::spares_idle_cpus);
        let busy = sample
            .cpus
            .iter()
            .filter(|cpu| spares_idle || cpu.busy_ns > Some(least_ns));
        self.sample_clock_on(busy.map(|cpu| cpu.cpu).collect());
    }

    fn add_details(&mut self, sample: &mut Sample) {
        self.io_meter.read_into(&mut sample.processes);
        sample.threads = self
            .focus
            .as_mut()
            .map(ThreadReader::read)
            .unwrap_or_default();
        for process in sample
            .processes
            .iter_mut()
            .filter(|process| !process.who.pid_is_hosts)
        {
            process.working_set = self.working_sets.get(&process.who.pid).copied();
            if process.exited {
                self.working_sets.remove(&process.who.pid);
            }
        }
    }
}

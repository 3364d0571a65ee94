//! Joins what the probe saw with what /proc tells into one row for each process that ran.

mod exposure;
mod extras;
mod identities;
mod polling;
mod scaling;

use std::time::Instant;

pub use polling::Poller;
use rustc_hash::FxHashMap;

use super::ledger::{Ledger, Tally};
use super::probe::Watch;
use super::sharing::scale_to_total;
use super::tracepoint::SAMPLE_PERIOD;
use crate::model::sample::{CpuShare, Identity, LiveDetail, ProcessSample, Sample, Source};
use crate::model::syscall::{SyscallCount, SyscallId, combine_calls};
use crate::model::value::Quality;
use crate::sources::procfs::cpu_time::StolenShares;
use crate::sources::procfs::pid_files::PidView;
use exposure::exposure;
use extras::Extras;
use identities::Identities;
use polling::Polled;
use scaling::{Costs, Exposure, Scaler};

/// A process that starts or ends with less CPU time than this is unlike one that runs on.
const BRIEF_NS: u64 = 10_000_000;

pub struct Processes {
    view: PidView,
    pub poller: Option<Poller>,
    pub extras: Extras,
    identities: Identities,
    scaler: Scaler,
    ran_last_interval: Vec<u32>,
}

/// A row in the making.
struct Draft {
    process: ProcessSample,
    watched_ns: u64,
    watched_switches: u64,
    short_lived: bool,
    /// /proc had no figures for it, so the hooks' rough ones stand in.
    unpolled: bool,
}

impl Processes {
    pub fn new(view: PidView) -> Self {
        Self {
            view,
            poller: None,
            extras: Extras::default(),
            identities: Identities::default(),
            scaler: Scaler::default(),
            ran_last_interval: Vec::new(),
        }
    }

    /// `None` stops polling. `active` lists those that have run in this interval, which may have only just begun.
    pub fn set_polling(&mut self, with_io_calls: Option<bool>, mut active: Option<Vec<u32>>) {
        if let Some(pids) = &mut active {
            pids.extend(&self.ran_last_interval);
            pids.sort_unstable();
            pids.dedup();
        }
        self.poller =
            with_io_calls.map(|with_io_calls| Poller::start(self.view, with_io_calls, active));
    }

    pub fn forget_densities(&mut self) {
        self.scaler = Scaler::default();
    }

    pub fn rows(
        &mut self,
        mut watch: Option<&mut Watch>,
        sample: &Sample,
        stolen_shares: &StolenShares,
    ) -> Vec<ProcessSample> {
        let now = Instant::now();
        let tallies = watch
            .as_mut()
            .map(|watch| std::mem::take(&mut watch.ledger.tallies))
            .unwrap_or_default();
        let hooked = watch
            .as_ref()
            .is_some_and(|watch| watch.sample.source == Source::Bpf);
        let mut polled = self.poller.as_mut().map(Poller::poll);
        let mut drafts: Vec<Draft> = Vec::with_capacity(tallies.len());
        for tally in tallies {
            drafts.push(self.draft(tally, hooked, polled.as_mut(), now));
        }
        for pid in polled
            .iter()
            .flat_map(FxHashMap::keys)
            .copied()
            .collect::<Vec<_>>()
        {
            let unseen = Tally {
                pid,
                local_pid: Some(pid),
                ..Tally::default()
            };
            drafts.push(self.draft(unseen, false, polled.as_mut(), now));
        }
        if hooked {
            share_out_remainder(&mut drafts, sample);
        }
        if let Some(watch) =
            watch.filter(|_| !self.poller.as_ref().is_some_and(Poller::with_io_calls))
        {
            self.count_calls(&mut drafts, watch, sample.elapsed_ns, stolen_shares);
        }
        let exited = || {
            drafts
                .iter()
                .filter(|draft| draft.process.exited)
                .map(|draft| draft.process.who.pid)
        };
        self.identities.forget(exited(), now);
        self.scaler.forget(exited());
        let mut rows: Vec<ProcessSample> = drafts.into_iter().map(|draft| draft.process).collect();
        rows.retain(|row| {
            row.cpu_ns > Some(0)
                || row.total_calls() > Some(0)
                || row.switches > Some(0)
                || row.exited
        });
        self.extras.fill(&mut rows);
        self.ran_last_interval = rows
            .iter()
            .filter(|row| !row.exited && !row.who.pid_is_hosts)
            .map(|row| row.who.pid)
            .collect();
        rows
    }

    fn draft(
        &mut self,
        tally: Tally,
        hooked: bool,
        polled: Option<&mut FxHashMap<u32, Polled>>,
        now: Instant,
    ) -> Draft {
        let pid_is_hosts = hooked
            && self.view.namespace.is_some()
            && tally.local_pid.is_none()
            && tally.pid != Ledger::UNATTRIBUTED;
        let pid = tally.local_pid.unwrap_or(tally.pid);
        let is_polling = polled.is_some();
        let is_gone = tally.exited && hooked;
        let polled = polled
            .filter(|_| !pid_is_hosts)
            .and_then(|polled| polled.remove(&pid))
            .filter(|_| !is_gone);
        let mut process = self.identify(&tally, pid, pid_is_hosts, now);
        if let Some(polled) = polled.as_ref().filter(|_| tally.named_ns == 0) {
            process.who.name = polled.stat.name.as_str().into();
        }
        process.live.by_cpu = tally.shares;
        process.live.placed_exactly = hooked && !is_polling;
        let settled = tally.settled;
        let unpolled = hooked && is_polling && polled.is_none();
        if let Some(polled) = polled {
            process.cpu_ns = Some(settled.cpu_ns + polled.cpu_ns);
            process.switches = polled.switches.map(|count| settled.switches + count);
            process.faults = polled.faults.map(|count| settled.faults + count);
            process.accounts = if polled.lost_threads {
                Quality::Partial
            } else {
                Quality::Exact
            };
            process.exited |= polled.stat.is_zombie;
            add_polled_detail(
                &mut process,
                &polled,
                self.poller.as_ref().is_some_and(Poller::with_io_calls),
            );
        } else if hooked && pid != Ledger::UNATTRIBUTED {
            let sum =
                |count: fn(&CpuShare) -> u64| Some(process.live.by_cpu.iter().map(count).sum());
            (process.cpu_ns, process.faults) =
                (sum(|share| share.cpu_ns), sum(|share| share.faults));
            process.switches = sum(|share| share.switches).filter(|_| !unpolled);
            process.accounts = if unpolled {
                Quality::Sampled
            } else {
                Quality::Exact
            };
        }
        let short_lived = (tally.exited || tally.parent.is_some())
            && process.cpu_ns.is_none_or(|ns| ns < BRIEF_NS);
        Draft {
            process,
            watched_ns: tally.watched_ns,
            watched_switches: tally.watched_switches,
            short_lived,
            unpolled,
        }
    }

    fn identify(
        &mut self,
        tally: &Tally,
        pid: u32,
        pid_is_hosts: bool,
        now: Instant,
    ) -> ProcessSample {
        let known = match (tally.exited, tally.parent) {
            _ if pid_is_hosts || pid == Ledger::UNATTRIBUTED => None,
            (true, Some(parent)) => self.identities.inherit(pid, parent, now),
            (true, None) => self.identities.remembered(pid),
            (false, parent) => {
                match (
                    self.identities
                        .of_running(pid, tally.execed || parent.is_some(), now)
                        .is_some(),
                    parent,
                ) {
                    (false, Some(parent)) => self.identities.inherit(pid, parent, now),
                    _ => self.identities.remembered(pid),
                }
            }
        };
        // The probe's name is the freshest, unless it is only a thread's or a worker's stem.
        let probes_name = tally
            .name
            .as_deref()
            .filter(|_| known.is_none_or(|known| tally.named_ns > 0 && !known.kernel_thread));
        let name = match (probes_name, known) {
            (Some(name), Some(known)) if name == &*known.name => known.name.clone(),
            (Some(name), _) => name.into(),
            (None, Some(known)) => known.name.clone(),
            (None, None) => if pid == Ledger::UNATTRIBUTED {
                "(unattributed)"
            } else {
                "(exited)"
            }
            .into(),
        };
        let cgroups = known.map_or(&[][..], |known| &known.cgroups);
        ProcessSample {
            who: Identity {
                pid,
                pid_is_hosts,
                name,
                cgroup: cgroups.first().cloned(),
                kernel_thread: known.is_some_and(|k| k.kernel_thread),
            },
            exited: tally.exited,
            resident_bytes: known.and_then(|known| known.resident_bytes),
            live: LiveDetail {
                parent: tally.parent.or(known.map(|known| known.parent)),
                other_cgroups: cgroups.iter().skip(1).cloned().collect(),
                ..LiveDetail::default()
            },
            ..ProcessSample::default()
        }
    }

    /// Fills in each row's syscalls: as seen, or scaled up from the windows.
    fn count_calls(
        &mut self,
        drafts: &mut [Draft],
        watch: &Watch,
        elapsed_ns: u64,
        stolen_shares: &StolenShares,
    ) {
        let duty = (watch.sample.watched_ns as f64 / elapsed_ns.max(1) as f64).min(1.0);
        let by_perf = watch.sample.source == Source::Perf;
        let exposures: Vec<Exposure> = drafts
            .iter()
            .map(|draft| exposure(draft, watch, duty, elapsed_ns, stolen_shares))
            .collect();
        self.scaler.costs = Costs {
            probe_ns: watch.call_cost_ns,
            null_syscall_ns: watch.null_syscall_ns,
        };
        self.scaler.learn(
            drafts.iter().map(|draft| &draft.process).zip(&exposures),
            watch.one_window,
        );
        for (Draft { process, .. }, exposure) in drafts.iter_mut().zip(&exposures) {
            let seen: u64 = process.live.by_cpu.iter().map(CpuShare::calls).sum();
            let (quality, error) = if watch.unbroken || (process.who.kernel_thread && seen == 0) {
                (Quality::Exact, Some(0.0))
            } else if process.who.pid == self.view.own_pid {
                // kptitop's own calls are timed by the windows, so the windows say nothing of the rest.
                (Quality::Partial, (seen > 0).then_some(0.0))
            } else if process.cpu_ns.is_none() {
                let counts = process
                    .live
                    .by_cpu
                    .iter_mut()
                    .flat_map(|share| &mut share.syscalls);
                counts.for_each(|count| count.calls = (count.calls as f64 / duty.max(1e-3)) as u64);
                (Quality::Sampled, Some(0.5))
            } else {
                (
                    Quality::Sampled,
                    self.scaler
                        .extend(process, exposure)
                        .or((seen > 0).then_some(1.0)),
                )
            };
            let Some(mut error) = error else { continue };
            process.syscall_quality = quality;
            if by_perf && !process.who.kernel_thread {
                process.syscall_quality = quality.max(Quality::Sampled);
                error = error.hypot((SAMPLE_PERIOD as f64 / (seen + SAMPLE_PERIOD) as f64).sqrt());
            }
            let mut counts: Vec<SyscallCount> = process
                .live
                .by_cpu
                .iter()
                .flat_map(|share| share.syscalls.clone())
                .collect();
            combine_calls(&mut counts);
            process.syscalls = Some(counts);
            process.syscall_error_pct = (100.0 * error).min(100.0).ceil() as u8;
        }
    }
}

/// Without hooks, /proc tells only which CPU a process ran on last, and its reads and writes.
fn add_polled_detail(process: &mut ProcessSample, polled: &Polled, with_io_calls: bool) {
    let shares = &mut process.live.by_cpu;
    if shares.iter().all(|share| share.cpu_ns == 0) {
        if shares.is_empty() {
            CpuShare::find_or_add(shares, polled.stat.last_cpu);
        }
        shares
            .iter_mut()
            .for_each(|share| share.cpu_ns = share.calls().max(1));
    }
    if let Some([reads, writes]) = polled
        .io_calls
        .or(polled.stat.kernel_thread.then_some([0; 2]))
        .filter(|_| with_io_calls)
    {
        let mut counts = vec![
            SyscallCount {
                id: SyscallId::ANY_READ,
                calls: reads,
            },
            SyscallCount {
                id: SyscallId::ANY_WRITE,
                calls: writes,
            },
        ];
        combine_calls(&mut counts);
        CpuShare::find_or_add(shares, polled.stat.last_cpu).syscalls = counts.clone();
        process.syscalls = Some(counts);
        process.syscall_quality = if polled.stat.kernel_thread {
            Quality::Exact
        } else {
            Quality::Partial
        };
    }
}

/// With the switch hook off, a slice can hold other processes' time, and with the events rationed
/// it misses faults. So the processes that /proc missed share what the others leave of the totals.
fn share_out_remainder(drafts: &mut [Draft], sample: &Sample) {
    let (mut missed, polled): (Vec<_>, Vec<_>) =
        drafts.iter_mut().partition(|draft| draft.unpolled);
    let left_of = |total: Option<u64>, field: fn(&ProcessSample) -> Option<u64>| {
        Some(
            total?.saturating_sub(
                polled
                    .iter()
                    .filter_map(|draft| field(&draft.process))
                    .sum(),
            ),
        )
    };
    let left_ns = left_of(
        Some(sample.cpus.iter().filter_map(|cpu| cpu.busy_ns).sum()),
        |process| process.cpu_ns,
    );
    scale_to_total(
        missed.iter_mut().map(|draft| &mut draft.process.cpu_ns),
        left_ns,
        1.0,
    );
    let left_faults = left_of(sample.cpus.iter().map(|cpu| cpu.faults).sum(), |process| {
        process.faults
    });
    let mut faults: Vec<_> = match sample.probe.event_quality {
        Quality::Exact => missed.iter().map(|draft| draft.process.faults).collect(),
        // Most of them ran while no fault was counted, so their CPU time stands in as a weight.
        _ => missed.iter().map(|draft| draft.process.cpu_ns).collect(),
    };
    scale_to_total(faults.iter_mut(), left_faults, 1.0);
    missed
        .iter_mut()
        .zip(faults)
        .for_each(|(draft, faults)| draft.process.faults = faults);
}

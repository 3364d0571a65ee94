//! Each process's CPU time, switches and faults from /proc, for when no scheduler hook supplies them.
//! One clock read tells whether a process has run; only then are its files opened.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::sources::procfs::pid_files::{self, PidView, Stat};
use crate::sys::process::process_cpu_time;

/// Baselines are read up front for this long; other processes get theirs when they first run.
const BASELINE_TIME: Duration = Duration::from_millis(60);
/// Up to this many new pids are tried one by one, which is cheaper than listing /proc.
const MOST_PIDS_TO_TRY: u32 = 2000;

#[derive(Clone, Copy, Default)]
struct ThreadCounts {
    switches: u64,
    io_calls: Option<[u64; 2]>,
}

#[derive(Default)]
struct Detail {
    start_ticks: Option<u64>,
    faults: u64,
    threads: FxHashMap<u32, ThreadCounts>,
}

#[derive(Default)]
struct Known {
    cpu_ns: u64,
    detail: Option<Box<Detail>>,
}

/// What a process did since the last poll.
pub struct Polled {
    pub stat: Stat,
    pub cpu_ns: u64,
    pub switches: Option<u64>,
    pub faults: Option<u64>,
    /// Reads and writes.
    pub io_calls: Option<[u64; 2]>,
    /// A thread has ended, and taken its last switches and calls with it.
    pub lost_threads: bool,
}

pub struct Poller {
    view: PidView,
    with_io_calls: bool,
    newest_pid: Option<u32>,
    known: FxHashMap<u32, Known>,
}

impl Poller {
    /// `active` lists the processes known to be running; without it, any may be.
    pub fn start(view: PidView, with_io_calls: bool, active: Option<Vec<u32>>) -> Self {
        let mut poller = Self {
            view,
            with_io_calls,
            newest_pid: pid_files::newest_pid(),
            known: FxHashMap::default(),
        };
        let mut pids = pid_files::all_pids();
        for &pid in &pids {
            poller.known.extend(poller.cpu_ns(pid).map(|cpu_ns| {
                (
                    pid,
                    Known {
                        cpu_ns,
                        detail: None,
                    },
                )
            }));
        }
        // Those that have used most CPU are the likeliest to use more.
        pids.sort_by_cached_key(|pid| {
            std::cmp::Reverse(poller.known.get(pid).map(|known| known.cpu_ns))
        });
        let start = Instant::now();
        for pid in active
            .unwrap_or(pids)
            .into_iter()
            .take_while(|_| start.elapsed() < BASELINE_TIME)
        {
            let detail = Stat::of_process(pid).map(|stat| read_detail(pid, &stat, with_io_calls));
            poller
                .known
                .entry(pid)
                .and_modify(|known| known.detail = detail);
        }
        poller
    }

    pub fn with_io_calls(&self) -> bool {
        self.with_io_calls
    }

    fn cpu_ns(&self, pid: u32) -> Option<u64> {
        match self.view.proc_is_ours {
            true => process_cpu_time(pid).map(|time| time.as_nanos() as u64),
            false => Stat::of_process(pid).map(|stat| stat.cpu_ns),
        }
    }

    pub fn poll(&mut self) -> FxHashMap<u32, Polled> {
        self.add_new_processes();
        let mut known = std::mem::take(&mut self.known);
        let mut polled = FxHashMap::default();
        known.retain(|&pid, known| {
            let Some(cpu_ns) = self.cpu_ns(pid) else {
                return false;
            };
            if cpu_ns == known.cpu_ns {
                return true;
            }
            let Some(stat) = Stat::of_process(pid) else {
                return false;
            };
            let started_at = known.detail.as_ref().and_then(|detail| detail.start_ticks);
            if cpu_ns < known.cpu_ns || started_at.is_some_and(|ticks| ticks != stat.start_ticks) {
                *known = newborn();
            }
            let detail = read_detail(pid, &stat, self.with_io_calls);
            polled.insert(pid, difference(known, cpu_ns, &detail, stat));
            *known = Known {
                cpu_ns,
                detail: Some(detail),
            };
            true
        });
        self.known = known;
        polled
    }

    fn add_new_processes(&mut self) {
        let newest = pid_files::newest_pid().filter(|_| self.view.proc_is_ours);
        let candidates = match (std::mem::replace(&mut self.newest_pid, newest), newest) {
            // A thread's number has no process clock, so it drops out at once.
            (Some(then), Some(now)) if now.wrapping_sub(then) <= MOST_PIDS_TO_TRY => {
                (then + 1..=now).collect()
            }
            _ => pid_files::all_pids(),
        };
        for pid in candidates {
            self.known.entry(pid).or_insert_with(newborn);
        }
    }
}

/// A process that started since the last poll began with every count at zero.
fn newborn() -> Known {
    Known {
        cpu_ns: 0,
        detail: Some(Box::default()),
    }
}

fn read_detail(pid: u32, stat: &Stat, with_io_calls: bool) -> Box<Detail> {
    let counts = |tid: u32| {
        let io_calls = if with_io_calls && !stat.kernel_thread {
            pid_files::thread_io_calls(pid, tid)
        } else {
            None
        };
        Some((
            tid,
            ThreadCounts {
                switches: pid_files::thread_switches(pid, tid)?,
                io_calls,
            },
        ))
    };
    let tids = if stat.threads == 1 {
        vec![pid]
    } else {
        pid_files::tids(pid)
    };
    Box::new(Detail {
        start_ticks: Some(stat.start_ticks),
        faults: stat.faults,
        threads: tids.into_iter().filter_map(counts).collect(),
    })
}

fn difference(known: &Known, cpu_ns: u64, now: &Detail, stat: Stat) -> Polled {
    let mut polled = Polled {
        stat,
        cpu_ns: cpu_ns - known.cpu_ns,
        switches: None,
        faults: None,
        io_calls: None,
        lost_threads: false,
    };
    let Some(then) = &known.detail else {
        return polled;
    };
    polled.lost_threads = then
        .threads
        .keys()
        .any(|tid| !now.threads.contains_key(tid));
    polled.faults = Some(now.faults.saturating_sub(then.faults));
    for (tid, counts) in &now.threads {
        let earlier = then.threads.get(tid).copied().unwrap_or(ThreadCounts {
            switches: 0,
            io_calls: Some([0; 2]),
        });
        *polled.switches.get_or_insert(0) += counts.switches.saturating_sub(earlier.switches);
        if let Some((calls, earlier)) = counts.io_calls.zip(earlier.io_calls) {
            let sums = polled.io_calls.get_or_insert([0; 2]);
            (0..2).for_each(|at| sums[at] += calls[at].saturating_sub(earlier[at]));
        }
    }
    polled
}

//! A group of perf events on one CPU, read as differences. `Kernel` is the seam that tests replace.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Instant;

use perf_event::events::Raw;
use perf_event::{Builder, Counter, ReadFormat};

pub const HARDWARE: u32 = 0;
pub const SOFTWARE: u32 = 1;
pub const TRACEPOINT: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    pub kind: u32,
    pub config: u64,
}

impl Event {
    /// Counts all processes on one CPU, in the kernel too, and is never pinned.
    pub fn on_cpu(self, cpu: u32) -> Builder<'static> {
        let mut builder = Builder::new(Raw::new(self.config));
        builder.attrs_mut().type_ = self.kind;
        builder
            .any_pid()
            .one_cpu(cpu as usize)
            .include_kernel()
            .include_hv()
            .enabled(true);
        builder
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counts {
    /// The leader's first.
    pub values: Vec<u64>,
    pub enabled_ns: u64,
    pub running_ns: u64,
}

pub trait Kernel {
    type Group: OpenGroup;
    /// Opens the first as the leader and the rest as its members.
    fn open(&self, events: &[Builder]) -> io::Result<Self::Group>;
}

pub trait OpenGroup {
    fn read(&mut self) -> io::Result<Counts>;
}

pub struct Linux;

pub struct LinuxGroup {
    leader: Counter,
    _members: Vec<Counter>,
}

impl Kernel for Linux {
    type Group = LinuxGroup;

    fn open(&self, events: &[Builder]) -> io::Result<LinuxGroup> {
        let (first, rest) = events.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut leader = first.build()?;
        let members = rest
            .iter()
            .map(|event| event.build_with_group(&mut leader))
            .collect::<io::Result<_>>()?;
        leader.enable_group()?;
        Ok(LinuxGroup {
            leader,
            _members: members,
        })
    }
}

impl OpenGroup for LinuxGroup {
    fn read(&mut self) -> io::Result<Counts> {
        let data = self.leader.read_group()?;
        let ns = |time: Option<std::time::Duration>| time.unwrap_or_default().as_nanos() as u64;
        Ok(Counts {
            values: data.iter().map(|entry| entry.value()).collect(),
            enabled_ns: ns(data.time_enabled()),
            running_ns: ns(data.time_running()),
        })
    }
}

pub struct GroupReader<G> {
    group: G,
    last: Counts,
    last_read: Instant,
    stopped_at: Option<Instant>,
}

impl<G: OpenGroup> GroupReader<G> {
    pub fn open(kernel: &impl Kernel<Group = G>, cpu: u32, events: &[Event]) -> io::Result<Self> {
        let format = ReadFormat::GROUP
            | ReadFormat::ID
            | ReadFormat::TOTAL_TIME_ENABLED
            | ReadFormat::TOTAL_TIME_RUNNING;
        let builder = |(at, event): (usize, &Event)| {
            let mut builder = event.on_cpu(cpu);
            // The leader starts off, so that the group starts as one.
            builder.read_format(format).enabled(at > 0);
            builder
        };
        let mut group = kernel.open(&events.iter().enumerate().map(builder).collect::<Vec<_>>())?;
        Ok(Self {
            last: group.read()?,
            last_read: Instant::now(),
            stopped_at: None,
            group,
        })
    }

    /// What was counted since the last call. `None` means that the group is lost for good and must
    /// be opened again, as after its CPU went offline: its clock stops, or it falls apart.
    pub fn advance(&mut self) -> Option<Counts> {
        let waited_ns = self
            .stopped_at
            .unwrap_or_else(Instant::now)
            .saturating_duration_since(self.last_read)
            .as_nanos() as u64;
        let now = self
            .group
            .read()
            .ok()
            .filter(|now| now.values.len() == self.last.values.len())?;
        let moved = Counts {
            values: now
                .values
                .iter()
                .zip(&self.last.values)
                .map(|(now, then)| now.saturating_sub(*then))
                .collect(),
            enabled_ns: now.enabled_ns.saturating_sub(self.last.enabled_ns),
            running_ns: now.running_ns.saturating_sub(self.last.running_ns),
        };
        (self.last, self.last_read) = (now, Instant::now());
        (moved.enabled_ns >= waited_ns / 2).then_some(moved)
    }
}

impl GroupReader<LinuxGroup> {
    /// If this fails the group is lost, which `advance` finds out.
    pub fn set_counting(&mut self, counting: bool) {
        let _ = if counting {
            self.group.leader.enable_group()
        } else {
            self.group.leader.disable_group()
        };
        self.stopped_at = (!counting).then(Instant::now);
    }

    pub fn leader_fd(&self) -> RawFd {
        self.group.leader.as_raw_fd()
    }
}

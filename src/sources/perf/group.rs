//! A group of perf events on one CPU, read as differences. `Kernel` is the seam that tests replace.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::{Duration, Instant};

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
    /// Opens the first as the leader and the rest as its members. The group starts disabled.
    fn open(&self, events: &[Builder]) -> io::Result<Self::Group>;
}

pub trait OpenGroup {
    fn read(&mut self) -> io::Result<Counts>;
    fn set_counting(&mut self, counting: bool) -> io::Result<()>;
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

        Ok(LinuxGroup {
            leader,
            _members: members,
        })
    }
}

impl OpenGroup for LinuxGroup {
    fn read(&mut self) -> io::Result<Counts> {
        let data = self.leader.read_group()?;
        Ok(Counts {
            values: data.iter().map(|entry| entry.value()).collect(),
            enabled_ns: data.time_enabled().unwrap_or_default().as_nanos() as u64,
            running_ns: data.time_running().unwrap_or_default().as_nanos() as u64,
        })
    }

    /// The members follow their leader, so switching it alone takes one interrupt and not several.
    fn set_counting(&mut self, counting: bool) -> io::Result<()> {
        if counting {
            self.leader.enable()
        } else {
            self.leader.disable()
        }
    }
}

pub struct GroupReader<G> {
    group: G,
    last: Counts,
    /// Since when it has been counting, or since the last read if that is later.
    counting_since: Option<Instant>,
    /// Earlier counting since the last read.
    counted_for: Duration,
    was_switched: bool,
}

impl<G: OpenGroup> GroupReader<G> {
    /// It counts nothing until it is told to.
    pub fn open(kernel: &impl Kernel<Group = G>, cpu: u32, events: &[Event]) -> io::Result<Self> {
        let format = ReadFormat::GROUP
            | ReadFormat::ID
            | ReadFormat::TOTAL_TIME_ENABLED
            | ReadFormat::TOTAL_TIME_RUNNING;
        let mut builders = Vec::new();
        for event in events {
            let is_member = !builders.is_empty();
            let mut builder = event.on_cpu(cpu);
            builder.read_format(format).enabled(is_member);
            builders.push(builder);
        }
        let mut group = kernel.open(&builders)?;
        Ok(Self {
            last: group.read()?,
            counting_since: None,
            counted_for: Duration::ZERO,
            was_switched: false,
            group,
        })
    }

    pub fn set_counting(&mut self, counting: bool) {
        if counting == self.counting_since.is_some() {
            return;
        }
        if let Some(since) = self.counting_since.take() {
            self.counted_for += since.elapsed();
        }
        // If this fails the group is lost, which `advance` finds out.
        if let Err(error) = self.group.set_counting(counting) {
            log::warn!("can't switch a group of counters: {error}");
        }
        self.counting_since = counting.then(Instant::now);
        self.was_switched = true;
    }

    /// Whether it has been told to count ever since the last read.
    pub fn has_counted_throughout(&self) -> bool {
        self.counting_since.is_some() && !self.was_switched
    }

    /// Whether the kernel has had it on the hardware ever since the last read.
    pub fn ran_throughout(&mut self) -> bool {
        self.advance()
            .is_some_and(|moved| moved.running_ns >= moved.enabled_ns)
    }

    /// What was counted since the last call. `None` means that the group is lost for good and must
    /// be opened again, as after its CPU went offline: its clock stops, or it falls apart.
    pub fn advance(&mut self) -> Option<Counts> {
        let open_for = self
            .counting_since
            .map(|since| since.elapsed())
            .unwrap_or_default();
        let expected = std::mem::take(&mut self.counted_for) + open_for;
        let now = self
            .group
            .read()
            .ok()
            .filter(|now| now.values.len() == self.last.values.len())?;
        let pairs = now.values.iter().zip(&self.last.values);
        let moved = Counts {
            values: pairs.map(|(now, then)| now.saturating_sub(*then)).collect(),
            enabled_ns: now.enabled_ns.saturating_sub(self.last.enabled_ns),
            running_ns: now.running_ns.saturating_sub(self.last.running_ns),
        };
        self.last = now;
        self.counting_since = self.counting_since.map(|_| Instant::now());
        self.was_switched = false;
        (Duration::from_nanos(moved.enabled_ns) >= expected / 2).then_some(moved)
    }
}

impl GroupReader<LinuxGroup> {
    pub fn leader_fd(&self) -> RawFd {
        self.group.leader.as_raw_fd()
    }
}

//! Times one real kernel entry of each kind. A null syscall alone misjudges programs, since
//! without PCID a longer path through the kernel misses the TLB more.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::timing::summarize;
use crate::model::entry::Entry;
use crate::model::profile::Timing;
use crate::sys::entries::{futex_wake, null_syscall};
use crate::sys::memory::{Region, page_bytes};

const BATCH_TIME: Duration = Duration::from_micros(600);
const TRANSFER_BYTES: usize = 512;
const FAULTS_PER_STEP: usize = 32;

/// Does its step so many times, and returns the time that counts.
type Batch = Box<dyn FnMut(u32) -> io::Result<Duration>>;

struct Case {
    entry: Entry,
    entries_per_step: f64,
    batch: Batch,
    steps: u32,
    timings_ns: Vec<f64>,
}

pub struct Basket {
    cases: Vec<Case>,
}

fn repeat<T>(mut step: impl FnMut() -> io::Result<T> + 'static) -> Batch {
    Box::new(move |steps| {
        let start = Instant::now();
        (0..steps).try_for_each(|_| step().map(drop))?;
        Ok(start.elapsed())
    })
}

fn exchange(mut to: impl Write + 'static, mut from: impl Read + 'static) -> Batch {
    let mut message = [0; 64];
    repeat(move || {
        to.write_all(&message)
            .and_then(|()| from.read_exact(&mut message))
    })
}

fn cached_file() -> io::Result<File> {
    let mut file = File::from(memfd_create("kptitop-bench", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(&[1; TRANSFER_BYTES]).map(|()| file)
}

fn loopback() -> io::Result<Batch> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let client = TcpStream::connect_timeout(&listener.local_addr()?, Duration::from_secs(1))?;
    let (server, peer) = listener.accept()?;
    if peer != client.local_addr()? {
        return Err(io::Error::other("another process connected first"));
    }
    client.set_nodelay(true)?;
    Ok(exchange(client, server))
}

fn ready_epoll() -> io::Result<Batch> {
    let (epoll, (reader, writer)) = (Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?, io::pipe()?);
    epoll.add(&writer, EpollEvent::new(EpollFlags::EPOLLOUT, 0))?;
    Ok(repeat(move || {
        let _kept_open = (&reader, &writer);
        Ok(epoll.wait(&mut [EpollEvent::empty()], EpollTimeout::ZERO)?)
    }))
}

fn first_touches() -> io::Result<Batch> {
    let mut region = Region::with_page_size(FAULTS_PER_STEP * page_bytes(), false)?;
    let mut step = move || {
        region.discard()?;
        let start = Instant::now();
        region.touch();
        Ok(start.elapsed())
    };
    Ok(Box::new(move |steps| (0..steps).map(|_| step()).sum()))
}

/// A round trip to a thread on the same CPU: two switches and four pipe calls.
fn ping_pong() -> io::Result<Batch> {
    let ((mut requests, to_echo), (replies, mut to_us)) = (io::pipe()?, io::pipe()?);
    let mut message = [0; 64];
    let echo = move || {
        while requests
            .read_exact(&mut message)
            .and_then(|()| to_us.write_all(&message))
            .is_ok()
        {}
    };
    std::thread::Builder::new().spawn(echo)?;
    Ok(exchange(to_echo, replies))
}

impl Basket {
    /// An entry that can't be set up here is left out, with a note.
    pub fn new(notes: &mut Vec<String>) -> Result<Self> {
        const PATH: &str = "/dev/null";
        let (mut buffer, word) = ([0; TRANSFER_BYTES], AtomicU32::new(0));
        let null_step = || {
            null_syscall();
            Ok(())
        };
        let wanted: [(Entry, f64, io::Result<Batch>); 12] = [
            (Entry::Null, 1.0, Ok(repeat(null_step))),
            (
                Entry::Read,
                1.0,
                cached_file().map(|file| repeat(move || file.read_at(&mut buffer, 0))),
            ),
            (
                Entry::Write,
                1.0,
                cached_file().map(|file| repeat(move || file.write_at(&buffer, 0))),
            ),
            (Entry::Stat, 1.0, Ok(repeat(|| fs::metadata(PATH)))),
            (Entry::Open, 2.0, Ok(repeat(|| File::open(PATH)))),
            (
                Entry::Pipe,
                2.0,
                io::pipe().map(|(reader, writer)| exchange(writer, reader)),
            ),
            (Entry::Socket, 2.0, loopback()),
            (Entry::Futex, 1.0, Ok(repeat(move || futex_wake(&word)))),
            (Entry::Epoll, 1.0, ready_epoll()),
            (Entry::Mmap, 2.0, Ok(repeat(|| Region::plain(page_bytes())))),
            (Entry::Fault, FAULTS_PER_STEP as f64, first_touches()),
            (Entry::Switch, 2.0, ping_pong()),
        ];
        let mut cases = Vec::new();
        for (entry, entries_per_step, batch) in wanted {
            match batch.and_then(|mut batch| batch(2).map(|_| batch)) {
                Ok(batch) => cases.push(Case {
                    entry,
                    entries_per_step,
                    batch,
                    steps: 2,
                    timings_ns: Vec::new(),
                }),
                Err(error) => notes.push(format!("{} could not be timed: {error}", entry.label())),
            }
        }
        let mut basket = Self { cases };
        // The first rounds size the batches.
        (0..3).try_for_each(|_| basket.round())?;
        basket
            .cases
            .iter_mut()
            .for_each(|case| case.timings_ns.clear());
        Ok(basket)
    }

    pub fn time_for(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < time {
            self.round()?;
        }
        Ok(())
    }

    fn round(&mut self) -> Result<()> {
        for case in &mut self.cases {
            let took = (case.batch)(1)
                .and_then(|_| (case.batch)(case.steps))
                .with_context(|| format!("timing {}", case.entry.label()))?;
            let step_ns = (took.as_nanos() as f64 / f64::from(case.steps)).max(1.0);
            case.timings_ns.push(step_ns / case.entries_per_step);
            case.steps = ((BATCH_TIME.as_nanos() as f64 / step_ns) as u32).clamp(2, 20_000);
        }
        Ok(())
    }

    pub fn timings(&self) -> BTreeMap<Entry, Timing> {
        let mut timings: BTreeMap<_, _> = self
            .cases
            .iter()
            .filter_map(|case| Some((case.entry, summarize(&case.timings_ns)?)))
            .collect();
        let pipe_ns = timings.get(&Entry::Pipe).map_or(0.0, |timing| timing.ns);
        timings
            .entry(Entry::Switch)
            .and_modify(|timing| timing.ns = (timing.ns - 2.0 * pipe_ns).max(0.0));
        timings
    }
}

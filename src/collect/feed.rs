//! The collector on a thread of its own, so that its blocking reads stay off the event loop and a
//! slow reader never holds a window open.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::mpsc as async_mpsc;

use super::{Collector, Settings};
use crate::model::host::Host;
use crate::model::sample::{Sample, WorkingSet};
use crate::sys::process::monotonic_time;

pub enum Request {
    Interval(Duration),
    /// End the interval now.
    Flush,
    Focus(Option<u32>),
    WorkingSet(u32, WorkingSet),
}

pub struct Feed {
    requests: Option<mpsc::Sender<Request>>,
    samples: async_mpsc::Receiver<Sample>,
    ready: mpsc::Receiver<Result<()>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Feed {
    /// Returns at once; `wait_until_ready` tells whether the sources opened.
    pub fn start(host: &Host, settings: &Settings) -> Result<Self> {
        let (requests, request_queue) = mpsc::channel();
        let (sample_queue, samples) = async_mpsc::channel(2);
        let (tell_ready, ready) = mpsc::channel();
        let (host, settings) = (host.clone(), settings.clone());
        let work = move || match Collector::open(&host, &settings) {
            Ok(collector) => {
                let _ = tell_ready.send(Ok(()));
                run(collector, &settings, &request_queue, &sample_queue);
            }
            Err(error) => drop(tell_ready.send(Err(error))),
        };
        let thread = thread::Builder::new()
            .spawn(work)
            .context("can't start the collector's thread")?;
        Ok(Self {
            requests: Some(requests),
            samples,
            ready,
            thread: Some(thread),
        })
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        self.ready.recv().context("the collector has stopped")?
    }

    pub async fn next(&mut self) -> Result<Sample> {
        match self.samples.recv().await {
            Some(sample) => Ok(sample),
            None => Err(self
                .wait_until_ready()
                .err()
                .unwrap_or_else(|| anyhow::anyhow!("the collector has stopped"))),
        }
    }

    pub fn request(&self, request: Request) {
        // If the collector has stopped, `next` says so.
        let _ = self
            .requests
            .as_ref()
            .map(|requests| requests.send(request));
    }

    /// Returns once every probe is out of the kernel.
    pub fn stop(&mut self) {
        self.requests = None;
        self.samples.close();
        self.thread.take().map(thread::JoinHandle::join);
    }

    /// Ends the interval now, and returns every sample not yet taken.
    pub async fn finish(mut self) -> Vec<Sample> {
        self.request(Request::Flush);
        self.requests = None;
        let mut rest = Vec::new();
        while let Some(sample) = self.samples.recv().await {
            rest.push(sample);
        }
        rest
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.stop();
    }
}

fn run(
    mut collector: Collector,
    settings: &Settings,
    requests: &mpsc::Receiver<Request>,
    samples: &async_mpsc::Sender<Sample>,
) {
    let mut interval = settings.interval;
    let mut due = collector.began()
        + settings
            .first_within
            .map_or(interval, |first| first.min(interval));
    loop {
        let wake = collector.next_step().map_or(due, |step| step.min(due));
        match requests.recv_timeout(wake.saturating_sub(monotonic_time())) {
            Ok(Request::Interval(new)) => (interval, due) = (new, collector.began() + new),
            Ok(Request::Flush) => drop(samples.blocking_send(collector.sample())),
            Ok(Request::Focus(pid)) => collector.focus_on(pid),
            Ok(Request::WorkingSet(pid, working_set)) => {
                collector.note_working_set(pid, working_set)
            }
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) if monotonic_time() < due => collector.step(),
            Err(RecvTimeoutError::Timeout) => {
                // While the reader is behind, the interval just grows longer, and nothing is lost.
                if let Ok(slot) = samples.try_reserve() {
                    slot.send(collector.sample());
                }
                // After a stop, missed ticks are not made up with short intervals.
                let now = monotonic_time();
                due = if now > due + interval / 2 {
                    now + interval
                } else {
                    due + interval
                };
            }
        }
    }
}

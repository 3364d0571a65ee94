//! Sampling for a command that has no screen, with the signals that stop or pause it.

use anyhow::Result;
use nix::sys::signal::Signal;

use super::setup::Setup;
use super::streams::note;
use crate::collect::Feed;
use crate::model::sample::Sample;
use crate::sys::signals::{self, Signalled, Signals};

pub struct Sampler<'a> {
    setup: &'a Setup,
    signals: Signals,
    pub feed: Feed,
}

fn open_feed(setup: &Setup) -> Result<Feed> {
    let feed = Feed::start(&setup.host, &setup.settings)?;
    feed.wait_until_ready()?;
    Ok(feed)
}

impl<'a> Sampler<'a> {
    pub fn start(setup: &'a Setup) -> Result<Self> {
        if let Some(message) = &setup.profile.note {
            note(message);
        }
        Ok(Self {
            signals: Signals::listen()?,
            feed: open_feed(setup)?,
            setup,
        })
    }

    /// The next sample, or the signal that asks for a stop.
    pub async fn next(&mut self) -> Result<Result<Sample, Signal>> {
        loop {
            tokio::select! {
                sample = self.feed.next() => return sample.map(Ok),
                signalled = self.signals.next() => match signalled {
                    Signalled::Stop(signal) => return Ok(Err(signal)),
                    Signalled::Resumed => {}
                    Signalled::Suspend => {
                        self.feed.stop();
                        signals::stop_self();
                        self.feed = open_feed(self.setup)?;
                    }
                },
            }
        }
    }
}

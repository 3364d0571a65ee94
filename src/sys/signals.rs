//! The signals that ask kptitop to stop or to pause, as events.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use nix::sys::signal::{Signal, raise};
use tokio::signal::unix::{self, SignalKind};

use super::last_resort;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Signalled {
    Stop(Signal),
    /// Ctrl-Z. The probe must come off first, or it would run with nobody to keep its budget.
    Suspend,
    Resumed,
}

pub struct Signals(Vec<(Signalled, unix::Signal)>);

impl Signals {
    pub fn listen() -> io::Result<Self> {
        static IS_GUARDED: AtomicBool = AtomicBool::new(false);
        let mut stops = vec![Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT];
        // nohup asks for kptitop to outlive its terminal by ignoring this one.
        if !is_ignored(Signal::SIGHUP) {
            stops.push(Signal::SIGHUP);
        }
        if !IS_GUARDED.swap(true, Ordering::SeqCst) {
            last_resort::guard(&stops)?;
        }
        let stops = stops
            .into_iter()
            .map(|signal| (signal, Signalled::Stop(signal)));
        let pauses = [
            (Signal::SIGTSTP, Signalled::Suspend),
            (Signal::SIGCONT, Signalled::Resumed),
        ];
        let mut streams = Vec::new();
        for (signal, meaning) in stops.chain(pauses) {
            streams.push((meaning, unix::signal(SignalKind::from_raw(signal as i32))?));
        }
        Ok(Self(streams))
    }

    /// After a `Stop` the process has a few seconds to end, unless it calls `last_resort::carry_on`.
    pub async fn next(&mut self) -> Signalled {
        let signalled = std::future::poll_fn(|context| {
            for (meaning, stream) in &mut self.0 {
                if stream.poll_recv(context).is_ready() {
                    return Poll::Ready(*meaning);
                }
            }
            Poll::Pending
        })
        .await;
        if let Signalled::Stop(_) = signalled {
            last_resort::allow_time_to_finish();
        }
        signalled
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zero is a valid `sigaction`, and with no new action the call only reads the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Returns when the process is continued.
pub fn stop_self() {
    let _ = raise(Signal::SIGSTOP);
}

//! The signals that ask kptitop to stop or to pause, as events.

use std::io;

use nix::sys::signal::{Signal, raise};
use tokio::signal::unix::{self, SignalKind};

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
        let stops = [
            Signal::SIGINT,
            Signal::SIGTERM,
            Signal::SIGQUIT,
            Signal::SIGHUP,
        ]
        .map(|signal| (signal, Signalled::Stop(signal)));
        let all = stops.into_iter().chain([
            (Signal::SIGTSTP, Signalled::Suspend),
            (Signal::SIGCONT, Signalled::Resumed),
        ]);
        // nohup asks for this by ignoring the signal.
        let wanted = all.filter(|(signal, _)| *signal != Signal::SIGHUP || !is_ignored(*signal));
        wanted
            .map(|(signal, signalled)| {
                Ok((
                    signalled,
                    unix::signal(SignalKind::from_raw(signal as i32))?,
                ))
            })
            .collect::<io::Result<_>>()
            .map(Self)
    }

    pub async fn next(&mut self) -> Signalled {
        std::future::poll_fn(|context| {
            let arrived = self.0.iter_mut().find_map(|(signalled, stream)| {
                stream.poll_recv(context).is_ready().then_some(*signalled)
            });
            arrived.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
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

//! Lets one kptitop at a time attach to the kernel's tracepoints.
//!
//! An attach can sleep for an RCU grace period while it holds the kernel's tracepoint lock, and
//! every detach needs that lock. So another kptitop's window of 3 ms would last 90. Whoever has
//! the turn keeps it from before its attach until after its window, and so sleeps only while no
//! other window is open.
//!
//! The turn is the name of an abstract socket, which is never read. It leaves no file, and ends
//! with its process. Any user can bind that name, so nobody waits for it for long.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

const NAME: &str = "kptitop-turn";
pub const RETRY_AFTER: Duration = Duration::from_millis(7);
/// A turn that is held for longer than this is held by a process that has stopped.
pub const LONGEST_WAIT: Duration = Duration::from_millis(700);

pub struct Turn {
    _name: Option<UnixDatagram>,
}

impl Turn {
    /// `None` while another kptitop has it.
    pub fn try_take() -> Option<Self> {
        let bound =
            SocketAddr::from_abstract_name(NAME).and_then(|name| UnixDatagram::bind_addr(&name));
        match bound {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => None,
            // Where sockets are forbidden there is nobody to take turns with.
            bound => Some(Self { _name: bound.ok() }),
        }
    }

    /// Goes ahead without it after `LONGEST_WAIT`.
    pub fn wait_for() -> Self {
        let start = Instant::now();
        while start.elapsed() < LONGEST_WAIT {
            if let Some(turn) = Self::try_take() {
                return turn;
            }
            std::thread::sleep(RETRY_AFTER);
        }
        Self::out_of_order()
    }

    pub fn out_of_order() -> Self {
        Self { _name: None }
    }
}

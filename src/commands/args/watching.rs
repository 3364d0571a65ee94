//! The arguments of the subcommands that watch a host.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::common::{Live, Printing, ProfileArg, TextOrJson, interval};
use crate::text::parse;

#[derive(Args)]
pub struct Stat {
    /// Time between rows
    #[arg(value_name = "INTERVAL", value_parser = interval, conflicts_with = "interval", allow_negative_numbers = true)]
    pub every: Option<Duration>,
    /// Stop after this many rows
    #[arg(value_parser = parse::whole_count, conflicts_with = "command", allow_negative_numbers = true)]
    pub count: Option<u64>,
    #[command(flatten)]
    pub printing: Printing,
    #[command(flatten)]
    pub live: Live,
    /// Report once, on stderr, over this command and all its children, and exit with its status
    #[arg(last = true, conflicts_with_all = ["pid", "cgroup"])]
    pub command: Vec<std::ffi::OsString>,
}

#[derive(Args)]
pub struct Check {
    /// Read a mounted host or an unpacked sosreport
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// Leave the hardware counters alone
    #[arg(long)]
    pub no_pmu: bool,
    /// Write errors that it carries on after to this file
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    #[command(flatten)]
    pub profile: ProfileArg,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    pub format: TextOrJson,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Wss {
    /// The process
    #[arg(value_parser = parse::pid)]
    pub pid: u32,
    /// How long to watch it
    #[arg(value_parser = parse::duration, default_value = "1s")]
    pub time: Duration,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    pub format: TextOrJson,
}

#[derive(Args)]
pub struct Serve {
    /// The address to listen on; a port alone means loopback
    #[arg(long, value_name = "ADDR", value_parser = address, default_value = "127.0.0.1:9784")]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub live: Live,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let port = text
        .trim_start_matches("localhost")
        .trim_start_matches(':')
        .parse::<u16>();
    let on_loopback = port.map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    on_loopback
        .or_else(|_| text.parse())
        .map_err(|_| "write it like 127.0.0.1:9784, 0.0.0.0:9784 or [::1]:9784".into())
}

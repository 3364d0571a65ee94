//! The command line. Its names are a contract: add to them, and rename none.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::model::parse;
use crate::output::batch;

const AFTER_HELP: &str = "\
Values are read as people type them: 50k, 1.2M, 75,000, 100MB, 100MiB, 0.5, 500ms, 1%, 0-3,8.
Exit status: 0 on success, 1 on failure, 2 on bad usage.";

/// Shows what KPTI, the Meltdown fix, costs on this host, who pays, and what would help.
///
/// With no subcommand it opens the live screen, or acts as stat if stdout is no terminal. Run it as
/// root to see every syscall. Press ? on the screen for the keys and the columns.
#[derive(Parser)]
#[command(name = "kptitop", version, after_help = AFTER_HELP, max_term_width = 100)]
pub struct Cli {
    #[command(flatten)]
    pub live: Live,
    #[command(subcommand)]
    pub command: Option<Command>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Print a row per interval, or one report over a command
    Stat(Stat),
    /// Show KPTI, PCID and the rest with evidence, which sources work, and advice
    Check(Check),
    /// Run the cost model on rates typed in, per busy CPU
    Estimate(Estimate),
    /// Calibrate on this host, and save a profile
    Bench(Bench),
    /// Hold one point of the benchmark, to watch
    Load(Load),
    /// Measure a process's working set. This stalls it briefly and misleads page reclaim
    Wss(Wss),
    /// Record samples to a file
    Record(Record),
    /// Show a recording on the screen, or print it
    Replay(Replay),
    /// Compare two recordings
    Diff(Diff),
    /// Serve Prometheus metrics at /metrics
    Serve(Serve),
    /// Print shell completions
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum TextOrJson {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum SourceChoice {
    #[default]
    Auto,
    Bpf,
    Perf,
    Proc,
}

/// Spelled out so that clap takes a whole list as one value.
type Numbers = std::vec::Vec<u32>;

#[derive(Args)]
pub struct Only {
    /// Only these processes, with all their threads
    #[arg(short, long, value_name = "PID[,PID]", value_parser = parse::pid_list, allow_negative_numbers = true)]
    pub pid: Vec<Numbers>,
    /// Only these CPUs, such as 0-3,8
    #[arg(short = 'C', long, value_name = "LIST", value_parser = parse::cpu_list, allow_negative_numbers = true)]
    pub cpus: Option<Numbers>,
    /// Only processes in or below this cgroup
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<String>,
}

#[derive(Args)]
pub struct ProfileArg {
    /// The calibration to use, or none for published figures [default: the one that bench saved]
    #[arg(long, value_name = "FILE|none")]
    pub profile: Option<PathBuf>,
}

#[derive(Args)]
pub struct Live {
    /// Time between samples [default: 1s]
    #[arg(short = 'd', long, value_name = "TIME", value_parser = interval, allow_negative_numbers = true)]
    pub interval: Option<Duration>,
    #[command(flatten)]
    pub only: Only,
    #[command(flatten)]
    pub profile: ProfileArg,
    /// How to count syscalls
    #[arg(long, value_enum, default_value_t)]
    pub source: SourceChoice,
    /// The most of any CPU that the probe may take; above it, syscalls are sampled
    #[arg(long, value_name = "PERCENT", value_parser = parse::percent, default_value = "1%", allow_negative_numbers = true)]
    pub budget: f64,
    /// Count every syscall, whatever that costs
    #[arg(long, conflicts_with = "budget")]
    pub exact: bool,
    /// Sample even on a host with nohz_full or isolated CPUs, which each attach interrupts
    #[arg(long, conflicts_with = "exact")]
    pub cycle: bool,
}

fn interval(text: &str) -> Result<Duration, String> {
    Some(parse::duration(text)?)
        .filter(|time| *time >= Duration::from_millis(10))
        .ok_or("it must be 10ms or more".into())
}

fn top(text: &str) -> Result<usize, String> {
    if text.trim() == "0" {
        Ok(0)
    } else {
        parse::whole_count(text).map(|count| count as usize)
    }
}

#[derive(Args, Default)]
pub struct Printing {
    /// The output format [default: text]
    #[arg(long, value_enum)]
    pub format: Option<batch::Format>,
    /// Add a row for each CPU; JSON always has them
    #[arg(long)]
    pub per_cpu: bool,
    /// List the N dearest processes; JSON has all by default
    #[arg(long, value_name = "N", value_parser = top, allow_negative_numbers = true)]
    pub top: Option<usize>,
    /// Write to this file
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
}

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
    #[command(flatten)]
    pub profile: ProfileArg,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    pub format: TextOrJson,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Switch {
    On,
    Off,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum RatesFrom {
    KptiOn,
    KptiOff,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Estimate {
    /// Syscalls a second
    #[arg(long, value_name = "RATE", value_parser = parse::rate)]
    pub syscalls: f64,
    /// Context switches a second
    #[arg(long, value_name = "RATE", value_parser = parse::rate, default_value = "0")]
    pub cswch: f64,
    /// Page faults a second
    #[arg(long, value_name = "RATE", value_parser = parse::rate, default_value = "0")]
    pub faults: f64,
    /// The working set [default: unknown]
    #[arg(long, value_name = "SIZE", value_parser = parse::size)]
    pub wss: Option<u64>,
    /// Whether PCID is in use [default: as on this host]
    #[arg(long, value_enum)]
    pub pcid: Option<Switch>,
    /// Whether the rates were seen with KPTI on or off
    #[arg(long, value_enum, default_value = "kpti-on")]
    pub rates_from: RatesFrom,
    #[command(flatten)]
    pub profile: ProfileArg,
    /// The output format
    #[arg(long, value_enum, default_value_t)]
    pub format: TextOrJson,
}

#[derive(Args)]
pub struct Bench {
    /// Take seconds, with fewer working sets and rounds
    #[arg(long)]
    pub quick: bool,
    /// A profile from a pti=off boot of this host or its twin, to price KPTI by difference
    #[arg(long, value_name = "FILE")]
    pub baseline: Option<PathBuf>,
    /// Save the profile here, and leave the default alone
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Run on the idlest of these CPUs
    #[arg(short = 'C', long, value_name = "LIST", value_parser = parse::cpu_list)]
    pub cpus: Option<Numbers>,
    /// For the live screen: print the profile as it grows, and save nothing
    #[arg(long, hide = true)]
    pub progress_json: bool,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Load {
    /// Syscalls a second [default: 50k]
    #[arg(long, value_parser = parse::rate)]
    pub rate: Option<f64>,
    /// The memory to read between them [default: 4MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse::size)]
    pub wss: Option<u64>,
    /// Put it on huge pages
    #[arg(long)]
    pub huge: bool,
    /// Empty the TLB at each call, as KPTI does without PCID
    #[arg(long)]
    pub flush: bool,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = parse::duration, default_value = "5min")]
    pub duration: Duration,
    /// Time between lines
    #[arg(short = 'd', long, value_name = "TIME", value_parser = interval, default_value = "1s")]
    pub interval: Duration,
    /// Run on the idlest of these CPUs
    #[arg(short = 'C', long, value_name = "LIST", value_parser = parse::cpu_list)]
    pub cpus: Option<Numbers>,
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
pub struct Record {
    /// The recording to make
    pub file: PathBuf,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, value_name = "TIME", value_parser = parse::duration, allow_negative_numbers = true)]
    pub duration: Option<Duration>,
    /// Overwrite the file if it exists
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub live: Live,
}

#[derive(Args)]
pub struct Replay {
    /// The recording; it is printed if any output option is given or stdout is no terminal
    pub file: PathBuf,
    #[command(flatten)]
    pub printing: Printing,
    #[command(flatten)]
    pub only: Only,
    /// Another calibration than the recording's own, or none for published figures
    #[arg(long, value_name = "FILE|none")]
    pub profile: Option<PathBuf>,
}

#[derive(Args)]
pub struct Diff {
    /// The earlier recording
    pub before: PathBuf,
    /// The later recording
    pub after: PathBuf,
    /// The work done a second in each, such as queries: 31k,23k
    #[arg(long, value_name = "BEFORE,AFTER", value_parser = parse::rate_pair)]
    pub throughput: Option<(f64, f64)>,
    #[command(flatten)]
    pub only: Only,
    /// A calibration for whichever recording it fits, or none for published figures
    #[arg(long, value_name = "FILE|none")]
    pub profile: Option<PathBuf>,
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

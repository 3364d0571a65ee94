//! `kptitop load`.

use std::time::Instant;

use anyhow::Result;

use super::args::{self, TextOrJson};
use super::setup::check_cpus;
use super::streams::{note, print};
use crate::bench::load::{Load, Point};
use crate::host::{self, Root};
use crate::text::human::count;

pub fn run(args: &args::Load) -> Result<()> {
    check_cpus(args.cpus.as_deref(), &host::read(&Root::live()))?;
    let point = Point {
        syscalls_per_s: args.rate.unwrap_or(Point::DEFAULT.syscalls_per_s),
        working_set_bytes: args.wss.unwrap_or(Point::DEFAULT.working_set_bytes),
        huge_pages: args.huge,
        flush: args.flush,
    };
    let mut load = Load::new(point, args.cpus.as_deref())?;
    let is_text = args.format == TextOrJson::Text;
    if is_text {
        if args.huge && !load.huge_pages_granted {
            note(
                "the kernel granted no huge pages; see /sys/kernel/mm/transparent_hugepage/enabled",
            );
        }
        print(" CPU  SYSC/s  READS/s\n")?;
    }
    let (end, mut warned) = (Instant::now() + args.duration, false);
    while let Some(left) = end
        .checked_duration_since(Instant::now())
        .filter(|left| !left.is_zero())
    {
        let reading = load.run_for(left.min(args.interval))?;
        let is_behind =
            reading.syscalls_per_s < 0.9 * point.syscalls_per_s && left >= args.interval;
        if is_text && is_behind && !std::mem::replace(&mut warned, true) {
            note(&format!(
                "this host can't hold {} of these calls a second",
                count(point.syscalls_per_s)
            ));
        }
        print(&match is_text {
            true => format!(
                "{:4}{:>8}{:>9}\n",
                reading.cpu,
                count(reading.syscalls_per_s),
                count(reading.reads_per_s)
            ),
            false => serde_json::to_string(&reading)? + "\n",
        })?;
    }
    Ok(())
}

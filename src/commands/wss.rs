//! `kptitop wss`.

use anyhow::Result;

use super::args::{TextOrJson, Wss};
use super::setup::check_pid;
use super::streams::print;
use crate::output::json;
use crate::sources::procfs::working_set;
use crate::text::human::{bytes, seconds};

pub fn run(args: &Wss) -> Result<()> {
    check_pid(args.pid)?;
    let set = working_set::measure(args.pid, args.time)?;
    if args.format == TextOrJson::Json {
        let mut object = json::working_set(&set);
        (object["pid"], object["interval_s"]) = (args.pid.into(), args.time.as_secs_f64().into());
        return print(&json::line(&object));
    }
    let part = |size: u64, huge_pct: Option<f64>| {
        format!(
            "{} resident{}",
            bytes(size as f64),
            huge_pct.map_or(String::new(), |pct| format!(", {pct:.0}% on huge pages"))
        )
    };
    print(&format!(
        "Working set  {} referenced in {}\nData         {}\nText         {}\n",
        bytes(set.referenced_bytes as f64),
        seconds(args.time.as_secs_f64()),
        part(set.data_bytes, set.data_huge_pct()),
        part(set.text_bytes, set.text_huge_pct()),
    ))
}

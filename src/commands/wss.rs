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
        object["hugetlb_bytes"] = set.hugetlb_bytes.into();
        object["pid"] = args.pid.into();
        object["interval_s"] = args.time.as_secs_f64().into();
        return print(&json::line(&object));
    }
    let mut text = format!(
        "Working set  {} referenced in {}\nData         {}\nText         {}\n",
        bytes(set.referenced_bytes as f64),
        seconds(args.time.as_secs_f64()),
        resident(set.data_bytes, set.data_huge_pct()),
        resident(set.text_bytes, set.text_huge_pct()),
    );
    if set.hugetlb_bytes > 0 {
        let size = bytes(set.hugetlb_bytes as f64);
        text += &format!(
            "Hugetlb      {size}, whose use the kernel does not mark; taken as all in use\n"
        );
    }
    print(&text)
}

fn resident(size: u64, huge_pct: Option<f64>) -> String {
    let on_huge = huge_pct.map_or(String::new(), |pct| format!(", {pct:.0}% on huge pages"));
    format!("{} resident{on_huge}", bytes(size as f64))
}

//! `--log FILE`: changes of mode, and the errors that kptitop carries on after.

use std::path::Path;

use anyhow::{Context, Result};

use crate::sys::files::Target;
use crate::sys::process::unix_ms_now;
use crate::text::human::{printable, timestamp};

pub fn start(path: &Path) -> Result<()> {
    let file = Target::open(path, None)
        .and_then(|target| target.create(true))
        .with_context(|| format!("can't write the log {}", path.display()))?;
    let lines = fern::Output::call(move |record| {
        let message = record.args().to_string();
        let line = format!(
            "{} {} {}\n",
            timestamp(unix_ms_now()),
            record.level(),
            printable(&message)
        );
        // fern's own writer would print to stderr, over the screen, when the disk is full.
        let _ = std::io::Write::write_all(&mut &file, line.as_bytes());
    });
    fern::Dispatch::new()
        .level(log::LevelFilter::Off)
        .level_for(env!("CARGO_CRATE_NAME"), log::LevelFilter::Info)
        .chain(lines)
        .apply()
        .context("can't start the log")
}

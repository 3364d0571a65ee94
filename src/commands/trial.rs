//! `kptitop trial`.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::args::{TextOrJson, Trial};
use super::progress::Progress;
use super::streams::{note, print};
use crate::bench::trial;
use crate::host::{self, Root};
use crate::output::{self, json};
use crate::text::human::printable;

pub fn run(args: Trial) -> Result<ExitCode> {
    let program = program_name(&args.command);
    let outcome = match args.change.obstacle_on(&host::read(&Root::live())) {
        Some(obstacle) => Err(obstacle),
        None => {
            let duration_s = args.duration.as_secs_f64();
            note(&output::trial::notice(args.change, &program, duration_s));
            let mut progress = Progress::new("Measuring");
            let mut show = |share_done| progress.show(share_done);
            trial::run(args.change, &args.command, args.duration, &mut show)?
        }
    };
    if args.format == TextOrJson::Json {
        print(&json::line(&output::trial::json(args.change, &outcome)))?;
    }
    match outcome {
        Ok(finding) if args.format == TextOrJson::Text => {
            print(&output::trial::text(args.change, &program, &finding))?;
        }
        Ok(_) => {}
        Err(obstacle) => bail!(output::trial::obstacle(args.change, obstacle)),
    }
    Ok(ExitCode::SUCCESS)
}

/// What to call the command. A shell or a launcher is not the program that is measured.
fn program_name(words: &[OsString]) -> String {
    const LAUNCHERS: [&str; 8] = [
        "sh", "bash", "env", "nice", "numactl", "setpriv", "taskset", "timeout",
    ];
    let name = words.first().and_then(|word| Path::new(word).file_name());
    match name.map(|name| name.to_string_lossy()) {
        Some(name) if !LAUNCHERS.contains(&&*name) => printable(&name).into_owned(),
        _ => "the command".into(),
    }
}

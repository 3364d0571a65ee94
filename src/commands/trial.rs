//! `kptitop trial`.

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
    let program = args
        .command
        .first()
        .map(Path::new)
        .and_then(Path::file_name);
    let program = printable(&program.unwrap_or_default().to_string_lossy()).into_owned();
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

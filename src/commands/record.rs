//! `kptitop record`.

use std::io::ErrorKind;

use anyhow::{Context, Result, anyhow};

use super::args::Record;
use super::record_stacks::StackRecorder;
use super::setup::{BadUsage, Setup};
use super::streams::note;
use crate::model::sample::{Gap, Source};
use crate::record::{Header, Recorder};
use crate::sys::files::Target;
use crate::text::human::bytes;

pub async fn run(args: Record) -> Result<()> {
    if args.file.as_os_str() == "-" {
        return Err(
            BadUsage("record writes to a file, not to stdout; give it a name".into()).into(),
        );
    }
    let mut setup = Setup::new(&args.live)?;
    let interval = args.duration.map_or(setup.settings.interval, |duration| {
        duration.min(setup.settings.interval)
    });
    setup.settings.interval = interval.max(std::time::Duration::from_millis(10));
    let name = args.file.display();
    let mut stacks = args
        .stacks
        .then(|| StackRecorder::new(&mut setup))
        .transpose()?;
    // The sources open first, so that a failure there overwrites nothing.
    let mut sampler = setup.start()?;
    let file = Target::open(&args.file, None)
        .and_then(|target| target.create(args.force))
        .map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => anyhow!("{name} exists; pass --force to overwrite it"),
            _ => anyhow!("can't write {name}: {error}"),
        })?;
    let header = Header {
        host: setup.host.clone(),
        profile: setup.profile.profile.clone(),
    };
    let mut recorder =
        Recorder::new(file, &header).with_context(|| format!("can't write {name}"))?;
    note(&format!("recording to {name}; Ctrl-C stops"));
    let mut left = args.duration.unwrap_or(std::time::Duration::MAX);
    while left > interval / 4 {
        let next = match &mut stacks {
            Some(stacks) => stacks.next_sample(&mut sampler, left, interval).await?,
            None => sampler.next().await?.ok(),
        };
        let Some(sample) = next else {
            break;
        };
        if recorder.samples == 0 && sample.probe.source == Source::Proc {
            note(&format!(
                "syscall counts will be partial: {}",
                sample.why_missing(Gap::Syscalls)
            ));
        }
        recorder.append(&sample).with_context(|| {
            format!(
                "can't write {name}; its first {} samples are safe",
                recorder.samples
            )
        })?;
        left = left.saturating_sub(std::time::Duration::from_nanos(sample.elapsed_ns));
    }
    let plural = if recorder.samples == 1 { "" } else { "s" };
    note(&format!(
        "wrote {} sample{plural}, {}",
        recorder.samples,
        bytes(recorder.bytes as f64)
    ));
    Ok(())
}

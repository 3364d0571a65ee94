//! `kptitop record`.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::args::Record;
use super::record_stacks::StackRecorder;
use super::sampler::Sampler;
use super::setup::{BadUsage, Setup};
use super::streams::note;
use crate::collect::Request;
use crate::model::sample::{Gap, Sample, Source};
use crate::record::{Header, Recorder};
use crate::sys::files::Target;
use crate::text::human::bytes;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

pub async fn run(args: Record) -> Result<()> {
    if args.file.as_os_str() == "-" {
        return Err(
            BadUsage("record writes to a file, not to stdout; give it a name".into()).into(),
        );
    }
    let mut setup = Setup::new(&args.live)?;
    let interval = setup.settings.interval;
    setup.settings.kept_rows = None;
    setup.settings.first_within = args
        .duration
        .map(|duration| duration.max(SHORTEST_INTERVAL));
    let name = args.file.display();
    let mut stacks = args
        .stacks
        .then(|| StackRecorder::new(&mut setup))
        .transpose()?;
    // The sources open first, so that a failure there overwrites nothing.
    let mut sampler = Sampler::start(&setup)?;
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
    let mut left = args.duration.unwrap_or(Duration::MAX);
    while !left.is_zero() {
        let next = match &mut stacks {
            Some(stacks) => stacks.next_sample(&mut sampler, left, interval).await?,
            None => sampler.next().await?.ok(),
        };
        let Some(sample) = next else {
            // What has happened since the last sample is part of the recording too.
            for sample in sampler.feed.finish().await {
                append(&mut recorder, &sample, &args.file)?;
            }
            break;
        };
        left = left.saturating_sub(Duration::from_nanos(sample.elapsed_ns));
        // The last interval is cut or stretched, so that the recording lasts as long as was asked.
        if !left.is_zero() && left < interval + SHORTEST_INTERVAL {
            sampler.feed.request(Request::Interval(left));
        }
        append(&mut recorder, &sample, &args.file)?;
    }
    let plural = if recorder.samples == 1 { "" } else { "s" };
    note(&format!(
        "wrote {} sample{plural}, {}",
        recorder.samples,
        bytes(recorder.bytes as f64)
    ));
    Ok(())
}

fn append(recorder: &mut Recorder<File>, sample: &Sample, path: &Path) -> Result<()> {
    if recorder.samples == 0 && sample.probe.source == Source::Proc {
        note(&format!(
            "syscall counts will be partial: {}",
            sample.why_missing(Gap::Syscalls)
        ));
    }
    recorder.append(sample).with_context(|| {
        format!(
            "can't write {}; its first {} samples are safe",
            path.display(),
            recorder.samples
        )
    })
}

//! `kptitop replay`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::args::Replay;
use super::profile_choice::named_profile;
use super::streams::{Sink, note};
use crate::estimate::selection::Selection;
use crate::model::sample::Sample;
use crate::output::batch::Batch;
use crate::record::profiles::Choice;
use crate::record::{Damage, Recording};

pub fn open(path: &Path) -> Result<Recording> {
    Recording::open(path).with_context(|| format!("can't read the recording {}", path.display()))
}

/// Fails if the selection matches no process in any sample, where zeros would pass for measurements.
pub fn check_selection(
    path: &Path,
    recording: &mut Recording,
    selection: &Selection,
) -> Result<()> {
    let mut samples = (0..recording.len()).map_while(|number| recording.sample(number).ok());
    let is_met = (selection.pids.is_none() && selection.cgroup.is_none())
        || samples.any(|sample| {
            sample
                .processes
                .iter()
                .any(|process| selection.selects(process))
        });
    ensure!(
        is_met,
        "no process in {} has that pid or cgroup",
        path.display()
    );
    Ok(())
}

fn damage_report(path: &Path, recording: &Recording) -> Option<String> {
    let (name, samples) = (path.display(), recording.len());
    Some(match recording.damage.as_ref()? {
        Damage::CutShort => {
            format!("warning: {name} is cut short; its {samples} complete samples are used")
        }
        Damage::Corrupt(why) => format!("{name} is corrupt after {samples} samples: {why}"),
    })
}

/// Gives every good sample to `each` before it fails on a corrupt one.
pub fn for_each_sample(
    path: &Path,
    recording: &mut Recording,
    selection: &Selection,
    mut each: impl FnMut(Sample) -> Result<()>,
) -> Result<()> {
    for number in 0..recording.len() {
        let mut sample = recording
            .sample(number)
            .with_context(|| format!("can't read the recording {}", path.display()))?;
        selection.narrow(&mut sample);
        each(sample)?;
    }
    match (damage_report(path, recording), &recording.damage) {
        (Some(report), Some(Damage::Corrupt(_))) => bail!("{report}"),
        (Some(report), _) => note(&report),
        (None, _) if recording.len() == 0 => {
            note(&format!("warning: {} holds no samples", path.display()))
        }
        (None, _) => {}
    }
    Ok(())
}

pub async fn run(args: Replay) -> Result<()> {
    let mut recording = open(&args.file)?;
    let host = recording.header.host.clone();
    let selection = args.only.selection(&host)?;
    check_selection(&args.file, &mut recording, &selection)?;
    let profile = match (args.profile.as_deref(), recording.header.profile.clone()) {
        (None, Some(own)) => Choice::of(own, "the recording's own"),
        (None, None) => Choice::none("the recording has none"),
        (Some(path), _) => named_profile(path, &host)?,
    };
    let printing = &args.printing;
    let wants_print = printing.format.is_some()
        || printing.per_cpu
        || printing.top.is_some()
        || printing.output.is_some();
    if super::has_screen() && !wants_print {
        let warning = damage_report(&args.file, &recording);
        ensure!(
            recording.len() > 0,
            "{}",
            warning.unwrap_or(format!("{} holds no samples", args.file.display()))
        );
        return crate::tui::replay(recording, selection, profile, warning).await;
    }
    profile.note.iter().for_each(|message| note(message));
    let is_recording = |output: &Path| {
        output
            .canonicalize()
            .is_ok_and(|output| args.file.canonicalize().is_ok_and(|file| file == output))
    };
    ensure!(
        !printing.output.as_deref().is_some_and(is_recording),
        "-o names the recording itself, which would be lost"
    );
    let mut sink = Sink::file_or(printing.output.as_deref(), Sink::stdout())?;
    let mut batch = Batch::new(&host, profile.profile.as_ref(), printing.options());
    for_each_sample(&args.file, &mut recording, &selection, |sample| {
        sink.emit(batch.interval(&sample)?)
    })
}

//! Which calibration a command uses.

use std::path::Path;

use anyhow::Result;

use crate::bench;
use crate::cost::misfit;
use crate::model::host::Host;
use crate::record::profiles::{self, Choice};

/// For the live host. With no saved profile that fits, it is timed for a moment.
pub fn choose_profile(wanted: Option<&Path>, host: &Host) -> Result<Choice> {
    if let Some(path) = wanted {
        let mut choice = named_profile(path, host)?;
        if choice.profile.is_none() {
            choice.note = bench::null_syscall_ns().and_then(misfit).map(|times| {
                format!(
                    "the published figures don't fit this host, whose syscalls are {times:.0} times \
                     slower; leave out --profile none"
                )
            });
        }
        return Ok(choice);
    }
    let saved = profiles::find_default(host);
    if saved.profile.is_some() {
        return Ok(saved);
    }
    let why_not = match bench::at_start(host) {
        Ok(profile) if profile.defect().is_none() => {
            return Ok(Choice {
                profile: Some(profile),
                origin: "a brief timing at start; kptitop bench makes a steadier one".into(),
                note: saved.note,
            });
        }
        Ok(_) => "its clock is too coarse".into(),
        Err(error) => format!("{error:#}"),
    };
    let note = format!("this host could not be timed, so published figures are used: {why_not}");
    Ok(Choice {
        note: Some(note),
        ..saved
    })
}

/// A profile that was asked for by name is used even if it is of another host, with a note.
pub fn named_profile(path: &Path, host: &Host) -> Result<Choice> {
    if path == Path::new("none") {
        return Ok(Choice::none("--profile none"));
    }
    let profile = profiles::read(path)?;
    let mismatch = profile.mismatch(host).map(|why| {
        format!(
            "the profile {} does not match this host: {why}",
            path.display()
        )
    });
    let choice = Choice::of(profile, &path.display().to_string());
    Ok(Choice {
        note: mismatch.or(choice.note),
        ..choice
    })
}

//! Which calibration a command uses.

use std::path::Path;

use anyhow::Result;

use crate::model::host::Host;
use crate::record::profiles::{self, Choice};

/// A profile that was asked for by name is used even if it is of another host, with a note.
pub fn choose_profile(wanted: Option<&Path>, host: &Host) -> Result<Choice> {
    let Some(path) = wanted else {
        return Ok(profiles::find_default(host));
    };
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

//! `kptitop diff`.

use std::path::Path;

use anyhow::{Result, ensure};

use super::args::{self, TextOrJson};
use super::replay::{for_each_sample, open};
use super::streams::print;
use crate::bench::store;
use crate::model::diff::{Diff, Summarizer, Summary};
use crate::output::{diff, json};

pub fn run(args: &args::Diff) -> Result<()> {
    let (before, after) = (summarize(&args.before, args)?, summarize(&args.after, args)?);
    let found = Diff::new(&before, &after, args.throughput);
    print(&match args.format {
        TextOrJson::Text => diff::text(&found, &before, &after),
        TextOrJson::Json => json::line(&diff::json(&found, &before, &after)),
    })
}

fn summarize(path: &Path, args: &args::Diff) -> Result<Summary> {
    let mut recording = open(path)?;
    let header = recording.header.clone();
    let profile = match args.profile.as_deref() {
        Some(wanted) if wanted == Path::new("none") => None,
        Some(wanted) => {
            Some(store::read(wanted)?).filter(|profile| profile.mismatch(&header.host).is_none()).or(header.profile)
        }
        None => header.profile,
    };
    let mut summarizer = Summarizer::new();
    for_each_sample(path, &mut recording, &args.only.selection(&header.host)?, |sample| {
        summarizer.add(sample);
        Ok(())
    })?;
    ensure!(recording.len() > 0, "{} has nothing to compare", path.display());
    Ok(summarizer.finish(&header.host, profile.as_ref()))
}

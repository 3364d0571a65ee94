//! `kptitop check`.

use std::time::Duration;

use anyhow::{Context, Result};

use super::args::{Check, TextOrJson};
use super::profile_choice::choose_profile;
use super::streams::print;
use crate::analysis::advice::advise;
use crate::analysis::report::Report;
use crate::collect::{Collector, Settings, survey};
use crate::cost::CostModel;
use crate::host::{self, Root};
use crate::output::check::Findings;
use crate::output::json;
use crate::record::profiles::Choice;

/// Advice is ranked on the workload, so a live host is watched for this long.
const GLANCE: Duration = Duration::from_millis(500);

pub fn run(args: &Check) -> Result<()> {
    if let Some(folder) = &args.root {
        std::fs::read_dir(folder)
            .with_context(|| format!("can't read the folder {}", folder.display()))?;
    }
    let root = args.root.as_deref().map_or_else(Root::live, Root::at);
    let host = host::read(&root);
    let profile = match args.profile.profile.as_deref() {
        None if !root.is_live() => Choice::none("a captured host"),
        wanted => choose_profile(wanted, &host)?,
    };
    let sources = if root.is_live() {
        survey(&host)
    } else {
        Vec::new()
    };
    let collector = root
        .is_live()
        .then(|| Collector::open(&host, &Settings::default()).ok())
        .flatten();
    let model = CostModel::new(&host, profile.profile.as_ref());
    let report =
        collector.map(|mut collector| Report::new(&host, &model, &collector.sample_after(GLANCE)));
    let advice = advise(&host, report.as_ref(), &[]);
    let findings = Findings {
        host: &host,
        profile_origin: &profile.origin,
        profile: profile.profile.as_ref(),
        sources: &sources,
        advice: &advice,
    };
    print(&if args.format == TextOrJson::Json {
        json::line(&findings.json())
    } else {
        findings.text()
    })
}

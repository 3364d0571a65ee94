//! `kptitop check`.

use std::time::Duration;

use anyhow::Result;

use super::args::{Check, TextOrJson};
use super::profile_choice::choose_profile;
use super::streams::print;
use crate::analysis::advice::advise;
use crate::analysis::report::Report;
use crate::collect::{Feed, Settings, survey};
use crate::cost::CostModel;
use crate::host::{self, Root};
use crate::output::check::Findings;
use crate::output::json;
use crate::record::profiles::Choice;

/// Advice is ranked on the workload, so a live host is watched for this long.
const GLANCE: Duration = Duration::from_millis(500);

pub fn run(args: &Check) -> Result<()> {
    if let Some(path) = &args.log {
        super::log_file::start(path)?;
    }
    let root = match &args.root {
        Some(folder) => Root::captured(folder)?,
        None => Root::live(),
    };
    let host = host::read(&root);
    let profile = match args.profile.profile.as_deref() {
        None if !root.is_live() => Choice::none("a captured host"),
        wanted => choose_profile(wanted, &host)?,
    };
    let settings = Settings {
        interval: GLANCE,
        use_pmu: !args.no_pmu,
        ..Settings::default()
    };
    let sources = if root.is_live() {
        survey(&host, settings.use_pmu)
    } else {
        Vec::new()
    };
    let model = CostModel::new(&host, profile.profile.as_ref());
    let glance = root.is_live().then(|| {
        Feed::start(&host, &settings)
            .and_then(|mut feed| feed.next_blocking())
            .ok()
    });
    let report = glance
        .flatten()
        .map(|sample| Report::new(&host, &model, &sample));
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

//! `kptitop stat`: a row per interval.

use anyhow::{Result, bail};

use super::args::Stat;
use super::sampler::Sampler;
use super::setup::{BadUsage, Setup};
use super::streams::{Sink, note};
use crate::collect::{Settings, survey_counters};
use crate::output::batch::{Batch, Format};
use crate::sources::procfs::pid_files::is_running;

/// Fails before the first interval for a format that could only be empty.
pub fn prepare(args: &Stat) -> Result<Setup> {
    let mut setup = Setup::new(&args.live)?;
    setup.settings.interval = args.every.unwrap_or(setup.settings.interval);
    let lists_all = args.printing.format == Some(Format::Json) && args.printing.top.is_none();
    setup.settings.kept_rows = (!lists_all && args.command.is_empty())
        .then(|| Settings::USUAL_KEPT_ROWS.max(args.printing.top.unwrap_or(0)));
    let wants_tlbstat = args.printing.format == Some(Format::Tlbstat);
    if wants_tlbstat && args.live.no_pmu {
        return Err(BadUsage(
            "--format tlbstat needs the hardware counters that --no-pmu leaves alone".into(),
        )
        .into());
    }
    if let Some(problem) = wants_tlbstat
        .then(|| survey_counters(&setup.host))
        .flatten()
    {
        bail!("--format tlbstat needs hardware counters: {problem}");
    }
    Ok(setup)
}

pub async fn run(args: Stat) -> Result<()> {
    let setup = prepare(&args)?;
    let mut sampler = Sampler::start(&setup)?;
    let mut sink = Sink::file_or(args.printing.output.as_deref(), Sink::stdout())?;
    let mut batch = Batch::new(
        &setup.host,
        setup.profile.profile.as_ref(),
        args.printing.options(),
    );
    for _ in 0..args.count.unwrap_or(u64::MAX) {
        let Ok(sample) = sampler.next().await? else {
            break;
        };
        sink.emit(batch.interval(&sample)?)?;
        let chosen = setup.settings.selection.processes.as_ref();
        if chosen.is_some_and(|it| it.is_fixed() && !it.pids.iter().copied().any(is_running)) {
            note("the chosen processes have all ended");
            break;
        }
    }
    Ok(())
}

//! Raw arguments become checked settings here, before any work starts.

use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail};

use super::args::{Live, Only, Printing, SourceChoice};
use super::profile_choice::choose_profile;

use crate::collect::Settings;
use crate::estimate::selection::Selection;
use crate::host::{self, Root};
use crate::model::chosen::Chosen;
use crate::model::host::Host;
use crate::model::sample::Source;
use crate::output::batch;
use crate::record::profiles::Choice;
use crate::sources::procfs::pid_files::{self, PidView};
use crate::sources::procfs::search;

use crate::text::human::cpu_list;

/// An error that exits with status 2.
#[derive(Debug)]
pub struct BadUsage(pub String);

impl std::fmt::Display for BadUsage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadUsage {}

pub struct Setup {
    pub host: Host,
    pub profile: Choice,
    pub settings: Settings,
}

impl Setup {
    pub fn new(args: &Live) -> Result<Self> {
        if let Some(path) = &args.log {
            super::log_file::start(path)?;
        }
        let host = host::read(&Root::live());
        let mut selection = args.only.selection(&host)?;
        if let Some(chosen) = &mut selection.processes {
            check_chosen(chosen)?;
            chosen.with_children = args.children;
        }
        selection.cgroup = selection.cgroup.as_deref().map(find_cgroup).transpose()?;
        let settings = Settings {
            interval: args.interval.unwrap_or(Settings::default().interval),

            source: match args.source {
                SourceChoice::Auto => None,
                SourceChoice::Bpf => Some(Source::Bpf),
                SourceChoice::Perf => Some(Source::Perf),
                SourceChoice::Proc => Some(Source::Proc),
            },
            budget: (!args.exact).then_some(args.budget / 100.0),
            cycle_quiet_cpus: args.cycle,
            use_pmu: !args.no_pmu,
            selection,
            ..Settings::default()
        };
        Ok(Self {
            profile: choose_profile(args.profile.profile.as_deref(), &host)?,
            host,
            settings,
        })
    }
}

impl Only {
    pub fn selection(&self, host: &Host) -> Result<Selection> {
        check_cpus(self.cpus.as_deref(), host)?;
        let mut chosen = Chosen::default();
        for more in &self.pid {
            chosen.pids.extend(&more.pids);
            chosen.names.extend_from_slice(&more.names);
        }
        chosen.pids.sort_unstable();
        chosen.pids.dedup();
        let cgroup = self.cgroup.as_deref().map(|path| {
            let below_mount = Path::new(path)
                .strip_prefix("/sys/fs/cgroup")
                .unwrap_or(Path::new(path));
            let parts = below_mount
                .components()
                .filter(|part| matches!(part, Component::Normal(_)));
            Path::new("/")
                .join(parts.collect::<PathBuf>())
                .display()
                .to_string()
        });
        Ok(Selection {
            cpus: self.cpus.clone(),
            processes: (!self.pid.is_empty()).then_some(chosen),
            cgroup,
        })
    }
}

impl Printing {
    pub fn options(&self) -> batch::Options {
        batch::Options {
            format: self.format.unwrap_or_default(),
            per_cpu: self.per_cpu,
            top: self.top,
        }
    }
}

pub fn check_cpus(cpus: Option<&[u32]>, host: &Host) -> Result<()> {
    match cpus
        .into_iter()
        .flatten()
        .find(|cpu| !host.online_cpus.contains(cpu))
    {
        Some(cpu) => Err(BadUsage(format!(
            "CPU {cpu} is not online; the online CPUs are {}",
            cpu_list(&host.online_cpus)
        ))
        .into()),
        None => Ok(()),
    }
}

/// A misspelt name would otherwise read as an idle service.
fn check_chosen(chosen: &Chosen) -> Result<()> {
    for pid in &chosen.pids {
        check_pid(*pid)?;
    }
    for name in &chosen.names {
        let alone = Chosen {
            names: vec![name.clone()],
            ..Chosen::default()
        };
        if search::running(&alone).is_empty() {
            bail!(BadUsage(format!(
                "no running process is called {name}; give a pid, or a name that ps -e lists"
            )));
        }
    }
    Ok(())
}

pub fn check_pid(pid: u32) -> Result<()> {
    if !PidView::detect().proc_is_ours {
        bail!(
            "/proc is of another PID namespace, so pid {pid} is ambiguous; mount this namespace's /proc"
        );
    }
    match pid_files::process_of(pid) {
        Some(process) if process == pid => Ok(()),
        Some(process) => bail!("{pid} is a thread of process {process}; give that pid"),
        None if crate::sys::process::process_cpu_time(pid).is_some() => {
            bail!("pid {pid} is hidden by /proc's hidepid option; run with sudo")
        }
        None => bail!("no process has pid {pid}"),
    }
}

/// The path as /proc/PID/cgroup gives it. With cgroup v1, a controller's folder may come first.
fn find_cgroup(path: &str) -> Result<String> {
    let mount = Path::new("/sys/fs/cgroup");
    let is_cgroup = |folder: &Path| folder.join("cgroup.procs").exists();
    let relative = path.trim_start_matches('/');
    if is_cgroup(&mount.join(relative)) {
        let below_controller = relative.split_once('/').map_or("", |(_, rest)| rest);
        return Ok(format!(
            "/{}",
            if is_cgroup(mount) {
                relative
            } else {
                below_controller
            }
        ));
    }
    let mut hierarchies = std::fs::read_dir(mount)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|_| !is_cgroup(mount));
    let has_member = || {
        pid_files::all_pids()
            .into_iter()
            .flat_map(pid_files::cgroups)
            .any(|own| crate::model::cgroup::is_under(&own, path))
    };
    if hierarchies.any(|hierarchy| is_cgroup(&hierarchy.path().join(relative))) || has_member() {
        return Ok(path.into());
    }
    bail!("there is no cgroup {path}; /proc/PID/cgroup shows a process's")
}

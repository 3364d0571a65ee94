//! Which rows and columns a view lists, in what order, and which row is selected.

use std::borrow::Cow;
use std::cmp::Ordering;

use crate::analysis::report::{GroupBy, GroupKey, Report, Row, Subject};
use crate::model::value::number;
use crate::output::columns::{self, Column, Columns, Getter};

#[derive(Clone, Debug, PartialEq)]
pub enum Topic {
    Cpus,
    Processes,
    /// The processes, with each pool of workers as one row.
    Programs,
    Groups(GroupBy),
    Members(GroupKey),
    Syscalls,
    SyscallsOf(u32),
    CallersOf(String),
}

/// What a row is, so that the selection can follow it as the order changes.
#[derive(Clone, Debug, PartialEq)]
pub enum RowKey {
    Pid(u32),
    Name(String),
}

impl RowKey {
    pub fn of(row: &Row) -> Self {
        row.process().filter(|it| it.folded == 0).map_or_else(
            || Self::Name(row.name().into_owned()),
            |process| Self::Pid(process.who.pid),
        )
    }
}

#[derive(Clone)]
pub struct Listing {
    pub topic: Topic,
    pub filter: String,
    /// `None` is the report's own order: by cost, or for CPUs by number.
    pub sort: Option<&'static Column>,
    pub reversed: bool,
    pub shows_launch: bool,
    /// `None` until the user moves, so the top row stays selected.
    pub selected: Option<RowKey>,
    pub position: usize,
    pub scroll: usize,
}

impl Listing {
    pub fn new(topic: Topic) -> Self {
        Self {
            topic,
            filter: String::new(),
            sort: None,
            reversed: false,
            shows_launch: false,
            selected: None,
            position: 0,
            scroll: 0,
        }
    }

    pub fn columns(&self, report: &Report) -> Columns {
        let lead = report.lead;
        let total = &report.total;
        let rates = [&columns::SYSCALLS, columns::ranking(lead)];
        match self.topic {
            Topic::Cpus => cpu_columns(report),
            Topic::Processes | Topic::Members(..) if self.shows_launch => [
                &[&columns::PID, &columns::USER, &columns::CPU_TIME][..],
                &rates,
                &[&columns::COMMAND_LINE],
            ]
            .concat(),
            Topic::Processes | Topic::Programs | Topic::Members(..) => {
                columns::for_processes(lead, total)
            }
            Topic::Groups(_) => columns::for_groups(lead, total),
            Topic::Syscalls => [
                &[&columns::SYSCALL][..],
                &rates,
                &[&columns::MEMBERS, &columns::TOP_CALLER],
            ]
            .concat(),
            Topic::SyscallsOf(_) => [&[&columns::SYSCALL][..], &rates].concat(),
            Topic::CallersOf(_) => [
                &[&columns::PID, &columns::COMMAND, &columns::CGROUP][..],
                &rates,
            ]
            .concat(),
        }
    }

    pub fn sorted_by(&self, report: &Report) -> &'static Column {
        self.sort.unwrap_or(if self.topic == Topic::Cpus {
            &columns::CPU
        } else {
            columns::ranking(report.lead)
        })
    }

    pub fn rows<'a>(&self, report: &'a Report) -> Vec<Cow<'a, Row>> {
        let owned = |rows: Vec<Row>| rows.into_iter().map(Cow::Owned).collect();
        let processes = || report.processes.iter();
        let mut rows: Vec<Cow<Row>> = match &self.topic {
            Topic::Cpus => report.selected_cpus().map(Cow::Borrowed).collect(),
            Topic::Processes => processes().map(Cow::Borrowed).collect(),
            Topic::Programs => report.programs(),
            Topic::Groups(by) => owned(report.groups(*by)),
            Topic::Members(key) => processes()
                .filter(|row| key.holds(row))
                .map(Cow::Borrowed)
                .collect(),
            Topic::Syscalls => owned(report.syscall_rows(processes())),
            Topic::SyscallsOf(pid) => owned(
                report.syscall_rows(processes().filter(|row| RowKey::of(row) == RowKey::Pid(*pid))),
            ),
            Topic::CallersOf(name) => owned(report.callers_of(name)),
        };
        if !self.filter.is_empty() {
            let wanted = self.filter.to_lowercase();
            let matches = |row: &Row| searched_text(row).to_lowercase().contains(&wanted);
            let matching: Vec<&Row> = processes().filter(|row| matches(row)).collect();
            rows.retain(|row| match &row.subject {
                Subject::Group { key, .. } if matching.iter().any(|it| key.holds(it)) => true,
                _ => matches(row),
            });
        }
        if let Some(column) = self.sort.filter(|column| column.key != columns::CPU.key) {
            rows.sort_by(|a, b| compare(column, a, b));
        }
        if self.reversed {
            rows.reverse();
        }
        rows
    }

    /// Finds the selected row among `rows`. If it is gone, its place is kept.
    pub fn locate(&mut self, rows: &[Cow<Row>]) -> Option<usize> {
        let found = self
            .selected
            .as_ref()
            .and_then(|key| rows.iter().position(|row| RowKey::of(row) == *key));
        self.position = found
            .unwrap_or(self.position)
            .min(rows.len().checked_sub(1)?);
        Some(self.position)
    }

    pub fn select(&mut self, rows: &[Cow<Row>], position: usize) {
        self.position = position.min(rows.len().saturating_sub(1));
        self.selected = rows.get(self.position).map(|row| RowKey::of(row));
    }

    pub fn sort_by(&mut self, column: &'static Column, reversed: bool) {
        *self = Self {
            sort: Some(column),
            reversed,
            shows_launch: self.shows_launch,
            filter: std::mem::take(&mut self.filter),
            ..Self::new(self.topic.clone())
        };
    }

    /// What Enter opens on a row.
    pub fn topic_under(&self, row: &Row) -> Option<Topic> {
        match (&row.subject, &self.topic) {
            (Subject::Process(process), _) if process.folded == 0 => {
                Some(Topic::SyscallsOf(process.who.pid))
            }
            (Subject::Group { key, .. }, _) => Some(Topic::Members(key.clone())),
            (Subject::Syscall { name, .. }, _) => Some(Topic::CallersOf(name.to_string())),
            _ => None,
        }
    }
}

/// Those with no figure are left out, and a line says why.
pub fn cpu_columns(report: &Report) -> Columns {
    let mut shown = columns::for_cpus(report.lead, &report.total);
    let uncounted = columns::uncounted(&shown, &report.total);
    shown.retain(|column| !uncounted.contains(column));
    shown
}

fn searched_text(row: &Row) -> Cow<'_, str> {
    let Some(process) = row.process() else {
        return row.name();
    };
    let path = process.who.cgroup.as_deref().unwrap_or_default();
    let shown = [
        &columns::PID,
        &columns::COMMAND,
        &columns::CGROUP,
        &columns::USER,
        &columns::COMMAND_LINE,
    ];
    format!("{} {path}", shown.map(|column| column.cell(row)).join(" ")).into()
}

/// Text from A to Z; numbers from high to low, with the missing last.
fn compare(column: &Column, a: &Row, b: &Row) -> Ordering {
    let figure = |row: &Row| number(&column.value(row)).unwrap_or(f64::NEG_INFINITY);
    match column.get {
        Getter::Text(get) => get(a).cmp(&get(b)),
        Getter::Number(..) => figure(b).total_cmp(&figure(a)),
    }
}

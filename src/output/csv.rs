//! Reports as CSV: one header, then a row for the total and for each CPU or process asked for.

use super::columns::{COUNTED, CPU_TIME, Column, ESTIMATED};
use super::json::rounded;
use crate::analysis::report::{Report, Row, Subject};
use crate::text::human::{printable, timestamp};

fn figures() -> impl Iterator<Item = &'static Column> {
    COUNTED.into_iter().chain([&CPU_TIME]).chain(ESTIMATED)
}

pub fn header() -> String {
    let keys: Vec<&str> = figures().map(|column| column.key).collect();
    format!(
        "time,interval_s,scope,cpu,pid,name,cgroup,{},basis,inexact,label\n",
        keys.join(",")
    )
}

/// Outside text as a field that no terminal obeys and no spreadsheet runs.
fn text_field(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) {
        "'"
    } else {
        ""
    };
    let text = format!("{guard}{}", printable(text));
    if text.contains([',', '"', ';']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text
    }
}

pub fn row(report: &Report, row: &Row) -> String {
    let subject = match &row.subject {
        Subject::Cpu { cpu, .. } => format!("cpu,{cpu},,,"),
        Subject::Process(process) => {
            let who = &process.who;
            format!(
                "process,,{},{},{}",
                who.pid,
                text_field(&who.name),
                text_field(who.cgroup.as_deref().unwrap_or_default())
            )
        }
        _ => "total,,,,".into(),
    };
    let other_busy_key = if row.process().is_some() {
        super::columns::BUSY.key
    } else {
        CPU_TIME.key
    };
    let values = || {
        figures().map(|column| {
            (
                column.key,
                column
                    .value(row)
                    .ok()
                    .filter(|_| column.key != other_busy_key),
            )
        })
    };
    let numbers: Vec<String> = values()
        .map(|(_, figure)| figure.map_or(String::new(), |f| rounded(f.value).to_string()))
        .collect();
    let inexact: Vec<String> = values()
        .filter_map(|(key, figure)| Some(format!("{key}:{}", figure?.quality.label()?)))
        .collect();
    let basis = row
        .cost(report.lead)
        .as_ref()
        .map_or("", |estimate| estimate.basis.name());
    let label = row.process().and_then(|it| it.who.label.as_deref());
    format!(
        "{},{},{subject},{},{basis},{},{}\n",
        timestamp(report.end_unix_ms),
        rounded(report.interval_s),
        numbers.join(","),
        inexact.join(" "),
        text_field(label.unwrap_or_default())
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_stays_one_inert_field() {
        assert_eq!(
            ["=1+1", "a,\"b\"", "a\nb\x1b", "ok"].map(text_field),
            ["'=1+1", "\"a,\"\"b\"\"\"", "a\\nb\\x1b", "ok"]
        );
    }
}

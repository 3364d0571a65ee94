//! The demo's panel: before and after the last change, side by side.

use ratatui::buffer::Buffer;
use ratatui::layout::{Margin, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Widget, Wrap};

use super::panel;
use crate::model::host::Host;
use crate::text::human::{bytes, count, percent};
use crate::tui::demo::{Demo, Side};

pub const HEIGHT: u16 = 10;

pub fn draw(host: &Host, demo: &Demo, area: Rect, buffer: &mut Buffer) {
    let line = |label: &str, cell: &dyn Fn(&Side) -> String| {
        Line::from(format!(
            "{label:13}{:>14}{:>15}",
            demo.before.as_ref().map_or(String::new(), cell),
            cell(&demo.now)
        ))
    };
    let tlb = |side: &Side| match (side.point.flush, host.flushes_at_each_entry()) {
        (true, _) => "flushed".to_owned(),
        (false, false) => "kept".into(),
        (false, true) => "kept, modelled".into(),
    };
    let pages = |side: &Side| match (side.point.huge_pages, side.readings.last()) {
        (true, Some(reading)) if !reading.huge_pages_granted => "refused",
        (true, _) => "huge",
        (false, _) => "small",
    };
    let rate = |side: &Side| {
        side.readings
            .last()
            .map(|reading| reading.syscalls_per_s)
            .filter(|rate| *rate > 0.0)
            .unwrap_or(side.point.syscalls_per_s)
    };
    let lines = vec![
        Line::from(format!("{:13}{:>14}{:>15}", "", "BEFORE", "NOW")).bold(),
        line("TLB", &tlb),
        line("Pages", &|side| {
            format!(
                "{} {}",
                bytes(side.point.working_set_bytes as f64),
                pages(side)
            )
        }),
        line("Syscalls/s", &|side| count(rate(side))),
        line("DTLB walks/s", &|side| {
            side.dtlb_walks_per_s.map_or("-".into(), count)
        }),
        line("Reads/s", &|side| {
            side.throughput()
                .map_or("...".into(), |(per_s, _)| count(per_s))
        })
        .bold(),
        conclusion(demo),
    ];
    Paragraph::new(lines)
        .wrap(Wrap { trim: false })
        .render(panel("Demo", area, buffer).inner(Margin::new(1, 0)), buffer);
}

fn conclusion(demo: &Demo) -> Line<'static> {
    if demo.now.point.huge_pages
        && demo
            .now
            .readings
            .last()
            .is_some_and(|reading| !reading.huge_pages_granted)
    {
        return "The kernel granted no huge pages; see Huge pages in the Host view."
            .yellow()
            .into();
    }
    let Some(((before, before_noise), (now, noise))) = demo
        .before
        .as_ref()
        .and_then(Side::throughput)
        .zip(demo.now.throughput())
    else {
        return "f flushes the TLB at each call, as no PCID does; h asks for huge pages."
            .dim()
            .into();
    };
    let (change_pct, noise_pct) = (
        100.0 * (now / before - 1.0),
        100.0 * noise.hypot(before_noise),
    );
    let figures = format!(
        "Throughput {change_pct:+.0}%, noise {}%",
        percent(noise_pct)
    );
    match change_pct {
        _ if change_pct.abs() <= noise_pct => format!("{figures}: no clear change.").into(),
        ..0.0 => format!("{figures}: slower.").red().bold().into(),
        _ => format!("{figures}: faster.").green().bold().into(),
    }
}

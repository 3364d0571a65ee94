//! The keys, the marks, and what each column means.

use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::text::Line;

use super::{heading, scrolled};
use crate::output::columns;
use crate::output::table::labelled;
use crate::tui::app::App;
use crate::tui::bindings::{BINDINGS, Place};

const MARKS: [(&str, &str); 5] = [
    (
        "-",
        "not measured; the CPUs and Host views say why, and the cure",
    ),
    (
        "~",
        "sampled in windows, or scaled from a counter that took turns",
    ),
    (">", "partial: the true figure is at least this"),
    ("idle", "too little busy time to give a share of it"),
    (
        "overhead",
        "what kptitop's probes took of the CPU that paid most, counting every syscall or sampling them",
    ),
];

const TERMS: [(&str, &str); 6] = [
    (
        "KPTI",
        "the Meltdown fix: it switches page tables at each entry to the kernel and each return",
    ),
    (
        "TLB",
        "the CPU's cache of page addresses, which is slow to refill",
    ),
    (
        "PCID",
        "a CPU feature that lets the TLB survive those switches; without it KPTI costs far more",
    ),
    (
        "published",
        "an estimate from other people's measurements alone",
    ),
    ("calibrated", "one that a timing of this host went into"),
    (
        "paired",
        "one from timing this host with the mitigation and without",
    ),
];
const LABEL_WIDTH: usize = 25;

pub fn draw(app: &mut App, area: Rect, buffer: &mut Buffer) {
    let mut sections: Vec<(&str, Vec<(&str, &str)>)> = Vec::new();
    for (title, places) in Place::TITLED {
        let mut bindings: Vec<_> = BINDINGS.iter().collect();
        bindings.retain(|it| places.contains(&it.place) && !it.help.is_empty());
        bindings.sort_by_key(|it| it.place != places[0]);
        sections.push((
            title,
            bindings.iter().map(|it| (it.keys, it.help)).collect(),
        ));
    }
    sections.push(("Words", TERMS.into()));
    sections.push(("Marks", MARKS.into()));
    sections.push((
        "Columns",
        columns::all().map(|it| (it.title, it.help)).collect(),
    ));
    let width = usize::from(area.width) - 1;
    let mut lines = Vec::new();
    for (title, entries) in sections {
        lines.push(heading(title));
        for (label, text) in entries {
            let label = format!("  {label} ").replace("1 2 3 4 5 6 7 8", "1-8");
            lines.extend(
                labelled(&label, LABEL_WIDTH, text, width)
                    .into_iter()
                    .map(Line::from),
            );
        }
    }
    scrolled(app, lines, area, buffer);
}

//! Lays columns out in a given width, for the screen and for text alike.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::columns::{Column, Columns};
use crate::analysis::report::Row;

/// A last column of text is given this much more than its least, before the gaps are widened.
const ROOM_FOR_LAST_TEXT: usize = 12;
const WIDEST_NAME: usize = 40;

pub struct Layout {
    /// Each width takes in the gap before the column.
    pub columns: Vec<(&'static Column, usize)>,
    gap: usize,
    /// What a last column of text has beyond its least, or else what is unused.
    spare: usize,
}

fn needed_width(columns: &Columns, gap: usize) -> usize {
    columns.iter().map(|it| usize::from(it.width) + gap).sum()
}

impl Layout {
    /// Drops the most dispensable columns, but never `kept`, until the rest fit. A last column of
    /// text takes what is left.
    pub fn fit(mut columns: Columns, kept: Option<&Column>, width: usize) -> Self {
        while needed_width(&columns, 1) > width {
            let droppable = (0..columns.len())
                .filter(|at| columns[*at].dispensable > 0 && Some(columns[*at]) != kept);
            match droppable.max_by_key(|at| columns[*at].dispensable) {
                Some(at) => drop(columns.remove(at)),
                None => break,
            }
        }
        let ends_in_text = columns.last().is_some_and(|column| column.is_text());
        let extra = if ends_in_text { ROOM_FOR_LAST_TEXT } else { 0 };
        let gap = 1 + usize::from(needed_width(&columns, 2) + extra <= width);
        let spare = width.saturating_sub(needed_width(&columns, gap));
        let mut columns: Vec<_> = columns
            .into_iter()
            .map(|column| (column, usize::from(column.width) + gap))
            .collect();
        if let Some((_, width)) = columns.last_mut().filter(|_| ends_in_text) {
            *width += spare;
        }
        Self {
            columns,
            gap,
            spare,
        }
    }

    /// Gives spare room to the columns of names that would be cut in these rows.
    pub fn widened_for(mut self, rows: &[&Row]) -> Self {
        let Some(((last, last_width), others)) = self.columns.split_last_mut() else {
            return self;
        };
        for (column, width) in others.iter_mut().filter(|(column, _)| column.is_text()) {
            let longest = rows.iter().map(|row| column.cell(row).width()).max();
            let wanted = longest.unwrap_or(0).min(WIDEST_NAME) + self.gap;
            let more = wanted.saturating_sub(*width).min(self.spare);
            *width += more;
            self.spare -= more;
            if last.is_text() {
                *last_width -= more;
            }
        }
        self
    }

    pub fn width(&self) -> usize {
        self.columns.iter().map(|(_, width)| width).sum()
    }

    pub fn header(&self) -> String {
        self.line(|column| column.title.into())
    }

    pub fn row(&self, row: &Row) -> String {
        self.line(|column| column.cell(row))
    }

    fn line(&self, cell: impl Fn(&Column) -> String) -> String {
        let line: String = self
            .columns
            .iter()
            .map(|(column, width)| self.align(column, &cell(column), *width))
            .collect();
        line.trim_end().into()
    }

    /// One cell, with the gap before it. Text is cut to fit; a number never is.
    pub fn align(&self, column: &Column, text: &str, width: usize) -> String {
        if !column.is_text() || column.key == "cpu" {
            return format!(" {text:>0$}", width - 1);
        }
        let room = width - self.gap;
        let text = shorten(text, room);
        let padding = " ".repeat(room.saturating_sub(text.width()));
        format!("{}{text}{padding}", " ".repeat(self.gap))
    }
}

/// Cuts text to a display width: at a double space if there is one, so that a list loses whole items.
pub fn shorten(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let whole_items = text
        .rmatch_indices("  ")
        .map(|(at, _)| &text[..at])
        .find(|start| start.width() <= width);
    whole_items.map(String::from).unwrap_or_else(|| {
        let mut used = 1;
        let fits = |c: &char| {
            used += c.width().unwrap_or(0);
            used <= width
        };
        text.chars()
            .take_while(fits)
            .chain((width > 0).then_some('+'))
            .collect()
    })
}

/// Wraps a paragraph under a label, with later lines indented to match.
pub fn labelled(label: &str, label_width: usize, text: &str, width: usize) -> Vec<String> {
    let first = format!("{label:label_width$}");
    let rest = " ".repeat(label_width);
    let options = textwrap::Options::new(width.max(label_width + 20))
        .initial_indent(&first)
        .subsequent_indent(&rest);
    let options = options
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .break_words(false);
    textwrap::wrap(&crate::text::human::printable(text), options)
        .into_iter()
        .map(|line| line.into_owned())
        .collect()
}

//! Lays columns out in a given width, for the screen and for text alike.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::columns::{Column, Columns};
use crate::analysis::report::Row;

pub struct Layout {
    pub columns: Vec<(&'static Column, usize)>,
}

impl Layout {
    /// Drops the most dispensable columns until the rest fit; a last column of text takes what is left.
    pub fn fit(mut columns: Columns, width: usize) -> Self {
        let needed = |columns: &Columns, gap: usize| {
            columns
                .iter()
                .map(|column| usize::from(column.width) + gap)
                .sum::<usize>()
        };
        while needed(&columns, 1) > width {
            let Some((at, _)) = columns
                .iter()
                .enumerate()
                .filter(|(_, c)| c.dispensable > 0)
                .max_by_key(|(_, c)| c.dispensable)
            else {
                break;
            };
            columns.remove(at);
        }
        let ends_in_text = columns.last().is_some_and(|column| column.is_text());
        let gap = if needed(&columns, 2) + if ends_in_text { 12 } else { 0 } <= width {
            2
        } else {
            1
        };
        let spare = width.saturating_sub(needed(&columns, gap));
        let mut columns: Vec<_> = columns
            .into_iter()
            .map(|column| (column, usize::from(column.width) + gap))
            .collect();
        if let Some((_, width)) = columns.last_mut().filter(|_| ends_in_text) {
            *width += spare;
        }
        Self { columns }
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
            .map(|(column, width)| align(column, &cell(column), *width))
            .collect();
        line.trim_end().into()
    }
}

/// One cell, with the gap before it. Text is cut to fit; a number never is.
pub fn align(column: &Column, text: &str, width: usize) -> String {
    if !column.is_text() || column.key == "cpu" {
        return format!(" {text:>0$}", width - 1);
    }
    let gap = (width - usize::from(column.width)).min(2);
    let text = shorten(text, width - gap);
    format!(
        "{}{text}{}",
        " ".repeat(gap),
        " ".repeat((width - gap).saturating_sub(text.width()))
    )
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
    let (first, rest) = (format!("{label:label_width$}"), " ".repeat(label_width));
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

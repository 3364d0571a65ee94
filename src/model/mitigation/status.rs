//! Reads the kernel's status lines.
//!
//! A line is a run of phrases. Case and the marks `:`, `;` and `,` are ignored, since kernels and
//! lscpu disagree on them. From the left, the longest phrase that the table has for that file is
//! taken each time, so `IBPB on VMEXIT only` is never read as `IBPB`, nor `no safe RET` as
//! `safe RET`. A line with a word left over is unknown.

use super::table::{IDLE_PHRASES, TABLE};
use super::{Mitigation, Reach};
use crate::model::host::{Host, KptiState};

#[derive(Clone, Debug, PartialEq)]
pub struct Active {
    pub mitigation: Mitigation,
    pub reach: Reach,
    /// The file and its line.
    pub evidence: String,
    /// Another whose work this one shares, so that it is paid for there.
    pub covered_by: Option<Mitigation>,
}

/// What a host's status lines come to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Defences {
    /// In the table's order.
    pub active: Vec<Active>,
    /// The files whose lines were not understood.
    pub unknown: Vec<String>,
    /// A warning about eBPF has replaced the spectre_v2 line, though all of it still runs.
    pub spectre_v2_is_hidden: bool,
    /// The kernel has no status lines at all.
    pub is_silent: bool,
}

/// The first of each pair is left out where the second, which does the same and more, is active.
const PART_OF: [(Mitigation, Mitigation); 3] = [
    (Mitigation::VerwVm, Mitigation::Verw),
    (Mitigation::BhiLoopVm, Mitigation::BhiLoop),
    (Mitigation::IbpbVmExit, Mitigation::IbpbEntry),
];

/// The first of each pair stays listed, and is paid for as the second.
const COVERED_BY: [(Mitigation, Mitigation); 4] = [
    (Mitigation::Unret, Mitigation::SafeRet),
    (Mitigation::Its, Mitigation::CallDepth),
    (Mitigation::Vmscape, Mitigation::IbpbVmExit),
    (Mitigation::Vmscape, Mitigation::IbpbEntry),
];

impl Defences {
    pub fn of(host: &Host) -> Self {
        let mut defences = Self {
            is_silent: host.mitigations.is_empty(),
            ..Self::default()
        };
        if host.kpti == KptiState::On {
            defences.add(Mitigation::Kpti, Reach::All, &host.kpti_evidence);
        }
        // Its line comes first, as the best evidence of what retbleed's line repeats.
        let (first, rest): (Vec<_>, Vec<_>) = host
            .mitigations
            .iter()
            .partition(|(file, _)| *file == "spectre_v2");
        for (file, line) in first.into_iter().chain(rest) {
            defences.read_line(file, line);
        }
        defences.active.sort_by_key(|active| active.mitigation);
        defences.settle_overlaps();
        defences
    }

    fn read_line(&mut self, file: &str, line: &str) {
        let evidence = format!("{file}: {line}");
        let words: Vec<&str> = words_of(line).collect();
        let phrases = phrases_of(file);
        let mut rest = &words[..];
        while !rest.is_empty() {
            let lengths = phrases.iter().map(|(it, _)| words_matched(it, rest));
            let Some(longest @ 1..) = lengths.max() else {
                // What follows a strange word may be negated by it.
                return self.unknown.push(file.into());
            };
            for (phrase, meaning) in &phrases {
                if let Some((mitigation, reach)) = meaning
                    && words_matched(phrase, rest) == longest
                {
                    self.add(*mitigation, *reach, &evidence);
                }
            }
            rest = &rest[longest..];
        }
        self.spectre_v2_is_hidden |= file == "spectre_v2" && line.contains("nprivileged eBPF");
    }

    fn add(&mut self, mitigation: Mitigation, reach: Reach, evidence: &str) {
        if self.reach_of(mitigation) >= Some(reach) {
            return;
        }
        self.active.retain(|it| it.mitigation != mitigation);
        self.active.push(Active {
            mitigation,
            reach,
            evidence: evidence.into(),
            covered_by: None,
        });
    }

    fn settle_overlaps(&mut self) {
        for (part, whole) in PART_OF {
            if self.has(whole) {
                self.active.retain(|it| it.mitigation != part);
            }
        }
        for (covered, cover) in COVERED_BY {
            if self.has(cover)
                && let Some(active) = self.active.iter_mut().find(|it| it.mitigation == covered)
            {
                active.covered_by = Some(cover);
            }
        }
    }

    pub fn reach_of(&self, mitigation: Mitigation) -> Option<Reach> {
        let found = self.active.iter().find(|it| it.mitigation == mitigation);
        found.map(|active| active.reach)
    }

    pub fn has(&self, mitigation: Mitigation) -> bool {
        self.reach_of(mitigation).is_some()
    }

    /// Whether something may be running that is not in `active`.
    pub fn is_incomplete(&self) -> bool {
        self.is_silent || self.spectre_v2_is_hidden || !self.unknown.is_empty()
    }

    /// Those that every task pays here and not in `other`. What a hidden line may hold is left out.
    pub fn beyond(&self, other: &Self) -> Vec<Mitigation> {
        let mut extra = Vec::new();
        for active in &self.active {
            let may_be_hidden =
                other.spectre_v2_is_hidden && active.evidence.starts_with("spectre_v2");
            let is_there = other.active.iter().any(|theirs| {
                theirs.mitigation == active.mitigation && !theirs.reach.is_per_task()
            });
            if !active.reach.is_per_task() && !is_there && !may_be_hidden {
                extra.push(active.mitigation);
            }
        }
        extra
    }

    /// Those of `beyond` that a timing of kernel entries takes in.
    pub fn timed_beyond(&self, other: &Self) -> Vec<Mitigation> {
        let mut extra = self.beyond(other);
        extra.retain(|mitigation| mitigation.triggers().any(|trigger| trigger.is_timed()));
        extra
    }

    /// Whether this file's line names one of those.
    pub fn has_timed_beyond(&self, other: &Self, file: &str) -> bool {
        let extra = self.timed_beyond(other);
        self.active.iter().any(|active| {
            extra.contains(&active.mitigation) && active.evidence.split(':').next() == Some(file)
        })
    }
}

type Meaning = Option<(Mitigation, Reach)>;

fn phrases_of(file: &str) -> Vec<(&'static str, Meaning)> {
    let is_among = |files: &str| files == "*" || files.split(' ').any(|name| name == file);
    let mut phrases = Vec::new();
    for declaration in &TABLE {
        for &(files, phrase, reach) in declaration.signs {
            if is_among(files) {
                phrases.push((phrase, Some((declaration.mitigation, reach))));
            }
        }
    }
    for (files, idle) in IDLE_PHRASES {
        if is_among(files) {
            phrases.extend(idle.iter().map(|phrase| (*phrase, None)));
        }
    }
    phrases
}

fn words_of(text: &str) -> impl Iterator<Item = &str> {
    text.split([' ', ':', ';', ','])
        .filter(|word| !word.is_empty())
}

/// The phrase's length in words if `words` start with it, or else 0.
fn words_matched(phrase: &str, words: &[&str]) -> usize {
    let mut length = 0;
    for wanted in words_of(phrase) {
        match words.get(length) {
            Some(word) if word.eq_ignore_ascii_case(wanted) => length += 1,
            _ => return 0,
        }
    }
    length
}

//! Numbers and outside text as people read them.

use std::borrow::Cow;
use std::fmt::Write;
use std::time::{Duration, UNIX_EPOCH};

/// A count or rate in at most four characters: `96`, `1.1k`, `210k`, `1.2M`.
pub fn count(value: f64) -> String {
    let (scaled, suffix) = match value.abs() {
        v if v >= 999.5e6 => (value / 1e9, "G"),
        v if v >= 999.5e3 => (value / 1e6, "M"),
        v if v >= 999.5 => (value / 1e3, "k"),
        v if v > 0.0 && v < 0.95 => return format!("{:.1}", value.max(0.1)),
        _ => return format!("{value:.0}"),
    };
    let decimals = usize::from(scaled.abs() < 9.95);
    format!("{scaled:.decimals$}{suffix}")
}

/// A percentage without its sign. A small share never rounds to zero, nor a large one to 100.
pub fn percent(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        v if v < 0.005 => "<.01".into(),
        v if v < 0.095 => format!("{value:.2}"),
        v if v < 9.95 || (99.5..99.95).contains(&v) => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

/// A part of a whole in whole percent. Only the whole is 100, and only nothing is 0.
pub fn share(pct: f64) -> String {
    match pct {
        pct if pct > 0.0 && pct < 0.5 => "<1".into(),
        pct if (99.5..99.95).contains(&pct) => "99".into(),
        _ => format!("{pct:.0}"),
    }
}

pub fn bytes(value: f64) -> String {
    let mut scaled = value;
    for unit in ["B", "KiB", "MiB", "GiB"] {
        if scaled < 1023.5 {
            let decimals = usize::from(scaled < 9.95 && (scaled - scaled.round()).abs() >= 0.05);
            return format!("{scaled:.decimals$} {unit}");
        }
        scaled /= 1024.0;
    }
    format!("{scaled:.1} TiB")
}

pub fn nanos(value: f64) -> String {
    match value.abs() {
        v if v < 9.95 => format!("{value:.1} ns"),
        v if v < 9_999.5 => format!("{value:.0} ns"),
        v if v < 1e6 => format!("{:.1} us", value / 1e3),
        _ => format!("{:.1} ms", value / 1e6),
    }
}

pub fn seconds(value: f64) -> String {
    match value {
        v if v < 0.9995 => format!("{:.0} ms", v * 1e3),
        v if v < 9.95 && (v - v.round()).abs() >= 0.05 => format!("{v:.1} s"),
        v if v < 119.5 => format!("{v:.0} s"),
        v if v < 7_170.0 => format!("{:.0} min", v / 60.0),
        v => format!("{:.0} h", v / 3600.0),
    }
}

/// RFC 3339 in UTC, with milliseconds.
pub fn timestamp(unix_ms: u64) -> String {
    const LAST_MS_OF_YEAR_9999: u64 = 253_402_300_799_999;
    let time = UNIX_EPOCH + Duration::from_millis(unix_ms.min(LAST_MS_OF_YEAR_9999));
    humantime::format_rfc3339_millis(time).to_string()
}

/// `HH:MM:SS` at the given offset from UTC.
pub fn clock(unix_ms: u64, utc_offset_s: i64) -> String {
    let second = ((unix_ms / 1000) as i64)
        .saturating_add(utc_offset_s)
        .rem_euclid(86_400);
    format!(
        "{:02}:{:02}:{:02}",
        second / 3600,
        second / 60 % 60,
        second % 60
    )
}

/// Sorted CPU numbers in the kernel's list form: `0-3,8`.
pub fn cpu_list(cpus: &[u32]) -> String {
    let runs = cpus
        .chunk_by(|a, b| a.checked_add(1) == Some(*b))
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    runs.collect::<Vec<_>>().join(",")
}

/// Spells out whatever a terminal would obey instead of showing.
pub fn printable(text: &str) -> Cow<'_, str> {
    fn is_unsafe(c: char) -> bool {
        c.is_control()
            || matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    }
    if !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::new();
    for c in text.chars() {
        match c {
            '\n' => safe.push_str("\\n"),
            c if is_unsafe(c) && c.is_ascii() => drop(write!(safe, "\\x{:02x}", c as u32)),
            c if is_unsafe(c) => safe.extend(c.escape_unicode()),
            c => safe.push(c),
        }
    }
    Cow::Owned(safe)
}

/// Bytes from the kernel as text. Invalid UTF-8 is spelled out, so different names stay different.
pub fn text_from_bytes(raw: &[u8]) -> String {
    let mut text = String::with_capacity(raw.len());
    for chunk in raw.utf8_chunks() {
        text.push_str(chunk.valid());
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_fit_four_characters_across_each_boundary() {
        let shown = [
            0.0, 0.04, 96.0, 999.4, 999.6, 9_949.0, 9_951.0, 999_600.0, 1.2e6,
        ]
        .map(count);
        assert_eq!(
            shown,
            [
                "0", "0.1", "96", "999", "1.0k", "9.9k", "10k", "1.0M", "1.2M"
            ]
        );
    }

    #[test]
    fn a_small_share_is_not_shown_as_zero() {
        assert_eq!(
            [0.0, 0.001, 0.04, 5.12, 81.4, 99.6].map(percent),
            ["0", "<.01", "0.04", "5.1", "81", "99.6"]
        );
        assert_eq!([0.2, 99.6, 100.0].map(share), ["<1", "99", "100"]);
    }

    #[test]
    fn outside_text_cannot_drive_a_terminal() {
        assert_eq!(
            printable("a\x1b[2J\n\u{9b}\u{202e}é"),
            "a\\x1b[2J\\n\\u{9b}\\u{202e}é"
        );
        assert_eq!(text_from_bytes(b"a\xff\xc3"), "a\\xff\\xc3");
    }

    #[test]
    fn cpu_lists_and_times() {
        assert_eq!(cpu_list(&[0, 1, 2, 3, 8, 10, 11]), "0-3,8,10-11");
        assert_eq!(timestamp(u64::MAX), "9999-12-31T23:59:59.999Z");
        assert_eq!(clock(1000, -3600), "23:00:01");
    }
}

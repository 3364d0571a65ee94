//! Values as people type them. An ambiguous spelling is refused by name.

use std::time::Duration;

type Parsed<T> = Result<T, String>;

/// More than any kernel's `NR_CPUS`; it bounds what a typed range can allocate.
const MAX_CPU: u32 = 65_535;

/// Splits `1,200.5 MB` into 1200.5 and `MB`.
fn number_and_unit(text: &str) -> Parsed<(f64, &str)> {
    // Our own screen puts these marks before a figure that is sampled, or a lower bound.
    let text = text.trim().trim_start_matches(['~', '>']).trim_start();
    if text.starts_with('-') {
        return Err("it can't be negative".into());
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    let bytes = text.as_bytes();
    let is_digit = |at: usize| bytes.get(at).is_some_and(u8::is_ascii_digit);
    let belongs = |at: usize| match bytes[at] {
        b'0'..=b'9' | b'.' | b',' | b'_' => true,
        b' ' | b'\'' => is_digit(at + 1),
        b'e' | b'E' => {
            at > 0 && (is_digit(at + 1) || matches!(bytes.get(at + 1), Some(b'+' | b'-')))
        }
        b'+' | b'-' => at > 0 && bytes[at - 1].eq_ignore_ascii_case(&b'e'),
        _ => false,
    };
    let (digits, unit) = text.split_at(
        (0..bytes.len())
            .find(|&at| !belongs(at))
            .unwrap_or(bytes.len()),
    );
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let separators = [',', ' ', '\''];
    let mut groups = whole.split(separators);
    let first = groups.next().unwrap_or_default();
    let in_thousands =
        (1..=3).contains(&first.len()) && !first.starts_with('0') && groups.all(|g| g.len() == 3);
    if fraction.contains(separators) || (whole.contains(separators) && !in_thousands) {
        return Err(format!(
            "'{digits}' is ambiguous: use a point for decimals and commas for thousands only"
        ));
    }
    match digits.replace([',', '_', ' ', '\''], "").parse::<f64>() {
        Ok(number) if number.is_finite() => Ok((number, unit.trim())),
        _ => Err("it is not a number".into()),
    }
}

/// Much of the world writes fifty thousand as `50.000`. A program that prints `512.345` means a
/// fraction, and has no reason to end it in a zero.
fn refuse_thousands_point(text: &str) -> Parsed<()> {
    let bare = text.trim().trim_end_matches("/s");
    let Some((whole, fraction)) = bare.split_once('.') else {
        return Ok(());
    };
    let is_group = fraction.len() == 3 && fraction.bytes().all(|byte| byte.is_ascii_digit());
    let whole_number = whole.trim_start_matches(['~', '>', '+']).parse();
    match whole_number {
        Ok(1..=999_u32) if is_group && fraction.ends_with('0') => Err(format!(
            "'{bare}' is ambiguous: write {whole}{fraction} for thousands, or drop the last zero"
        )),
        _ => Ok(()),
    }
}

/// Events per second: `50k`, `1.2M`, `75,000`, `2e5/s`.
pub fn rate(text: &str) -> Parsed<f64> {
    refuse_thousands_point(text)?;
    scaled_rate(text)
}

fn scaled_rate(text: &str) -> Parsed<f64> {
    let (number, unit) = number_and_unit(text)?;
    let unit = ["/sec", "/s"]
        .iter()
        .find_map(|per| unit.strip_suffix(per))
        .unwrap_or(unit);
    let scale = match unit.trim() {
        "" => 1.0,
        "k" | "K" => 1e3,
        "M" => 1e6,
        "G" => 1e9,
        "m" => return Err("'m' is ambiguous: write M for million".into()),
        other => {
            return Err(format!(
                "'{other}' is no unit of rate: write it like 50k or 1.2M"
            ));
        }
    };
    match number * scale {
        per_s if per_s <= 1e12 => Ok(per_s),
        _ => Err("it is too large".into()),
    }
}

/// Bytes. `MB` is decimal; `MiB` and a bare `M` are binary, as in dd.
pub fn size(text: &str) -> Parsed<u64> {
    refuse_thousands_point(text)?;
    let (number, unit) = number_and_unit(text)?;
    let lower = unit.to_ascii_lowercase();
    let power = |letter: &str| {
        ["k", "m", "g", "t"]
            .iter()
            .zip(1..)
            .find(|(l, _)| **l == letter)
            .map(|(_, p)| p)
    };
    let scale = match (lower.as_str(), lower.split_at_checked(1)) {
        ("" | "b" | "byte" | "bytes", _) => Some(1.0),
        (_, Some((letter, "" | "i" | "ib"))) => power(letter).map(|p| 1024f64.powi(p)),
        (_, Some((letter, "b"))) => power(letter).map(|p| 1000f64.powi(p)),
        _ => None,
    };
    let scale =
        scale.ok_or_else(|| format!("'{unit}' is no unit of size: write it like 100MB or 2GiB"))?;
    match number * scale {
        bytes if bytes > 0.0 && bytes < 1.0 => {
            Err("it is less than a byte: add a unit, like 0.5MB".into())
        }
        bytes if bytes <= 1e15 => Ok(bytes.round() as u64),
        _ => Err("it is too large".into()),
    }
}

/// A time above zero; a bare number is seconds: `0.5`, `500ms`, `5min`, `1h30m`.
pub fn duration(text: &str) -> Parsed<Duration> {
    const TEN_YEARS_S: f64 = 3.2e8;
    let (number, unit) = number_and_unit(text)?;
    if unit
        .split(|c: char| !c.is_alphabetic())
        .any(|word| word == "M")
    {
        return Err("'M' is ambiguous: write min for minutes".into());
    }
    let spelled = match unit {
        "" => "1s".to_owned(),
        _ if unit.contains(|c: char| c.is_ascii_digit()) => text.trim().to_lowercase(),
        _ => format!("1{}", unit.to_lowercase()),
    };
    let parsed = humantime::parse_duration(&spelled)
        .map_err(|_| format!("'{unit}' is no unit of time: write it like 0.5, 500ms or 5min"))?;
    let times = if unit.contains(|c: char| c.is_ascii_digit()) {
        1.0
    } else {
        number
    };
    match parsed.as_secs_f64() * times {
        seconds if seconds < 1e-6 => Err("it must be more than zero".into()),
        seconds if seconds > TEN_YEARS_S => Err("it is too long".into()),
        seconds => Ok(Duration::from_secs_f64(seconds)),
    }
}

/// A percentage above 0 and up to 100, with or without its sign.
pub fn percent(text: &str) -> Parsed<f64> {
    match number_and_unit(text)? {
        (pct, "" | "%") if pct > 0.0 && pct <= 100.0 => Ok(pct),
        (_, "" | "%") => Err("it must be above 0% and at most 100%".into()),
        (_, unit) => Err(format!(
            "'{unit}' is no percentage: write it like 1% or 0.5"
        )),
    }
}

/// A whole number above zero: `10`, `1,000`, `2k`.
pub fn whole_count(text: &str) -> Parsed<u64> {
    match rate(text)? {
        count if count >= 1.0 && count.fract() == 0.0 => Ok(count as u64),
        _ => Err("it must be a whole number above zero".into()),
    }
}

/// A CPU list in the kernel's form, `0-3,8`, sorted and without repeats.
pub fn cpu_list(text: &str) -> Parsed<Vec<u32>> {
    let cpu = |word: &str| match word.trim().parse::<u32>() {
        Ok(cpu) if cpu <= MAX_CPU => Ok(cpu),
        _ => Err(format!(
            "'{}' is no CPU number: write a list like 0-3,8",
            word.trim()
        )),
    };
    let mut cpus = std::collections::BTreeSet::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let first = cpu(first)?;
        let last = cpu(last)?;
        if first > last {
            return Err(format!("the range '{}' runs backwards", part.trim()));
        }
        cpus.extend(first..=last);
    }
    Ok(cpus.into_iter().collect())
}

pub fn pid(text: &str) -> Parsed<u32> {
    match text.trim().parse::<i32>() {
        Ok(pid) if pid > 0 => Ok(pid as u32),
        _ => Err("a pid is a whole number above zero".into()),
    }
}

/// Pids and names parted by commas. Pids may be parted by spaces too, as `pidof` prints them.
pub fn pids_and_names(text: &str) -> Parsed<(Vec<u32>, Vec<String>)> {
    let mut pids = Vec::new();
    let mut names = Vec::new();
    for part in text.split(',') {
        if part.contains(char::is_alphabetic) {
            names.push(part.trim().to_owned());
        } else {
            for word in part.split_whitespace() {
                pids.push(pid(word)?);
            }
        }
    }
    if pids.is_empty() && names.is_empty() {
        return Err("no pid or name was given".into());
    }
    Ok((pids, names))
}

/// Two rates above zero, `BEFORE,AFTER`. Thousands commas are read where only one split is possible.
pub fn rate_pair(text: &str) -> Parsed<(f64, f64)> {
    let zero_padded = |half: &str| matches!(half.as_bytes(), [b'0', b'0'..=b'9', ..]);
    let readings: Vec<(f64, f64)> = text
        .match_indices(',')
        .map(|(at, _)| (&text[..at], &text[at + 1..]))
        .filter(|(_, after)| !zero_padded(after))
        // Only their ratio counts, and that is the same however a point in both is read.
        .filter_map(|(before, after)| Some((scaled_rate(before).ok()?, scaled_rate(after).ok()?)))
        .collect();
    match readings[..] {
        [(before, after)] if before > 0.0 && after > 0.0 => Ok((before, after)),
        [_, _, ..] => Err("its commas are ambiguous: write it like 31353,22795".into()),
        _ => Err("it takes two figures above zero, like 31k,23k".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::seeded;
    use proptest::prelude::*;

    #[test]
    fn rates_in_each_ordinary_spelling() {
        for text in [
            "75000", "75,000", "75k", "75K", " 75 k ", "0.075M", "7.5e4", "75_000", "75 000",
            "75k/s", "+75000", "~75k", ">75k", "75.000k",
        ] {
            assert_eq!(rate(text), Ok(75_000.0), "{text}");
        }
    }

    #[test]
    fn ambiguous_spellings_are_refused_by_name() {
        for text in [
            "1,5", "0,500", "1.200,5", "12,34k", "5m", "50.000", "1.500/s",
        ] {
            assert!(
                rate(text).is_err_and(|why| why.contains("ambiguous")),
                "{text}"
            );
        }
        assert!(duration("5M").is_err_and(|why| why.contains("ambiguous")));
        for text in ["", "-1", "nan", "inf", "1e999", "k", "1.2.3", "5 apples"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_times_and_percentages() {
        let sizes =
            ["100MB", "100 mb", "100MiB", "100M", "1.5k", "512"].map(|text| size(text).unwrap());
        assert_eq!(
            sizes,
            [100_000_000, 100_000_000, 100 << 20, 100 << 20, 1536, 512]
        );
        let times = ["0.5", ".5s", "500ms", "2 min", "1h30m", "1.5H"]
            .map(|text| duration(text).unwrap().as_millis());
        assert_eq!(times, [500, 500, 500, 120_000, 5_400_000, 5_400_000]);
        assert!(duration("0").is_err());
        assert_eq!(
            [percent("1%"), percent("0.5"), percent("2 %")],
            [Ok(1.0), Ok(0.5), Ok(2.0)]
        );
        assert!(percent("0").is_err() && percent("101").is_err());
    }

    #[test]
    fn lists_and_pairs() {
        assert_eq!(cpu_list("8, 0-3,2"), Ok(vec![0, 1, 2, 3, 8]));
        for text in ["", "3-1", "0-", "a", "0-4000000000"] {
            assert!(cpu_list(text).is_err(), "{text}");
        }
        assert_eq!(
            pids_and_names("1,Web Content,2 3"),
            Ok((vec![1, 2, 3], vec!["Web Content".into()]))
        );
        assert_eq!(rate_pair("31k,23k"), Ok((31e3, 23e3)));
        assert_eq!(rate_pair("31,353,22,795"), Ok((31_353.0, 22_795.0)));
        assert!(rate_pair("1,200,300").is_err_and(|why| why.contains("ambiguous")));
        assert!(rate_pair("75,000").is_err());
    }

    proptest! {
        #![proptest_config(seeded(2000))]
        #[test]
        fn any_text_is_read_or_refused(text in "[-+0-9.,eEkMGiBmsh%/ é]{0,12}|\\PC{0,8}") {
            prop_assert!(rate(&text).ok().is_none_or(|per_s| per_s.is_finite() && per_s >= 0.0));
            prop_assert!(duration(&text).ok().is_none_or(|time| !time.is_zero()));
            let _ = (size(&text), percent(&text), cpu_list(&text), rate_pair(&text), pids_and_names(&text));
        }
    }
}

//! Names for kernel addresses.

use std::io::BufRead;

/// A name for each of `addresses`, which are in order. The list gives no sizes and its modules are
/// in no order, so each address takes the nearest symbol below it.
pub fn name_all(list: impl BufRead, addresses: &[u64]) -> Vec<Option<String>> {
    // For each address, the highest symbol between the address before and it.
    let mut nearest: Vec<Option<(u64, String)>> = vec![None; addresses.len()];
    for line in list.lines().map_while(Result::ok) {
        let mut fields = line.split_ascii_whitespace();
        let (Some(start), Some("t" | "T" | "w" | "W"), Some(name)) =
            (fields.next(), fields.next(), fields.next())
        else {
            continue;
        };
        // A reader without privilege sees every address as 0.
        let Ok(start @ 1..) = u64::from_str_radix(start, 16) else {
            continue;
        };
        let above = addresses.partition_point(|address| *address < start);
        if let Some(slot) = nearest.get_mut(above)
            && slot.as_ref().is_none_or(|(known, _)| *known < start)
        {
            *slot = Some((start, name.into()));
        }
    }
    let mut names = Vec::new();
    let mut last = None;
    for found in nearest {
        last = found.map(|(_, name)| name).or(last);
        names.push(last.clone());
    }
    names
}

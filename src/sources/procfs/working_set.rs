//! A process's working set: clear its pages' referenced bits, wait, and count those set again.
//! Both steps walk its page tables under its memory lock, and clearing misleads page reclaim for a
//! while, so this runs only when asked.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::pid_files::{self, Stat};
use crate::model::sample::WorkingSet;

pub fn measure(pid: u32, time: Duration) -> Result<WorkingSet> {
    if Stat::of_process(pid).is_some_and(|stat| stat.kernel_thread) {
        bail!("pid {pid} is a kernel thread, which has no memory of its own");
    }
    let measured = clear_and_count(pid, time).map_err(|error| explain(pid, &error))?;
    if measured == WorkingSet::default() {
        bail!("pid {pid} ended while it was being measured");
    }
    Ok(measured)
}

fn clear_and_count(pid: u32, time: Duration) -> io::Result<WorkingSet> {
    // A process that can't be measured must not be disturbed.
    let folder = folder_with_memory(pid);
    fs::File::open(format!("{folder}/smaps"))?;
    let mut clear_refs = fs::OpenOptions::new()
        .write(true)
        .open(format!("{folder}/clear_refs"))?;
    clear_refs.write_all(b"1")?;
    std::thread::sleep(time);
    let smaps = fs::File::open(format!("{}/smaps", folder_with_memory(pid)))?;
    parse_smaps(BufReader::new(smaps), None)
}

/// A main thread that has ended shows no memory, though the other threads still use it.
fn folder_with_memory(pid: u32) -> String {
    for tid in pid_files::tids(pid) {
        let folder = format!("/proc/{pid}/task/{tid}");
        let sizes = fs::read_to_string(format!("{folder}/statm"));
        if sizes.is_ok_and(|sizes| !sizes.starts_with("0 ")) {
            return folder;
        }
    }
    format!("/proc/{pid}")
}

fn explain(pid: u32, error: &io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::PermissionDenied if nix::unistd::geteuid().is_root() => anyhow!(
            "even root may not read pid {pid}'s memory map here; it takes CAP_SYS_PTRACE, and a \
             security module may refuse it"
        ),
        io::ErrorKind::PermissionDenied => {
            anyhow!("pid {pid} belongs to another user; run with sudo")
        }
        _ if !pid_files::is_running(pid) => anyhow!("pid {pid} is not running"),
        _ => anyhow!("can't measure pid {pid}: {error}"),
    }
}

/// The resident and huge bytes of this process's mapping at `address`.
pub fn of_own_mapping(address: usize) -> io::Result<WorkingSet> {
    parse_smaps(
        BufReader::new(fs::File::open("/proc/self/smaps")?),
        Some(address),
    )
}

fn parse_smaps(smaps: impl BufRead, only_at: Option<usize>) -> io::Result<WorkingSet> {
    let mut set = WorkingSet::default();
    let mut is_text = false;
    let mut is_wanted = false;
    for line in smaps.split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split_ascii_whitespace();
        let (Some(key), Some(value)) = (words.next(), words.next()) else {
            continue;
        };
        if let Some((start, end)) = key.split_once('-') {
            let address = |hex| usize::from_str_radix(hex, 16).unwrap_or(0);
            is_text = value.contains('x');
            is_wanted =
                only_at.is_none_or(|wanted| (address(start)..address(end)).contains(&wanted));
        }
        let Some(bytes) = value
            .parse::<u64>()
            .ok()
            .filter(|_| is_wanted)
            .map(|kib| kib.saturating_mul(1024))
        else {
            continue;
        };
        let (resident, huge) = if is_text {
            (&mut set.text_bytes, &mut set.text_huge_bytes)
        } else {
            (&mut set.data_bytes, &mut set.data_huge_bytes)
        };
        let sums = match key {
            "Referenced:" => vec![&mut set.referenced_bytes],
            "Rss:" => vec![resident],
            "AnonHugePages:" | "ShmemPmdMapped:" | "FilePmdMapped:" => vec![huge],
            // hugetlbfs pages are left out of Rss, and of Referenced.
            "Private_Hugetlb:" | "Shared_Hugetlb:" => vec![resident, huge, &mut set.hugetlb_bytes],
            _ => continue,
        };
        for sum in sums {
            *sum = sum.saturating_add(bytes);
        }
    }
    Ok(set)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_and_data_are_told_apart() {
        let smaps = b"1000-2000 r-xp 0 0:0 0 /bin/\xff\nRss: 8 kB\nReferenced: 4 kB\n\
                      4000-9000 rw-p 0 0:0 0\nRss: 4096 kB\nReferenced: 2048 kB\nAnonHugePages: 2048 kB\nVmFlags: rd wr\n";
        let set = parse_smaps(&smaps[..], None).unwrap();
        assert_eq!(
            (
                set.referenced_bytes,
                set.data_huge_pct(),
                set.text_huge_pct()
            ),
            (2052 << 10, Some(50.0), Some(0.0))
        );
        let hugetlb = b"0-9 rw-s 0 0:0 0\nRss: 0 kB\nShared_Hugetlb: 4096 kB\n";
        assert_eq!(
            parse_smaps(&hugetlb[..], None).unwrap().hugetlb_bytes,
            4 << 20
        );
        assert_eq!(parse_smaps(&smaps[..], Some(0x1800)).unwrap().data_bytes, 0);
    }
}

//! A folder that stands for `/`.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

const LARGEST_FILE_BYTES: u64 = 32 << 20;
/// An archive of `var/tmp/sosreport-...` has its host this many folders down.
const DEEPEST_HOST: usize = 3;
const SIGNS_OF_A_HOST: [&str; 7] = [
    "proc/cpuinfo",
    "proc/version",
    "proc/sys/kernel/osrelease",
    "sys/devices/system/cpu",
    "sys/kernel/debug/x86",
    "sos_commands/kernel",
    "uname",
];

#[derive(Clone)]
pub struct Root(PathBuf);

impl Root {
    pub fn live() -> Self {
        Self::at(Path::new("/"))
    }

    pub fn at(folder: &Path) -> Self {
        Self(folder.to_owned())
    }

    /// The captured host in a folder, or in the one subfolder that an archive unpacks to.
    pub fn captured(folder: &Path) -> Result<Self> {
        let name = folder.display();
        ensure!(
            !folder.is_file(),
            "{name} is a file, and --root takes a folder; if it is an archive, unpack it first: tar xf {name}"
        );
        fs::read_dir(folder).with_context(|| format!("can't read the folder {name}"))?;
        let mut root = Self::at(folder);
        for _ in 0..=DEEPEST_HOST {
            if root.holds_host() {
                return Ok(root);
            }
            let mut below: Vec<Self> = root
                .list("")
                .iter()
                .map(|it| Self(root.0.join(it)))
                .collect();
            below.retain(|it| it.0.is_dir());
            if below.iter().any(Self::holds_host) {
                below.retain(Self::holds_host);
            }
            match &below[..] {
                [only] => root = only.clone(),
                [first, ..] if first.holds_host() => bail!(
                    "{name} holds {} hosts; name one, such as {}",
                    below.len(),
                    first.0.display()
                ),
                _ => break,
            }
        }
        bail!(
            "{name} holds no host: it has no proc/cpuinfo, and nothing under sys/devices/system/cpu"
        )
    }

    fn holds_host(&self) -> bool {
        SIGNS_OF_A_HOST
            .iter()
            .any(|path| self.0.join(path).exists())
    }

    pub fn is_live(&self) -> bool {
        self.0 == Path::new("/")
    }

    /// A file's text with Unix line ends, or `None` if it can't be read.
    pub fn read(&self, path: &str) -> Option<String> {
        let path = self.0.join(path);
        // Opening a pipe would wait for ever.
        fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
        let mut bytes = Vec::new();
        fs::File::open(path)
            .ok()?
            .take(LARGEST_FILE_BYTES)
            .read_to_end(&mut bytes)
            .ok()?;
        Some(
            String::from_utf8_lossy(&bytes)
                .trim_start_matches('\u{feff}')
                .replace("\r\n", "\n")
                .replace('\r', "\n"),
        )
    }

    /// A file's first line, unless it is blank.
    pub fn line(&self, path: &str) -> Option<String> {
        let text = self.read(path)?;
        let line = text
            .lines()
            .next()?
            .trim_matches(|c: char| c.is_whitespace() || c == '\0');
        (!line.is_empty()).then(|| line.to_owned())
    }

    /// The names in a folder, sorted.
    pub fn list(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.join(path))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<String> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort();
        names
    }

    /// The kernel's messages, or the copy of them that a captured host holds.
    pub fn kernel_log(&self) -> Option<String> {
        let live = self
            .is_live()
            .then(|| crate::sys::process::kernel_log().ok());
        // A saved log on a live host may be from another boot.
        live.unwrap_or_else(|| {
            ["sos_commands/kernel/dmesg", "var/log/dmesg", "dmesg"]
                .iter()
                .find_map(|path| self.read(path))
        })
    }
}

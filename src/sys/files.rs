//! Writing files without following a symlink that someone else could have planted.
//! A path is walked one directory at a time, so nothing can be swapped between a check and its use.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Component, Path};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, openat, readlinkat, renameat};
use nix::sys::stat::{FileStat, Mode, SFlag, fstat, fstatat, mkdirat};
use nix::unistd::{Gid, Uid, UnlinkatFlags, fchown, fchownat, geteuid, unlinkat};

/// Whom new files and folders are given to: the person behind `sudo`.
pub type Owner = Option<(Uid, Gid)>;

const FILE_MODE: Mode = Mode::from_bits_truncate(0o644);
const WALK: OFlag = OFlag::O_PATH
    .union(OFlag::O_DIRECTORY)
    .union(OFlag::O_NOFOLLOW)
    .union(OFlag::O_CLOEXEC);
const CREATE: OFlag = OFlag::O_WRONLY
    .union(OFlag::O_CREAT)
    .union(OFlag::O_EXCL)
    .union(OFlag::O_CLOEXEC);

fn kind(stat: &FileStat) -> SFlag {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT
}

fn refusal(name: &OsStr) -> io::Error {
    io::Error::other(format!(
        "{} is a symlink, which kptitop does not write through; give the real path",
        name.display()
    ))
}

/// A link is safe to follow if only we or root could have put it there.
fn is_trusted(link: &FileStat, folder: impl AsFd) -> io::Result<bool> {
    let is_ours = |stat: &FileStat| stat.st_uid == 0 || stat.st_uid == geteuid().as_raw();
    let folder = fstat(folder)?;
    let others_can_write = folder.st_mode & 0o022 != 0;
    let sticky = folder.st_mode & 0o1000 != 0;
    Ok(is_ours(link) && is_ours(&folder) && (!others_can_write || sticky))
}

fn open_folder(
    mut folder: OwnedFd,
    path: &Path,
    create: Option<Owner>,
    links_left: u32,
) -> io::Result<OwnedFd> {
    for part in path.components().filter(|part| *part != Component::CurDir) {
        let name = part.as_os_str();
        folder = match (fstatat(&folder, name, AtFlags::AT_SYMLINK_NOFOLLOW), create) {
            (Ok(stat), _) if kind(&stat) == SFlag::S_IFLNK => {
                if links_left == 0 || (geteuid().is_root() && !is_trusted(&stat, &folder)?) {
                    return Err(refusal(name));
                }
                let target = readlinkat(&folder, name)?;
                open_folder(folder, Path::new(&target), None, links_left - 1)?
            }
            (Err(Errno::ENOENT), Some(owner)) => {
                mkdirat(&folder, name, Mode::from_bits_truncate(0o755))?;
                let made = openat(&folder, name, WALK, Mode::empty())?;
                if let Some((uid, gid)) = owner {
                    fchownat(&made, "", Some(uid), Some(gid), AtFlags::AT_EMPTY_PATH)?;
                }
                made
            }
            _ => openat(&folder, name, WALK, Mode::empty())?,
        };
    }
    Ok(folder)
}

/// A file name in a folder that is held open.
pub struct Target {
    folder: OwnedFd,
    name: OsString,
}

impl Target {
    /// With `create_folders`, missing folders are made and given to that owner.
    pub fn open(path: &Path, create_folders: Option<Owner>) -> io::Result<Self> {
        let name = path.file_name().ok_or(Errno::EISDIR)?.to_owned();
        let start = openat(
            AT_FDCWD,
            if path.is_absolute() { "/" } else { "." },
            WALK,
            Mode::empty(),
        )?;
        let folder = open_folder(
            start,
            path.parent().unwrap_or(Path::new("")),
            create_folders,
            8,
        )?;
        Ok(Self { folder, name })
    }

    /// Opens what is there if it is a device or a pipe, such as /dev/stdout, which must not be replaced.
    fn stream(&self) -> io::Result<Option<File>> {
        let name = self.name.as_os_str();
        let Ok(mut stat) = fstatat(&self.folder, name, AtFlags::AT_SYMLINK_NOFOLLOW) else {
            return Ok(None);
        };
        let mut flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC | OFlag::O_NOCTTY | OFlag::O_APPEND;
        if kind(&stat) == SFlag::S_IFLNK {
            let target = readlinkat(&self.folder, name)?;
            let names_a_descriptor = target.as_encoded_bytes().starts_with(b"/proc/self/fd/")
                || nix::sys::statfs::fstatfs(&self.folder)?.filesystem_type()
                    == nix::sys::statfs::PROC_SUPER_MAGIC;
            if !names_a_descriptor || !is_trusted(&stat, &self.folder)? {
                return Err(refusal(name));
            }
            stat.st_mode = SFlag::S_IFIFO.bits();
        } else {
            flags |= OFlag::O_NOFOLLOW;
        }
        match kind(&stat) {
            SFlag::S_IFREG => Ok(None),
            SFlag::S_IFCHR | SFlag::S_IFIFO => Ok(Some(
                openat(&self.folder, name, flags, Mode::empty())?.into(),
            )),
            SFlag::S_IFDIR => Err(Errno::EISDIR.into()),
            _ => Err(io::Error::other("it is not a regular file")),
        }
    }

    /// Fails now for what would make `replace` fail later.
    pub fn check_writable(&self) -> io::Result<()> {
        if self.stream()?.is_none() {
            nix::unistd::faccessat(
                &self.folder,
                ".",
                nix::unistd::AccessFlags::W_OK,
                AtFlags::empty(),
            )?;
        }
        Ok(())
    }

    /// A new, empty file. An old one is unlinked and not truncated, as it may be a planted hard link.
    pub fn create(&self, overwrite: bool) -> io::Result<File> {
        if let Some(stream) = self.stream()? {
            return Ok(stream);
        }
        if overwrite {
            match unlinkat(
                &self.folder,
                self.name.as_os_str(),
                UnlinkatFlags::NoRemoveDir,
            ) {
                Ok(()) | Err(Errno::ENOENT) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(openat(&self.folder, self.name.as_os_str(), CREATE, FILE_MODE)?.into())
    }

    /// Replaces the file in one step, so that a crash or a full disk leaves the old one whole.
    pub fn replace(&self, contents: &[u8], owner: Owner) -> io::Result<()> {
        if let Some(mut stream) = self.stream()? {
            return stream.write_all(contents);
        }
        let draft_name = format!(".kptitop-{:016x}", fastrand::u64(..));
        let mut draft = File::from(openat(
            &self.folder,
            draft_name.as_str(),
            CREATE,
            FILE_MODE,
        )?);
        let finish = |draft: &mut File| {
            if let Some((uid, gid)) = owner {
                fchown(&*draft, Some(uid), Some(gid))?;
            }
            draft.write_all(contents)?;
            draft.sync_all()?;
            Ok(renameat(
                &self.folder,
                draft_name.as_str(),
                &self.folder,
                self.name.as_os_str(),
            )?)
        };
        finish(&mut draft).inspect_err(|_| {
            let _ = unlinkat(
                &self.folder,
                draft_name.as_str(),
                UnlinkatFlags::NoRemoveDir,
            );
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;
    use std::os::unix::fs::symlink;

    #[test]
    fn neither_a_symlink_nor_a_hard_link_is_written_through() {
        let folder = tempfile::tempdir().unwrap();
        let [victim, soft, hard] = ["victim", "soft", "hard"].map(|name| folder.path().join(name));
        fs::write(&victim, "kept").unwrap();
        symlink(&victim, &soft).unwrap();
        fs::hard_link(&victim, &hard).unwrap();
        let soft = Target::open(&soft, None).unwrap();
        assert!(soft.create(true).is_err() && soft.replace(b"new", None).is_err());
        Target::open(&hard, None)
            .unwrap()
            .create(true)
            .unwrap()
            .write_all(b"new")
            .unwrap();
        assert_eq!(fs::read_to_string(victim).unwrap(), "kept");
    }

    #[test]
    fn folders_are_made_and_a_file_is_kept_unless_told() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a/b/file");
        let target = Target::open(&path, Some(None)).unwrap();
        target.replace(b"first", None).unwrap();
        assert_eq!(
            target.create(false).unwrap_err().kind(),
            io::ErrorKind::AlreadyExists
        );
        assert_eq!(fs::read_to_string(path).unwrap(), "first");
    }
}

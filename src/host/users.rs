//! Accounts from /etc/passwd. A static binary can't ask the name service.

use std::path::PathBuf;

pub struct User {
    pub name: String,
    pub home: PathBuf,
}

pub fn find(uid: u32) -> Option<User> {
    let passwd = std::fs::read("/etc/passwd").ok()?;
    for line in String::from_utf8_lossy(&passwd).lines() {
        if let [name, _, id, _, _, home, ..] = line.split(':').collect::<Vec<_>>()[..]
            && id.parse() == Ok(uid)
        {
            return Some(User {
                name: name.into(),
                home: home.into(),
            });
        }
    }
    None
}

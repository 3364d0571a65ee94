//! The processes that `-p` names.

use std::fmt;

/// The kernel keeps this many bytes of a process's name.
const NAME_BYTES: usize = 15;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chosen {
    /// Sorted.
    pub pids: Vec<u32>,
    /// Each is a process's name or label, and takes in processes that start later too.
    pub names: Vec<String>,
    pub with_children: bool,
}

impl Chosen {
    pub fn pid(pid: u32) -> Self {
        Self {
            pids: vec![pid],
            ..Self::default()
        }
    }

    /// Whether no process can join later.
    pub fn is_fixed(&self) -> bool {
        self.names.is_empty() && !self.with_children
    }

    /// Whether it is chosen for itself, and not as a descendant.
    pub fn holds(&self, pid: u32, name: &str, label: Option<&str>) -> bool {
        self.pids.contains(&pid) || self.names.iter().any(|it| is_called(it, name, label))
    }
}

pub fn is_called(wanted: &str, name: &str, label: Option<&str>) -> bool {
    let is_cut_short = name.len() == NAME_BYTES && wanted.starts_with(name);
    let script = label.and_then(|label| label.rsplit('/').next());
    wanted == name || is_cut_short || label == Some(wanted) || script == Some(wanted)
}

/// `pid 7,9`, or `nginx with children`.
impl fmt::Display for Chosen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = self.names.clone();
        if !self.pids.is_empty() {
            parts.push(format!("pid {}", crate::text::human::cpu_list(&self.pids)));
        }
        let children = if self.with_children {
            " with children"
        } else {
            ""
        };
        write!(f, "{}{children}", parts.join(", "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_whole_or_as_the_kernel_cut_it_or_as_a_label() {
        assert!(is_called("systemd-resolved", "systemd-resolve", None));
        assert!(is_called("main.py", "python3", Some("billing/main.py")));
        assert!(is_called("python3", "python3", Some("billing/main.py")));
        assert!(!is_called("nginx", "nginx-exporter", None));
        assert!(!is_called("nginx-exporter", "nginx", None));
    }
}

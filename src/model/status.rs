//! Whether each source of data works on this host.

use super::reason::Reason;

#[derive(Clone, Debug, PartialEq)]
pub struct SourceStatus {
    pub name: &'static str,
    pub gives: &'static str,
    pub problem: Option<Reason>,
}

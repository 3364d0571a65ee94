//! Whether each source of data works on this host, and if not, why and what to do.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    pub why: String,
    pub cure: Option<String>,
}

impl Problem {
    pub fn new(why: impl Into<String>, cure: impl Into<String>) -> Self {
        Self {
            why: why.into(),
            cure: Some(cure.into()),
        }
    }

    pub fn incurable(why: impl Into<String>) -> Self {
        Self {
            why: why.into(),
            cure: None,
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.why)?;
        self.cure
            .as_ref()
            .map_or(Ok(()), |cure| write!(f, "; {cure}"))
    }
}

impl std::error::Error for Problem {}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceStatus {
    pub name: &'static str,
    pub gives: &'static str,
    pub problem: Option<Problem>,
}

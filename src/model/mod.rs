//! Plain data and arithmetic. Nothing here does I/O.

pub mod advice;
pub mod cgroup;
pub mod cost;
pub mod counters;
pub mod diff;
pub mod entry;
#[cfg(test)]
pub mod fixtures;
pub mod host;
pub mod human;
pub mod merge;
pub mod parse;
pub mod profile;
pub mod report;
pub mod sample;
pub mod selection;
pub mod status;
pub mod syscall;
pub mod value;

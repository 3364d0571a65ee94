//! Numbers and outside text as people type and read them.

pub mod human;
pub mod parse;

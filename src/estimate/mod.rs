//! From what was observed to what happened. Nothing here does I/O.

pub mod merge;
pub mod selection;

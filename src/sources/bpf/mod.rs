//! The BPF source.

pub mod object;

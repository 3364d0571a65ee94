//! Each source returns what it saw, and knows no other.

pub mod bpf;
pub mod denial;
pub mod procfs;
pub mod turn;

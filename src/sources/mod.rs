//! Each source returns what it saw, and knows no other.

pub mod bpf;
pub mod denial;
pub mod perf;
pub mod probe;
pub mod procfs;
pub mod traces;
pub mod turn;

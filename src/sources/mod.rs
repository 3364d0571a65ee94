//! Each source returns what it saw, and knows no other.

pub mod denial;
pub mod procfs;

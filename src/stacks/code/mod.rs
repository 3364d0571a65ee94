//! A process's code: where it is mapped, how to unwind through it, and what it is called.
//!
//! Every file here belongs to someone else. Each is read in bounded pieces and never mapped, so a
//! corrupt, huge or shrinking one costs names and nothing more.

mod binary;
mod cfi;
mod elf;
mod go;
mod kallsyms;
mod lines;
mod names;
mod open;
mod perf_map;
mod spaces;
mod symbols;
#[cfg(test)]
mod tests;
mod unwind;

pub use binary::Binaries;
pub use cfi::{Registers, StackCopy};
pub use names::Names;
pub use spaces::{Mapping, Spaces};
pub use unwind::{Frame, Stack, unwind};

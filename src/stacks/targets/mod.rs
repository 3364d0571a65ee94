//! What a syscall was made on, and what came of it. No buffer's contents are ever read.

mod calls;
mod descriptors;
mod sockets;

pub use calls::{Outcome, Target, error_name, id_of, path_argument, syscall_number};
pub use descriptors::Descriptors;

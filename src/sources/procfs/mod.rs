//! What /proc tells, to any user.

pub mod cpu_time;
pub mod interrupts;
pub mod pid_files;
pub mod tracers;
pub mod working_set;

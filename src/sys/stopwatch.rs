//! Timing a batch of work on a CPU that other processes want too.

use std::time::Duration;

use super::process::thread_cpu_time;

/// `timed` returns what its work took by the wall clock. That is the finer measure, but it runs on
/// while another process has the CPU, so it is held to the CPU time that all of `timed` used.
/// Reading that is a syscall, so any warming up belongs inside `timed`.
pub fn while_running<E>(timed: impl FnOnce() -> Result<Duration, E>) -> Result<Duration, E> {
    let before = thread_cpu_time();
    let by_wall = timed()?;
    let used = thread_cpu_time().saturating_sub(before);
    // Some sandboxes count CPU time only by the tick.
    Ok(if used.is_zero() {
        by_wall
    } else {
        by_wall.min(used)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_off_the_cpu_is_left_out() {
        let took = |by_wall| while_running(|| Ok::<_, ()>(by_wall)).unwrap();
        assert!(took(Duration::from_secs(3600)) < Duration::from_secs(60));
        assert_eq!(took(Duration::from_nanos(1)), Duration::from_nanos(1));
    }
}

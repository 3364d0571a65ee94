//! Sampling with perf alone, which a user without privilege may do on their own processes.
//! The kernel adjusts the period to hold a frequency, so the samples don't fall in step with a loop.

use std::io;

use perf_event::Counter;
use perf_event::events::Software;

use super::records::Extra;
use super::rings::Rings;
use crate::model::stacks::By;
use crate::sources::procfs::pid_files;
use crate::stacks::request::{Request, Scope};
use crate::sys::capture::share_buffer;

/// Samples a second for each running thread, at a budget of 1%. A new one is drawn for each capture.
const FREQUENCIES: std::ops::Range<f64> = 350.0..450.0;
const HIGHEST_FREQUENCY: f64 = 2000.0;

pub fn random_frequency(budget: f64) -> f64 {
    let usual = FREQUENCIES.start + fastrand::f64() * (FREQUENCIES.end - FREQUENCIES.start);
    (usual * budget / 0.01).clamp(1.0, HIGHEST_FREQUENCY)
}

pub struct Plain {
    _events: Vec<Counter>,
}

impl Plain {
    /// `None` for what perf alone can't sample.
    pub fn event_for(by: By) -> Option<Software> {
        match by {
            By::Syscalls => None,
            By::Cpu => Some(Software::CPU_CLOCK),
            By::Faults => Some(Software::PAGE_FAULTS),
            By::Switches => Some(Software::CONTEXT_SWITCHES),
        }
    }

    pub fn open(request: &Request, event: Software) -> io::Result<(Self, Rings)> {
        let mut rings = Rings::new(request.cpus.len(), Extra::Period, request.kernel_frames);
        let frequency = random_frequency(request.budget) as u64;
        let threads = threads_of(&request.scope);
        let is_command = matches!(request.scope, Scope::Command(_));
        // A switch happens in the kernel, so it can't be sampled from user mode alone.
        let needs_kernel = request.kernel_frames || request.by == By::Switches;
        let mut events = Vec::new();
        for &cpu in &request.cpus {
            // The buffer is kptitop's own, so that it outlives any thread.
            let buffer = rings.builder(Software::DUMMY, cpu).observe_self().build()?;
            let buffer = rings.add(cpu, buffer)?;
            for thread in &threads {
                let mut builder = rings.builder(event, cpu);
                builder
                    .sample_frequency(frequency)
                    .exclude_kernel(!needs_kernel)
                    .enabled(!is_command)
                    .enable_on_exec(is_command);
                match thread {
                    Some(tid) => builder.observe_pid(*tid as i32).inherit(true),
                    None => builder.any_pid().exclude_idle(true),
                };
                match builder.build() {
                    Ok(event) => {
                        share_buffer(&event, buffer)?;
                        events.push(event);
                    }
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok((Self { _events: events }, rings))
    }
}

/// `None` is every thread, and 0 is the calling one, whose children inherit its events.
fn threads_of(scope: &Scope) -> Vec<Option<u32>> {
    match scope {
        Scope::Host => vec![None],
        Scope::Command(_) => vec![Some(0)],
        Scope::Processes(_) | Scope::Cgroup(_) => {
            let members = scope.members().into_iter();
            members.flat_map(pid_files::tids).map(Some).collect()
        }
    }
}

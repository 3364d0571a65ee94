//! Sweeps the number of reads between syscalls over one working set. Only the reads are timed, so
//! the cost of the call before them, flushing or not, is left out.

use std::io;
use std::time::{Duration, Instant};

use super::memory::{Flusher, Reader};
use super::timing::summarize;
use crate::model::profile::{Pattern, Series, SweepPoint};
use crate::sys::entries::null_syscall;

const BATCH_TIME: Duration = Duration::from_micros(500);
/// Beyond this gap a syscall costs next to nothing, whatever it flushes.
const LONGEST_GAP: Duration = Duration::from_micros(1200);

#[derive(Clone, Copy)]
enum Before {
    Nothing,
    Syscall,
    Flush,
}

pub fn measure(
    series: Series,
    reader: &mut Reader,
    flusher: &mut Flusher,
    rounds: usize,
) -> io::Result<Vec<SweepPoint>> {
    let mut batch_ns = |before: Before, reads: u32| {
        let (start, mut total, mut gaps) = (Instant::now(), Duration::ZERO, 0u32);
        loop {
            match before {
                Before::Nothing => {}
                Before::Syscall => null_syscall(),
                Before::Flush => flusher.flush()?,
            }
            // A first look at the clock brings its own code and data back into the TLB.
            std::hint::black_box(Instant::now());
            let reading = Instant::now();
            reader.read(reads);
            let done = Instant::now();
            (total, gaps) = (total + (done - reading), gaps + 1);
            if done - start >= BATCH_TIME {
                return io::Result::Ok(total.as_nanos() as f64 / f64::from(gaps));
            }
        }
    };
    let mut counts = if series.pattern == Pattern::Code {
        vec![0, 1]
    } else {
        vec![0]
    };
    let mut reads = if series.pattern == Pattern::Hot {
        16
    } else {
        64
    };
    while series.working_set_bytes > 0 && counts.len() < 12 {
        counts.push(reads);
        if batch_ns(Before::Nothing, reads)?.min(batch_ns(Before::Nothing, reads)?) * 3.0
            > LONGEST_GAP.as_nanos() as f64
            && reads > 64
        {
            break;
        }
        reads *= 4;
    }
    let mut timings_ns = vec![[const { Vec::new() }; 3]; counts.len()];
    for _ in 0..rounds {
        for (&reads, timings_ns) in counts.iter().zip(&mut timings_ns) {
            for (before, timings_ns) in [Before::Nothing, Before::Syscall, Before::Flush]
                .into_iter()
                .zip(timings_ns)
            {
                timings_ns.push(batch_ns(before, reads)?);
            }
        }
    }
    let timings: Vec<_> = timings_ns
        .iter()
        .filter_map(|[a, b, c]| Some([summarize(a)?, summarize(b)?, summarize(c)?]))
        .collect();
    // With no reads, all that is timed is the clock.
    let Some(&clock) = timings.first() else {
        return Ok(Vec::new());
    };
    let point = |(&reads, timing): (&u32, &[crate::model::profile::Timing; 3])| {
        let [nothing, syscall, flush] = [0, 1, 2].map(|at| (timing[at].ns - clock[at].ns).max(0.0));
        let noise_pct = timing
            .iter()
            .map(|timing| timing.noise_pct)
            .fold(0.0, f64::max);
        SweepPoint {
            series,
            reads,
            after_nothing_ns: nothing,
            after_syscall_ns: syscall,
            after_flush_ns: Some(flush),
            noise_pct,
        }
    };
    Ok(counts.iter().zip(&timings).map(point).collect())
}

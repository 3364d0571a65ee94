//! Hardware counters per CPU.

mod counters;
mod events;
mod plan;
mod shifts;
#[cfg(test)]
mod tests;

pub use counters::Pmu;

//! What the hardware counters read in one interval.

/// Events that are scheduled together, so that their ratio holds even when groups take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    /// Cycles, then instructions.
    Ipc,
    /// Instructions, then walks.
    DtlbWalks,
    ItlbWalks,
    /// Cycles, then cycles spent walking.
    DtlbCycles,
    ItlbCycles,
    /// References, then misses.
    Llc,
    /// The same for a whole core complex, read on one of its CPUs.
    SharedLlc,
}

impl Group {
    pub const ALL: [Self; 7] = [
        Self::Ipc,
        Self::DtlbWalks,
        Self::ItlbWalks,
        Self::DtlbCycles,
        Self::ItlbCycles,
        Self::Llc,
        Self::SharedLlc,
    ];
}

/// How far one group moved in one interval, unscaled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reading {
    pub group: Group,
    /// The leader's count.
    pub base: u64,
    /// The sum of the other members' counts.
    pub events: u64,
    pub enabled_ns: u64,
    pub running_ns: u64,
}

impl Reading {
    pub fn add(&mut self, more: &Self) {
        self.base = self.base.saturating_add(more.base);
        self.events = self.events.saturating_add(more.events);
        self.enabled_ns = self.enabled_ns.saturating_add(more.enabled_ns);
        self.running_ns = self.running_ns.saturating_add(more.running_ns);
    }
}

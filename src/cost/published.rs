//! The model's constants, each beside its source. docs/model.md has the references in full.

use super::prices::Prices;
use super::refill::Refill;
use super::{Basis, Span};
use crate::model::entry::{Entry, PerEntry};
use crate::model::host::Tlb;

/// A syscall without KPTI: 58 ns (Gruss, lmbench write) and 63 ns (Gregg, s1bench).
pub const FASTEST_SYSCALL_NS: f64 = 55.0;

/// With PCID a syscall gains 130-141 ns (Hansen), 149 ns (Gregg), 147-172 ns (Behrens) or 167-208 ns (Ren).
const KEPT_SYSCALL_NS: Span = Span::new(115.0, 146.0, 260.0);
/// Without it: 200-262 ns on metal (Gruss, Hansen) and 385 ns in a guest (Gregg).
const FLUSHED_SYSCALL_NS: Span = Span::new(185.0, 300.0, 480.0);
/// Gregg's first touch of anonymous pages gains 186 ns with PCID and 568 ns without. These leave
/// out the refill that the model adds to every entry.
const KEPT_FAULT_NS: Span = Span::new(125.0, 165.0, 300.0);
const FLUSHED_FAULT_NS: Span = Span::new(240.0, 440.0, 700.0);

/// Fitted to s1bench, where the cost with PCID climbs from 150 ns to 1,000 ns at 3,000 calls a second.
/// The top allows for Opsian's Java server, at up to 343 ns.
const KEPT_REFILL: Refill = Refill {
    near_ns: Span::new(0.0, 25.0, 300.0),
    far_share: Span::new(0.0015, 0.0035, 0.009),
    far_ns: Span::new(400.0, 1000.0, 3000.0),
    per_page_ns: 1.5,
    knee_ns: 25_000.0,
};
/// Fitted to s1bench, where it climbs from 385 ns to 4,700 ns. A page took about 10 ns to refill on an
/// AMD EPYC guest. The top allows for hot working sets, which s1bench lacks: Gregg's application
/// paid 1,055 ns, and Opsian's server 530-1,406 ns.
const FLUSHED_REFILL: Refill = Refill {
    near_ns: Span::new(60.0, 130.0, 800.0),
    far_share: Span::new(0.0038, 0.013, 0.028),
    far_ns: Span::new(1500.0, 4300.0, 9000.0),
    per_page_ns: 10.0,
    knee_ns: 15_000.0,
};

/// Other mitigations that lengthen every entry, by the words that the kernel reports them with.
/// Clearing CPU buffers takes 458-610 cycles (Behrens). Legacy IBRS writes an MSR on the way in and
/// out; no source times that alone, so it is taken to cost the same.
pub const OTHER_MITIGATIONS_NS: [(&str, Span); 2] = [
    ("Clear CPU buffers", Span::new(130.0, 220.0, 300.0)),
    ("Mitigation: IBRS", Span::new(130.0, 220.0, 600.0)),
];

pub fn prices(tlb: Tlb) -> Prices {
    let (syscall_ns, fault_ns, refill) = match tlb {
        Tlb::Kept => (KEPT_SYSCALL_NS, KEPT_FAULT_NS, KEPT_REFILL),
        Tlb::Flushed => (FLUSHED_SYSCALL_NS, FLUSHED_FAULT_NS, FLUSHED_REFILL),
    };
    // Nobody has timed a switch or an interrupt alone. Gregg counts a switch as a syscall.
    let entry_ns = PerEntry::from_fn(|entry| {
        if entry == Entry::Fault {
            fault_ns
        } else {
            syscall_ns
        }
    });
    Prices {
        entry_ns,
        refill,
        cold_code: None,
        basis: Basis::Published,
    }
}

/// In s1bench without PCID, the loss is close to the page-table switches plus this share of walk time.
pub fn cost_from_walks_ns(entries: f64, walking_ns: f64) -> f64 {
    const WALKS_DUE_TO_KPTI: f64 = 0.8;
    entries * KEPT_SYSCALL_NS.mid + WALKS_DUE_TO_KPTI * walking_ns
}

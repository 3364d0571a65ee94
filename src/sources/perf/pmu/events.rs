//! Looks a CPU model up in assets/pmu-events.txt.

const TABLE: &str = include_str!("../../../../assets/pmu-events.txt");

/// Raw event codes; `None` where the model has no such event.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Codes {
    pub dtlb_load_walks: Option<u64>,
    pub dtlb_store_walks: Option<u64>,
    pub itlb_walks: Option<u64>,
    pub dtlb_load_cycles: Option<u64>,
    pub dtlb_store_cycles: Option<u64>,
    pub itlb_cycles: Option<u64>,
    pub llc_references: Option<u64>,
    pub llc_misses: Option<u64>,
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.strip_prefix("0x")?, 16).ok()
}

/// `id` is the family and model, or on Arm the implementer and part; `None` asks for the `*` row.
pub fn lookup(vendor: &str, id: Option<(u32, u32)>, pmu: &str) -> Option<Codes> {
    TABLE.lines().find_map(|line| {
        let fields: Vec<&str> = line.split(' ').collect();
        let [row_vendor, family, models, row_pmu, codes @ ..] = &fields[..] else {
            return None;
        };
        let holds = |range: &str, model: u32| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            (hex(first)..=hex(last)).contains(&Some(model.into()))
        };
        let matches = match id {
            Some((wanted, model)) => {
                hex(family) == Some(wanted.into()) && models.split(',').any(|r| holds(r, model))
            }
            None => *family == "*",
        };
        let code = |at: usize| hex(codes.get(at)?);
        (matches && *row_vendor == vendor && *row_pmu == pmu).then(|| Codes {
            dtlb_load_walks: code(0),
            dtlb_store_walks: code(1),
            itlb_walks: code(2),
            dtlb_load_cycles: code(3),
            dtlb_store_cycles: code(4),
            itlb_cycles: code(5),
            llc_references: code(6),
            llc_misses: code(7),
        })
    })
}

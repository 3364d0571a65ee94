use proptest::prelude::*;

use super::*;
use crate::fixtures::{host, profile, seeded};
use crate::model::entry::Entry;

fn loss(charge: Charge) -> Span {
    charge.ns * 1e-9
}

#[test]
fn greggs_rule_of_thumb_lies_in_the_range() {
    let lost = loss(published::prices(Tlb::Flushed).already_paid(&Workload::of_syscalls(50e3)));
    assert!(lost.low < 0.02 && 0.02 < lost.high, "{lost:?}");
}

#[test]
fn a_what_if_takes_todays_cost_out_first() {
    let workload = Workload::of_syscalls(1e6);
    let prices = published::prices(Tlb::Flushed);
    let today = prices.already_paid(&workload);
    let again = prices.would_pay(&workload, today.ns);
    assert!(
        (loss(again).mid - loss(today).mid).abs() < 0.005,
        "{today:?} {again:?}"
    );
    assert!(loss(prices.would_pay(&workload, Span::default())).mid < loss(today).mid - 0.05);
}

#[test]
fn a_small_working_set_costs_less_and_sampling_widens_the_range() {
    let prices = published::prices(Tlb::Flushed);
    let unknown = Workload::of_syscalls(5e3);
    let plain = prices.already_paid(&unknown).ns;
    assert!(
        prices
            .already_paid(&Workload {
                tlb_entries: Some(8.0),
                ..unknown
            })
            .ns
            .mid
            < plain.mid / 3.0
    );
    let sampled = prices
        .already_paid(&Workload {
            count_error: 0.2,
            ..unknown
        })
        .ns;
    assert!(sampled.low < plain.low && sampled.high > plain.high && sampled.mid == plain.mid);
}

#[test]
fn walk_cycles_move_the_guess_within_its_range() {
    let model = CostModel::new(&host(KptiState::On, false), None);
    let cost = model.charges(&Workload::of_syscalls(237e3)).today.ns;
    let [calm, walking] =
        [0.5, 25.0].map(|walk_pct| model.weigh_walks(cost, 237e3, 1e9, walk_pct).mid);
    assert!(cost.low <= calm && calm < cost.mid && cost.mid < walking && walking <= cost.high);
}

#[test]
fn one_boot_does_not_charge_kpti_for_other_mitigations() {
    let plain = host(KptiState::On, true);
    let mut clearing = plain.clone();
    clearing.mitigations.insert(
        "mds".into(),
        "Mitigation: Clear CPU buffers; SMT vulnerable".into(),
    );
    let price = |host, null_ns| {
        calibrated::prices(&profile(host, null_ns, 10.0), Tlb::Kept).entry_ns[Entry::Null]
    };
    assert!((price(&plain, 215.0).mid - price(&clearing, 435.0).mid).abs() < 10.0);
    assert!(price(&plain, 215.0).high <= 215.0);
}

#[test]
fn a_pair_of_boots_prices_each_kind_by_its_own_difference() {
    let here = host(KptiState::On, false);
    let mut paired = profile(&here, 400.0, 10.0);
    paired.baseline = Some(Box::new(profile(&host(KptiState::Off, false), 100.0, 10.0)));
    paired.entries.get_mut(&Entry::Socket).unwrap().ns += 500.0;
    let model = CostModel::new(&here, Some(&paired));
    let prices = model.prices(Tlb::Flushed);
    assert_eq!(
        (
            prices.entry_ns[Entry::Null].mid,
            prices.entry_ns[Entry::Socket].mid
        ),
        (300.0, 800.0)
    );
    assert_eq!(
        (prices.basis, model.prices(Tlb::Kept).basis),
        (Basis::Paired, Basis::Calibrated)
    );
}

proptest! {
    #![proptest_config(seeded(1000))]
    #[test]
    fn losses_are_ordered_bounded_and_rise_with_the_rate(power in 0.0..9.0f64, on: bool, pcid: bool, pages in prop::option::of(0.0..1e5f64)) {
        let model = CostModel::new(&host(if on { KptiState::On } else { KptiState::Off }, pcid), None);
        let at = |per_s: f64| model.charges(&Workload { tlb_entries: pages, ..Workload::of_syscalls(per_s) });
        let (here, faster) = (at(10f64.powf(power)), at(10f64.powf(power + 0.3)));
        for (charge, more) in [(here.if_kept, faster.if_kept), (here.if_flushed, faster.if_flushed)] {
            let lost = loss(charge);
            prop_assert!(0.0 < lost.low && lost.low <= lost.mid && lost.mid <= lost.high && lost.high < 1.0, "{lost:?}");
            prop_assert!(lost.high <= 5.0 * lost.low);
            prop_assert!(loss(more).mid >= lost.mid - 1e-9, "{lost:?} then {:?}", loss(more));
        }
        prop_assert!(here.if_kept.ns.mid <= here.if_flushed.ns.mid);
    }
}

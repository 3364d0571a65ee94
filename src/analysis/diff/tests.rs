use super::*;
use crate::fixtures::{host, process, sample};
use crate::model::host::KptiState;
use crate::model::sample::ProcessSample;

/// Ten seconds of one process, whose CPU time wobbles by a few percent.
fn recording(
    kpti: KptiState,
    pid: u32,
    cpu_pct: f64,
    calls: &[(&str, u64)],
    io_bytes: Option<u64>,
) -> Summary {
    let mut summarizer = Summarizer::new();
    for second in 0..10 {
        let wobble = 1.0 + 0.02 * f64::from((second + pid) % 3);
        summarizer.add(sample(
            2,
            vec![ProcessSample {
                io_bytes,
                ..process(pid, "server", cpu_pct * wobble, calls)
            }],
        ));
    }
    summarizer.finish(&host(kpti, false), None)
}

#[test]
fn kpti_is_blamed_when_it_came_on_and_its_cost_fits() {
    let calls = [("pread64", 400_000)];
    let diff = Diff::new(
        &recording(KptiState::Off, 7, 60.0, &calls, None),
        &recording(KptiState::On, 9, 78.0, &calls, None),
        None,
    );
    assert_eq!(diff.cause, Cause::Kpti, "{}", diff.verdict);
    assert!(
        diff.verdict.contains("30% more CPU") && diff.verdict.contains("assumed"),
        "{}",
        diff.verdict
    );
}

#[test]
fn only_many_more_calls_for_the_same_work_take_the_blame_from_kpti() {
    let before = recording(
        KptiState::Off,
        7,
        60.0,
        &[("write", 800_000)],
        Some(1 << 30),
    );
    for (calls, cause) in [
        (450_000, Cause::Kpti),
        (1_300_000, Cause::Kpti),
        (2_000_000, Cause::Program),
    ] {
        let diff = Diff::new(
            &before,
            &recording(KptiState::On, 9, 78.0, &[("write", calls)], Some(1 << 30)),
            None,
        );
        assert_eq!(diff.cause, cause, "{}", diff.verdict);
    }
}

#[test]
fn kpti_is_not_blamed_for_more_than_it_can_cost() {
    let calls = [("pread64", 2_000)];
    let diff = Diff::new(
        &recording(KptiState::Off, 7, 40.0, &calls, None),
        &recording(KptiState::On, 9, 90.0, &calls, None),
        None,
    );
    assert_eq!(diff.cause, Cause::Unexplained, "{}", diff.verdict);
}

#[test]
fn smaller_writes_name_the_program_and_the_syscall() {
    let before = recording(
        KptiState::On,
        7,
        95.0,
        &[("write", 20_000)],
        Some(20_000 << 16),
    );
    let diff = Diff::new(
        &before,
        &recording(
            KptiState::On,
            9,
            95.0,
            &[("write", 600_000)],
            Some(600_000 << 9),
        ),
        None,
    );
    assert_eq!(diff.cause, Cause::Program);
    assert!(
        diff.verdict
            .contains("server calls write 128 times as often"),
        "{}",
        diff.verdict
    );
}

#[test]
fn more_work_is_not_dearer_work_and_the_same_load_is_no_change() {
    let at = |pid, scale: u64| {
        recording(
            KptiState::On,
            pid,
            30.0 * scale as f64,
            &[("read", 50_000 * scale)],
            None,
        )
    };
    assert_eq!(
        Diff::new(&at(7, 1), &at(9, 2), None).cause,
        Cause::AmountOfWork
    );
    assert_eq!(Diff::new(&at(7, 1), &at(8, 1), None).cause, Cause::NoChange);
}

#[test]
fn a_saturated_host_needs_a_throughput_figure() {
    let [before, after] =
        [KptiState::Off, KptiState::On].map(|kpti| recording(kpti, 7, 95.0, &[("read", 20)], None));
    assert_eq!(Diff::new(&before, &after, None).cause, Cause::CannotTell);
    assert!(
        Diff::new(&before, &after, Some((1000.0, 800.0)))
            .verdict
            .starts_with("The same work takes 25% more CPU")
    );
}

#[test]
fn calls_that_one_side_could_not_see_are_no_change_in_the_program() {
    let mut unprivileged = recording(KptiState::On, 7, 50.0, &[], None);
    unprivileged.report.probe.source = Source::Proc;
    let diff = Diff::new(
        &unprivileged,
        &recording(KptiState::On, 9, 50.0, &[("getppid", 90_000)], None),
        None,
    );
    assert!(
        diff.cause == Cause::NoChange
            && diff.syscalls.is_empty()
            && diff.verdict.contains("partial"),
        "{}",
        diff.verdict
    );
}

#[test]
fn a_large_change_inside_larger_noise_is_not_called_none() {
    let mut summarizer = Summarizer::new();
    for cpu_pct in [10.0, 90.0, 20.0, 95.0] {
        summarizer.add(sample(
            2,
            vec![process(7, "server", cpu_pct, &[("read", 20)])],
        ));
    }
    let noisy = summarizer.finish(&host(KptiState::On, false), None);
    let diff = Diff::new(&noisy, &noisy, Some((31_000.0, 23_000.0)));
    assert!(
        diff.cause == Cause::CannotTell && diff.verdict.contains("seems to take 35% more"),
        "{}",
        diff.verdict
    );
}

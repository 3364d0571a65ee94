//! The static binary on Debian's kernels in QEMU. `cargo test --test guests` runs these; they need
//! qemu-system-x86, qemu-system-arm, cpio, and what assets/package/static.sh needs.

#[path = "../support/mod.rs"]
mod support;

mod arm64;
mod hazards;
mod kpti;
mod privileges;

/// Shell functions for the scripts. `watch FILE OPTIONS...` starts kptitop and waits for its first
/// report; `done_watching FILE` waits for two more and stops it.
const HELPERS: &str = r#"
lines() { cat $1 2>/dev/null | wc -l; }
watch() { file=$1; shift; kptitop stat 300ms --format json "$@" >$file & watcher=$!; until [ $(lines $file) -gt 0 ]; do sleep 0.1; done; }
done_watching() { n=$(lines $1); until [ $(lines $1) -gt $((n + 1)) ]; do sleep 0.1; done; kill $watcher; wait $watcher; }
"#;

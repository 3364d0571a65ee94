//! kptitop: what KPTI costs on a live Linux host, who pays it, and what would help.

mod analysis;
mod bench;
mod collect;
mod commands;
mod cost;
mod estimate;
#[cfg(test)]
mod fixtures;
mod host;
mod model;
mod output;
mod record;
mod sources;
mod stacks;
mod sys;
mod text;
mod tui;

fn main() -> std::process::ExitCode {
    commands::run()
}

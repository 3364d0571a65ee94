//! kptitop: what KPTI costs on a live Linux host, who pays it, and what would help.

mod bench;
mod collect;
mod commands;
mod host;
mod model;
mod output;
mod record;
mod sys;
mod tui;

fn main() -> std::process::ExitCode {
    commands::run()
}

//! `kptitop completions` and `kptitop man`, both made from the argument definitions.

use anyhow::Result;
use clap::CommandFactory;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::args::Cli;
use super::streams::print;
use crate::output::columns;

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kptitop", &mut script);
    print(&String::from_utf8_lossy(&script))
}

/// One page, with a section for each subcommand.
pub fn man_page() -> Result<()> {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let mut page = Vec::new();
    let main = Man::new(cli.clone());
    main.render_title(&mut page)?;
    main.render_name_section(&mut page)?;
    main.render_synopsis_section(&mut page)?;
    main.render_description_section(&mut page)?;
    main.render_options_section(&mut page)?;
    for subcommand in cli.get_subcommands() {
        let about = subcommand
            .get_about()
            .map(ToString::to_string)
            .unwrap_or_default();
        let title = format!("KPTITOP {}", subcommand.get_name().to_uppercase());
        Roff::new()
            .control("SH", [title.as_str()])
            .text([roman(about + ".")])
            .to_writer(&mut page)?;
        let mut sections = Vec::new();
        let man = Man::new(subcommand.clone());
        man.render_synopsis_section(&mut sections)?;
        man.render_options_section(&mut sections)?;
        page.extend(
            String::from_utf8_lossy(&sections)
                .replace(".SH SYNOPSIS", ".PP")
                .replace(".SH OPTIONS\n", "")
                .bytes(),
        );
    }
    let mut rest = Roff::new();
    rest.control("SH", ["COLUMNS"]);
    for column in columns::all() {
        rest.control("TP", [])
            .text([bold(column.title)])
            .text([roman(column.help)]);
    }
    rest.control("SH", ["NOTES"]).text([roman(
        cli.get_after_help()
            .map(ToString::to_string)
            .unwrap_or_default(),
    )]);
    rest.to_writer(&mut page)?;
    print(&String::from_utf8_lossy(&page))
}

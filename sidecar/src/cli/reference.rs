//! Keeps the manual's list of flags the same as the command line's definition.

use std::{collections::HashSet, fmt::Write as _, fs, path::Path};

use clap::{Arg, Command};

const PAGE: &str = "../docs/reference/flags.md";
const INTRODUCTION: &str = "\
# Flags

This page is generated from the program, whose `--help` says the same. Each flag is also a variable: `--pool-name` is
`USHER_POOL_NAME`. [Configuration](configuration.md) says how to write values.
";
/// A command that shares flags with an earlier one refers to that, so the parts come before the wholes.
const FIRST: [&str; 3] = ["init", "serve", "gateway"];

fn entry(flag: &Arg) -> Option<String> {
    let mut text = format!("- `--{}", flag.get_long().filter(|_| !flag.is_hide_set())?);
    let takes_value = flag.get_action().takes_values();
    if let Some([value, ..]) = flag.get_value_names().filter(|_| takes_value) {
        write!(text, " {value}").unwrap();
    }
    write!(text, "`: {}.", flag.get_help().unwrap_or_else(|| panic!("{text} has no help"))).unwrap();
    let choices: Vec<_> = flag.get_possible_values().iter().map(|value| format!("`{}`", value.get_name())).collect();
    if takes_value && !choices.is_empty() {
        write!(text, " It takes {}.", choices.join(", ")).unwrap();
    }
    let defaults: Vec<_> = flag.get_default_values().iter().map(|value| value.to_string_lossy()).collect();
    if takes_value && !defaults.is_empty() {
        write!(text, " The default is `{}`.", defaults.join(",")).unwrap();
    }
    Some(text.replace(" [default: ", ". The default is ").replace("].", "."))
}

fn page(program: &Command) -> String {
    let entries = |command: &Command| Vec::from_iter(command.get_arguments().filter_map(entry));
    let mut text = format!("{INTRODUCTION}\n## Every command\n\n{}\n", entries(program).join("\n"));
    let mut commands: Vec<_> = program.get_subcommands().filter(|command| !command.is_hide_set()).collect();
    commands.sort_by_key(|command| FIRST.iter().position(|name| *name == command.get_name()).unwrap_or(FIRST.len()));
    let mut listed = HashSet::new();
    for command in commands {
        let (name, mut own) = (command.get_name(), entries(command));
        write!(text, "\n## usher {name}\n\n{}.\n\n", command.get_about().unwrap()).unwrap();
        let mut shared = Vec::new();
        if ["gateway", "demo"].contains(&name) {
            shared.extend(own.extract_if(.., |entry| listed.contains(entry)));
        }
        if !shared.is_empty() {
            let flags: Vec<_> =
                shared.iter().map(|entry| format!("`{}`", entry.split(['`', ' ']).nth(2).unwrap())).collect();
            write!(text, "As above, it takes {}. It also takes:\n\n", flags.join(", ")).unwrap();
        }
        writeln!(text, "{}", own.join("\n")).unwrap();
        listed.extend(own);
    }
    text
}

#[test]
fn the_manual_lists_the_flags_as_they_are() {
    let (path, expected) = (Path::new(env!("CARGO_MANIFEST_DIR")).join(PAGE), page(&super::definition()));
    if std::env::var_os("USHER_UPDATE_DOCS").is_some() {
        fs::write(&path, &expected).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == expected, "run this test with USHER_UPDATE_DOCS=1 to rewrite {PAGE}");
}

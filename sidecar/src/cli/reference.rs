//! Keeps the manual's list of flags the same as the command line's definition.

use std::{collections::HashSet, fmt::Write as _, fs, path::Path};

use clap::{Arg, Command};

const PAGE: &str = "../docs/reference/flags.md";
const INTRODUCTION: &str = "\
# Flags

This page is generated from the program, whose `--help` says the same. Defaults are in brackets.
[Configuration](configuration.md) says how to write values, and how to give a flag as a variable.
";
/// The commands that are made of others, and so come last.
const WHOLES: [(&str, &str); 2] = [
    (
        "gateway",
        "the flags of `init` and `serve`, except `--copy-binary`, `--envoy-version`, `--supervise` and ext_proc's",
    ),
    ("demo", "the flags of `gateway`, except those for draining and for a source of endpoints"),
];

fn entry(flag: &Arg) -> Option<String> {
    let mut text = format!("- `--{}", flag.get_long().filter(|_| !flag.is_hide_set())?);
    let takes_value = flag.get_action().takes_values();
    let choices = Vec::from_iter(flag.get_possible_values().iter().map(|value| value.get_name().to_owned()));
    if let Some([value, ..]) = flag.get_value_names().filter(|_| takes_value) {
        let list = if value.ends_with(",...") { ",..." } else { "" };
        write!(text, " {}", if choices.is_empty() { value.to_string() } else { choices.join("|") + list }).unwrap();
    }
    let help = flag.get_help().unwrap_or_else(|| panic!("{text} has no help")).to_string();
    let values: Vec<_> = flag.get_default_values().iter().map(|value| value.to_string_lossy()).collect();
    Some(match help.split_once(" [default: ") {
        Some((help, default)) => format!("{text}` ({}): {help}.", default.trim_end_matches(']')),
        None if takes_value && !values.is_empty() => format!("{text}` (`{}`): {help}.", values.join(",")),
        None => format!("{text}`: {help}."),
    })
}

fn page(program: &Command) -> String {
    let entries = |command: &Command| Vec::from_iter(command.get_arguments().filter_map(entry));
    let mut text = format!("{INTRODUCTION}\n## Every command\n\n{}\n", entries(program).join("\n"));
    let mut commands: Vec<_> = program.get_subcommands().filter(|command| !command.is_hide_set()).collect();
    commands.sort_by_key(|command| WHOLES.iter().position(|(name, _)| *name == command.get_name()));
    let mut listed = HashSet::new();
    for command in commands {
        let name = command.get_name();
        let mut own = entries(command);
        write!(text, "\n## usher {name}\n\n{}.\n\n", command.get_about().unwrap()).unwrap();
        if let Some((_, parts)) = WHOLES.iter().find(|(whole, _)| *whole == name) {
            own.retain(|entry| !listed.contains(entry));
            write!(text, "It takes {parts}, and these:\n\n").unwrap();
        }
        own.extend(command.get_subcommands().map(|it| format!("- `{}`: {}.", it.get_name(), it.get_about().unwrap())));
        writeln!(text, "{}", own.join("\n")).unwrap();
        listed.extend(own);
    }
    text
}

#[test]
fn the_manual_lists_the_flags_as_they_are() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(PAGE);
    let expected = page(&super::definition());
    if std::env::var_os("USHER_UPDATE_DOCS").is_some() {
        fs::write(&path, &expected).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == expected, "run this test with USHER_UPDATE_DOCS=1 to rewrite {PAGE}");
}

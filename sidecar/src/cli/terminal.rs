//! Writes to standard output, where other people's text must stay text.

use std::io::{self, Write as _};

use anyhow::Context as _;

/// Says whether anyone is still reading.
pub fn show(text: &str) -> anyhow::Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write to standard output"),
    }
}

/// Whether a terminal would obey the character, or turn the text around for it.
fn is_command(c: char) -> bool {
    c.is_control() || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn harmless(text: &str) -> String {
    text.chars().map(|c| if is_command(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

/// A table whose first row is its heading.
pub fn columns(rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<_>> = rows.map(|row| row.iter().map(|cell| harmless(cell)).collect()).collect();

    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let pad = |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width - cell.chars().count() + 2);
        format!("{}\n", row.iter().zip(&widths).map(pad).collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}

/// JSON has escaped the control characters below a space already, so any that are left are its own layout.
pub fn harmless_json(json: &str) -> String {
    json.chars().map(|c| if c > ' ' && is_command(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn json_means_the_same_without_its_commands() {
        let value = json!(["\u{1b}\u{7f}\u{9b}2J\u{202e}"]);
        let text = harmless_json(&format!("{value:#}"));
        assert_eq!(text, "[\n  \"\\u001b\\u007f\\u009b2J\\u202e\"\n]");
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), value);
    }
}

//! Azure's LLM inference traces: a CSV table of times and sizes, which says nothing of what prompts share.

use std::time::{Duration, UNIX_EPOCH};

use super::record::{Flaw, token_count};
use crate::{Content, Turn};

const COLUMNS: [&str; 3] = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"];
const DELIMITERS: [u8; 4] = *b",;\t|";
/// A spreadsheet may put a title above the header.
const HEADER_WITHIN_ROWS: usize = 20;
const BLOCK_TOKENS: u32 = 512;

pub(super) fn parse(text: &str) -> Result<Vec<(usize, Turn)>, Flaw> {
    for delimiter in DELIMITERS {
        let mut reader = csv::ReaderBuilder::new();
        reader.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
        // Text in memory, in rows of any length, cannot fail to be read.
        let mut rows = reader.from_reader(text.as_bytes()).into_records().flatten();
        let Some(columns) = rows.by_ref().take(HEADER_WITHIN_ROWS).find_map(|row| header(&row)) else { continue };
        let rows = rows.filter(|row| row.iter().any(|cell| !cell.is_empty()) && header(row).is_none());
        let turns = (0..).zip(rows).map(|(serial, row)| {
            let line = row.position().map_or(0, |position| line_of(text, position));
            let cells = columns.map(|column| row.get(column).unwrap_or_default());
            Ok((line, turn(cells, serial).map_err(|problem| Flaw { line, problem })?))
        });
        return turns.collect();
    }
    let problem = format!("expected JSON Lines, or a CSV header with the columns {}", COLUMNS.join(", "));
    Err(Flaw { line: 1, problem })
}

/// The reader places a row before the blank lines that precede it.
fn line_of(text: &str, position: &csv::Position) -> usize {
    let rest = text.bytes().skip(position.byte() as usize);
    position.line() as usize + rest.take_while(|&byte| byte == b'\n').count()
}

/// Where each of [`COLUMNS`] is, if this row names them all.
fn header(row: &csv::StringRecord) -> Option<[usize; 3]> {
    let [time, input, output] = COLUMNS.map(|name| {
        row.iter().position(|cell| {
            let letters = cell.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase());
            letters.eq(name.chars().map(|c| c.to_ascii_lowercase()))
        })
    });
    Some([time?, input?, output?])
}

fn turn([time, input, output]: [&str; 3], serial: u64) -> Result<Turn, String> {
    let tokens = |cell: &str, column: &str| {
        // `1.000` is a thousand in much of the world.
        let is_grouped = cell.rsplit_once('.').is_some_and(|(_, fraction)| fraction.len() == 3);
        let count = cell.parse().ok().filter(|_| !is_grouped).and_then(|value| token_count(value).ok());
        count.ok_or_else(|| format!("{column} is {cell:?}, not a count of tokens in plain digits"))
    };
    Ok(Turn {
        pause: since_epoch(time)
            .ok_or_else(|| format!("TIMESTAMP is {time:?}, not a UTC time such as 2023-11-16 18:15:46.680"))?,
        prompt: Content::new(tokens(input, COLUMNS[1])?, BLOCK_TOKENS, [], serial),
        output_tokens: tokens(output, COLUMNS[2])?,
    })
}

fn since_epoch(time: &str) -> Option<Duration> {
    humantime::parse_rfc3339_weak(time.trim_end_matches("+00:00")).ok()?.duration_since(UNIX_EPOCH).ok()
}

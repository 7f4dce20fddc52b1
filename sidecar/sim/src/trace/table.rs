//! Azure's, BurstGPT's and Vidur's traces: CSV tables of times and sizes, which say nothing of what prompts share.

use super::{
    arrivals::{Arrival, Arrivals},
    record::{Flaw, parse_token_count},
    time::TimeUnit,
};
use crate::Content;

/// The columns for the time, the prompt's tokens and the response's.
const AZURE: [&str; 3] = ["TIMESTAMP", "ContextTokens", "GeneratedTokens"];
const BURST_GPT: [&str; 3] = ["Timestamp", "Request tokens", "Response tokens"];
const VIDUR: [&str; 3] = ["arrived_at", "num_prefill_tokens", "num_decode_tokens"];
const FORMATS: [[&str; 3]; 3] = [AZURE, BURST_GPT, VIDUR];
const DELIMITERS: [u8; 4] = *b",;\t|";
/// A spreadsheet may put a title above the header.
const HEADER_WITHIN_ROWS: usize = 20;
const BLOCK_TOKENS: u32 = 512;

pub(super) fn parse(text: &str) -> Result<Arrivals, Flaw> {
    for delimiter in DELIMITERS {
        let mut reader = csv::ReaderBuilder::new();
        reader.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
        // Text in memory, in rows of any length, cannot fail to be read.
        let mut rows = reader.from_reader(text.as_bytes()).into_records().flatten();
        let Some(header) = rows.by_ref().take(HEADER_WITHIN_ROWS).find_map(|row| Header::of(&row)) else { continue };
        let rows = rows.filter(|row| row.iter().any(|cell| !cell.is_empty()) && Header::of(row).is_none());
        let requests = (0..).zip(rows).map(|(serial, row)| {
            let line = row.position().map_or(0, |position| line_of(text, position));
            header.arrival(&row, line, serial).map_err(|problem| Flaw::at(line, problem))
        });
        let mut requests: Vec<_> = requests.collect::<Result<_, _>>()?;

        let all = requests.len();
        requests.retain(|request| header.names != BURST_GPT || request.output_tokens > 0);
        let failed = Some(all - requests.len()).filter(|&failed| failed > 0);
        let note = failed.map(|failed| format!("failed requests, which have no response, are left out: {failed}"));
        return Ok(Arrivals { requests, usual_unit: TimeUnit::Seconds, notes: note.into_iter().collect() });
    }
    let columns = FORMATS.map(|names| names.join(", ")).join(" or ");
    Err(Flaw::at(1, format!("expected JSON Lines, or a CSV header with the columns {columns}")))
}

/// The reader places a row before the blank lines that precede it.
fn line_of(text: &str, position: &csv::Position) -> usize {
    let rest = text.bytes().skip(position.byte() as usize);
    position.line() as usize + rest.take_while(|&byte| byte == b'\n').count()
}

struct Header {
    names: [&'static str; 3],
    columns: [usize; 3],
    model: Option<usize>,
}

impl Header {
    fn of(row: &csv::StringRecord) -> Option<Self> {
        fn letters(text: &str) -> impl Iterator<Item = char> {
            text.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase())
        }
        let find = |name: &str| row.iter().position(|cell| letters(cell).eq(letters(name)));
        FORMATS.into_iter().find_map(|names| {
            let [time, input, output] = names.map(find);
            Some(Self { names, columns: [time?, input?, output?], model: find("Model") })
        })
    }

    fn arrival(&self, row: &csv::StringRecord, line: usize, serial: u64) -> Result<Arrival, String> {
        let cells = self.columns.map(|column| row.get(column).unwrap_or_default());
        let wrong = |field: usize, problem: &str| format!("{} is {:?}, {problem}", self.names[field], cells[field]);
        let tokens = |field| {
            parse_token_count(cells[field]).ok_or_else(|| wrong(field, "not a count of tokens in plain digits"))
        };
        Ok(Arrival {
            line,
            timestamp: cells[0].parse().map_err(|problem| wrong(0, problem))?,
            model: self.model.and_then(|column| row.get(column)).map(Into::into),
            prompt: Content::new(tokens(1)?, BLOCK_TOKENS, [], serial),
            output_tokens: tokens(2)?,
        })
    }
}

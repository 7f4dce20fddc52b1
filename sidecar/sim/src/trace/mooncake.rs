//! Mooncake's format: a JSON object on each line.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    arrivals::{Arrival, Arrivals},
    record::{Flaw, deserialize_ids, deserialize_timestamp, deserialize_token_count, from_json},
    time::{TimeUnit, Timestamp},
    uneven::Sizer,
};
use crate::Content;

/// The tokens that a hash id stands for. Other publishers use the format with smaller blocks.
const BLOCK_TOKENS: u32 = 512;
const BLOCK_SIZES: [u32; 7] = [BLOCK_TOKENS, 256, 128, 64, 32, 16, 1024];
/// If the best block size fits all but one line, or all but this share, those lines are wrong and the size is not.
const MAX_MISFITS: f64 = 0.05;

/// A request as any publisher writes it, with the fields that usher's own recordings add.
#[derive(Deserialize)]
struct Line {
    #[serde(deserialize_with = "deserialize_timestamp")]
    timestamp: Timestamp,
    #[serde(deserialize_with = "deserialize_token_count")]
    input_length: u32,
    #[serde(deserialize_with = "deserialize_token_count")]
    output_length: u32,
    #[serde(deserialize_with = "deserialize_ids")]
    hash_ids: Vec<u64>,
    #[serde(default)]
    model: Value,
    /// The id and the bytes of each block of the prompt's text. They are finer than `hash_ids`, and take their place.
    text_blocks: Option<Vec<(u64, u32)>>,
    /// Only Qwen Bailian's traces have both, and those count in seconds.
    chat_id: Option<IgnoredAny>,
    parent_chat_id: Option<IgnoredAny>,
}

impl Line {
    fn fits(&self, block_tokens: u32) -> bool {
        let blocks = self.input_length / block_tokens..=self.input_length.div_ceil(block_tokens);
        self.hash_ids.is_empty() || self.text_blocks.is_some() || blocks.contains(&(self.hash_ids.len() as u32))
    }
}

pub(super) fn parse(text: &str) -> Result<Arrivals, Flaw> {
    let numbered = (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty());
    let lines: Vec<(usize, Line)> =
        numbered.map(|(line, text)| Ok((line, from_json(text, line)?))).collect::<Result<_, _>>()?;

    let block_tokens = block_tokens(&lines)?;
    let usual_unit = usual_unit(&lines);
    let mut sizer = Sizer::new(lines.iter().map(|(_, line)| u64::from(line.input_length)).sum());
    let arrival = |(line, Line { timestamp, input_length, output_length, hash_ids, model, text_blocks, .. })| {
        let unique = line as u64;
        let prompt = match (text_blocks, block_tokens) {
            (Some(pieces), _) => sizer.content(input_length, &pieces, unique),
            (None, Some(block_tokens)) => Content::new(input_length, block_tokens, hash_ids, unique),
            (None, None) => sizer.content(input_length, &Vec::from_iter(hash_ids.iter().map(|&id| (id, 1))), unique),
        };
        Arrival { line, timestamp, model: model.as_str().map(Into::into), prompt, output_tokens: output_length }
    };
    let uneven = "its hash_ids fit no one block size, so each prompt's new tokens are shared equally by its new ids";
    let notes = block_tokens.is_none().then(|| uneven.into()).into_iter().collect();
    Ok(Arrivals { requests: lines.into_iter().map(arrival).collect(), usual_unit, notes })
}

/// None if the ids stand for pieces of uneven size.
fn block_tokens(lines: &[(usize, Line)]) -> Result<Option<u32>, Flaw> {
    let misfits = |size| lines.iter().filter(move |(_, line)| !line.fits(size));
    let size = BLOCK_SIZES.into_iter().min_by_key(|&size| misfits(size).count()).unwrap_or(BLOCK_TOKENS);
    match misfits(size).next() {
        None => Ok(Some(size)),
        Some(_) if misfits(size).count() as f64 > (lines.len() as f64 * MAX_MISFITS).max(1.0) => Ok(None),
        Some((line, Line { hash_ids, input_length, .. })) => {
            let ids = hash_ids.len();
            Err(Flaw::at(*line, format!("{ids} hash_ids do not cover {input_length} tokens in blocks of {size}")))
        }
    }
}

/// A copy of Bailian's that was converted to milliseconds keeps its other fields, but has no fractions left.
fn usual_unit(lines: &[(usize, Line)]) -> TimeUnit {
    let is_bailian = lines.iter().all(|(_, line)| line.chat_id.is_some() && line.parent_chat_id.is_some());
    let mut numbers = lines.iter().filter_map(|(_, line)| line.timestamp.number());
    let has_fractions = numbers.any(|number| (number - number.round()).abs() > 1e-4);
    if is_bailian && has_fractions { TimeUnit::Seconds } else { TimeUnit::Milliseconds }
}

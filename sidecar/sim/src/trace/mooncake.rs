//! Mooncake's format: a JSON object on each line.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::record::{Flaw, deserialize_ids, deserialize_token_count};
use crate::{Content, Turn};

/// The tokens that a hash id stands for. Other publishers use the format with smaller blocks.
pub const BLOCK_TOKENS: u32 = 512;
const OTHER_BLOCK_TOKENS: [u32; 6] = [256, 128, 64, 32, 16, 1024];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record<Time = f64> {
    /// In milliseconds.
    pub timestamp: Time,
    #[serde(deserialize_with = "deserialize_token_count")]
    pub input_length: u32,
    #[serde(deserialize_with = "deserialize_token_count")]
    pub output_length: u32,
    /// Names each block of the prompt. Empty if the prompt shares nothing.
    #[serde(deserialize_with = "deserialize_ids")]
    pub hash_ids: Vec<u64>,
}

impl Record {
    fn fits(&self, block_tokens: u32) -> bool {
        let blocks = self.input_length / block_tokens..=self.input_length.div_ceil(block_tokens);
        self.hash_ids.is_empty() || blocks.contains(&(self.hash_ids.len() as u32))
    }
}

pub(super) fn parse(text: &str) -> Result<Vec<(usize, Turn)>, Flaw> {
    let lines = (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty());
    let parse = |(line, text)| Ok((line, serde_json::from_str(text).map_err(|error| Flaw::json(&error, line))?));
    let records: Vec<(usize, Record)> = lines.map(parse).collect::<Result<_, _>>()?;

    let mut sizes = [BLOCK_TOKENS].into_iter().chain(OTHER_BLOCK_TOKENS);
    let block_tokens = sizes.find(|&size| records.iter().all(|(_, record)| record.fits(size))).unwrap_or(BLOCK_TOKENS);
    let turn = |(line, record): (usize, Record)| {
        let Record { timestamp, input_length, output_length, ref hash_ids } = record;
        if !record.fits(block_tokens) {
            let ids = hash_ids.len();
            let problem = format!("{ids} hash_ids do not cover {input_length} tokens in blocks of {block_tokens}");
            return Err(Flaw { line, problem });
        }
        let pause = Duration::try_from_secs_f64(timestamp / 1e3)
            .map_err(|_| Flaw { line, problem: format!("timestamp {timestamp} is not a time in milliseconds") })?;
        let prompt = Content::new(input_length, block_tokens, record.hash_ids, line as u64);
        Ok((line, Turn { pause, prompt, output_tokens: output_length }))
    };
    records.into_iter().map(turn).collect()
}

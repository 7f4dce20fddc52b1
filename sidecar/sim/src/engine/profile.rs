//! The step times of one model on one kind of GPU, and the file that holds them.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::table::Table;
use crate::trace::from_json;

macro_rules! shipped {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../profiles/", $name, ".json")))),*] };
}

/// The first is the default.
const FILES: [(&str, &str); 9] = shipped![
    "llama-8b-h100",
    "llama-8b-h100-measured",
    "llama-8b-l40s",
    "qwen3-32b-2xh100",
    "llama-70b-4xh200",
    "qwen3-30b-a3b-h200",
    "gpt-oss-120b-2xh200",
    "qwen3-235b-8xh200",
    "deepseek-v3-8xh200"
];

#[expect(clippy::expect_used, reason = "the files are part of the source, and tests read them")]
static SHIPPED: LazyLock<[Profile; FILES.len()]> =
    LazyLock::new(|| FILES.map(|(name, text)| Profile::parse(name, text).expect("a shipped profile is valid")));

/// A profile as it is saved. Any other field only describes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProfileFile {
    pub kv_tokens: u64,
    pub prefill: PrefillTimes,
    pub decode: DecodeTimes,
}

/// `ms[i][j]` is one step that computes `new_tokens[j]` of a prompt, after `cached_tokens[i]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PrefillTimes {
    pub new_tokens: Vec<u32>,
    pub cached_tokens: Vec<u32>,
    pub ms: Vec<Vec<Option<f64>>>,
}

/// `ms[i][j]` is one step for `requests[j]` requests, each with `context_tokens[i]`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DecodeTimes {
    pub requests: Vec<u32>,
    pub context_tokens: Vec<u32>,
    pub ms: Vec<Vec<Option<f64>>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub name: String,
    pub kv_tokens: u64,
    pub prefill: Table,
    pub decode: Table,
}

impl Profile {
    /// That of [`Self::reference`].
    pub const REFERENCE_NAME: &str = FILES[0].0;

    pub fn shipped() -> &'static [Self] {
        &*SHIPPED
    }

    /// An 8B model on one H100.
    pub fn reference() -> &'static Self {
        &SHIPPED[0]
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        SHIPPED.iter().find(|profile| profile.name.eq_ignore_ascii_case(name))
    }

    /// Reads the JSON of a [`ProfileFile`]. An error names the field.
    pub fn parse(name: &str, text: &str) -> Result<Self, String> {
        let ProfileFile { kv_tokens, prefill, decode } =
            from_json(text, 1).map_err(|flaw| format!("line {}: {}", flaw.line.unwrap_or(1), flaw.problem))?;
        if kv_tokens == 0 {
            return Err("kv_tokens must be above 0".into());
        }
        let prefill =
            Table::new(("new_tokens", &prefill.new_tokens), ("cached_tokens", &prefill.cached_tokens), &prefill.ms);
        let decode = Table::new(("requests", &decode.requests), ("context_tokens", &decode.context_tokens), &decode.ms);
        Ok(Self {
            name: name.into(),
            kv_tokens,
            prefill: prefill.map_err(|problem| format!("prefill.{problem}"))?,
            decode: decode.map_err(|problem| format!("decode.{problem}"))?,
        })
    }
}

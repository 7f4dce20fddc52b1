//! What the readers of all formats share.

use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::time::Timestamp;

/// Far beyond any model's context. A larger count is a mistake, and would take the simulator hours.
const MAX_TOKENS: u32 = 20_000_000;

/// What is wrong with some file, or with one of its lines.
#[derive(Debug)]
pub struct Flaw {
    pub line: Option<usize>,
    pub problem: String,
}

impl Flaw {
    pub fn at(line: usize, problem: String) -> Self {
        Self { line: Some(line), problem }
    }

    pub fn overall(problem: String) -> Self {
        Self { line: None, problem }
    }
}

/// Parses JSON that begins on `first_line` of its file. An error names the field.
pub fn from_json<'a, T: Deserialize<'a>>(text: &'a str, first_line: usize) -> Result<T, Flaw> {
    let flaw = |error: &serde_json::Error, field: String| {
        let position = format!(" at line {} column {}", error.line(), error.column());
        let problem = error.to_string().replace(&position, &format!(" ({field}column {})", error.column()));
        Flaw::at(first_line + error.line().saturating_sub(1), problem)
    };
    let mut json = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        let field = error.path().iter().next().map(|_| format!("{}, ", error.path()));
        flaw(error.inner(), field.unwrap_or_default())
    })?;
    json.end().map_err(|error| flaw(&error, String::new()))?;
    Ok(value)
}

/// Checks a count of tokens. Data frames write whole numbers as `12.0`.
fn token_count(value: f64) -> Result<u32, String> {
    if value.fract() == 0.0 && (0.0..=f64::from(MAX_TOKENS)).contains(&value) {
        Ok(value as u32)
    } else {
        Err(format!("{value} is not a count of tokens (a whole number up to {MAX_TOKENS})"))
    }
}

pub fn parse_token_count(text: &str) -> Option<u32> {
    // `1.000` is a thousand in much of the world.
    let is_grouped = text.rsplit_once('.').is_some_and(|(_, fraction)| fraction.len() == 3);
    text.trim().parse().ok().filter(|_| !is_grouped).and_then(|value| token_count(value).ok())
}

/// Here and below, a number may be in quotes, as it is in JSON that was made from a table.
pub fn deserialize_token_count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    let value = Value::deserialize(deserializer)?;
    match value.as_f64() {
        Some(number) => token_count(number).map_err(D::Error::custom),
        None => value
            .as_str()
            .and_then(parse_token_count)
            .ok_or_else(|| D::Error::custom(format!("{value} is not a count of tokens"))),
    }
}

pub fn deserialize_timestamp<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let parsed =
        value.as_f64().map_or_else(|| value.as_str().unwrap_or_default().parse(), |n| Ok(Timestamp::Number(n)));
    parsed.map_err(|problem| D::Error::custom(format!("{value} is {problem}")))
}

pub fn deserialize_seconds<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).or(value.is_null().then_some(0.0));
    number
        .filter(|number| number.is_finite())
        .ok_or_else(|| D::Error::custom(format!("{value} is not a time in seconds")))
}

/// An id only has to differ from others. So it may be signed, as Python's hashes are, have a decimal point, or be text.
pub fn deserialize_ids<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u64>, D::Error> {
    let id = |value: &Value| {
        let exact = || value.as_f64().filter(|value| value.fract() == 0.0 && value.abs() < 2f64.powi(53));
        let signed = || value.as_i64().or_else(|| Some(exact()? as i64)).map(i64::cast_unsigned);
        let quoted = |text: &str| text.parse().ok().or_else(|| text.parse().ok().map(i64::cast_unsigned));
        let text = || value.as_str().map(|text| quoted(text).unwrap_or_else(|| xxh3_64(text.as_bytes())));
        value
            .as_u64()
            .or_else(signed)
            .or_else(text)
            .ok_or_else(|| D::Error::custom(format!("{value} is not a hash id")))
    };
    Option::<Vec<Value>>::deserialize(deserializer)?.iter().flatten().map(id).collect()
}

//! What the readers of all formats share.

/// Far beyond any model's context. A larger count is a mistake, and would take the simulator hours.
const MAX_TOKENS: u32 = 20_000_000;

/// What is wrong with a line of some file.
#[derive(Debug)]
pub struct Flaw {
    pub line: usize,
    pub problem: String,
}

impl Flaw {
    /// The error of parsing JSON that began on `first_line`.
    pub fn json(error: &serde_json::Error, first_line: usize) -> Self {
        let position = format!(" at line {} column {}", error.line(), error.column());
        let problem = error.to_string().replace(&position, &format!(" (column {})", error.column()));
        Self { line: first_line + error.line().saturating_sub(1), problem }
    }
}

/// Checks a count of tokens. Data frames write whole numbers as `12.0`.
pub fn token_count(value: f64) -> Result<u32, String> {
    if value.fract() == 0.0 && (0.0..=f64::from(MAX_TOKENS)).contains(&value) {
        Ok(value as u32)
    } else {
        Err(format!("{value} is not a count of tokens (a whole number up to {MAX_TOKENS})"))
    }
}

pub fn deserialize_token_count<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    token_count(serde::Deserialize::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

/// An id only has to differ from others, so it may be signed, as Python's hashes are, or have a decimal point.
pub fn deserialize_ids<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<u64>, D::Error> {
    let numbers: Option<Vec<serde_json::Number>> = serde::Deserialize::deserialize(deserializer)?;
    let id = |number: serde_json::Number| {
        let exact = || number.as_f64().filter(|value| value.fract() == 0.0 && value.abs() < 2f64.powi(53));
        let signed = || number.as_i64().or_else(|| Some(exact()? as i64)).map(i64::cast_unsigned);
        number.as_u64().or_else(signed).ok_or_else(|| serde::de::Error::custom(format!("{number} is not a hash id")))
    };
    numbers.into_iter().flatten().map(id).collect()
}

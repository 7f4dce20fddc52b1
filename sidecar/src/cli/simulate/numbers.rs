//! The numbers that the simulator's flags take.

use std::ops::RangeInclusive;

pub const KV_TOKENS: RangeInclusive<u64> = 16..=1_000_000_000;
pub const LOADS: RangeInclusive<f64> = 0.01..=10_000.0;
pub const MAX_PODS: u16 = 4096;

pub fn parse_load(text: &str) -> Result<f64, String> {
    parse_within(text, LOADS)
}

pub fn parse_speed(text: &str) -> Result<f64, String> {
    parse_within(text, 0.01..=1000.0)
}

pub fn parse_share(text: &str) -> Result<f64, String> {
    parse_within(text, 0.0..=1.0)
}

fn parse_within(text: &str, range: RangeInclusive<f64>) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
}

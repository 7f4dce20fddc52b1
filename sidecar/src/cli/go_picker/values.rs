//! Values as Go and Kubernetes write them.

use std::time::Duration;

use anyhow::{Context as _, anyhow, bail};

use crate::base::flags;

pub fn switch(text: &str) -> anyhow::Result<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Ok(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Ok(false),
        _ => bail!("expected true or false"),
    }
}

/// Go also takes a plus sign, a fraction with no digit before its point, and either letter mu.
pub fn duration(text: &str) -> anyhow::Result<Duration> {
    let text = text.trim_start_matches('+').replace(['\u{b5}', '\u{3bc}'], "u");
    flags::duration(&if text.starts_with('.') { format!("0{text}") } else { text }).map_err(|error| anyhow!(error))
}

/// A Kubernetes quantity, such as `5000`, `1e9`, `10k` or `1.5Gi`.
pub fn quantity(text: &str) -> anyhow::Result<u64> {
    let number = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let power = |units: [&str; 5]| units.iter().position(|unit| *unit == &text[number.len()..]).map(|at| at as i32);
    let binary = power(["", "Ki", "Mi", "Gi", "Ti"]).map(|power| 1024_f64.powi(power));
    let unit = binary.or(power(["", "k", "M", "G", "T"]).map(|power| 1000_f64.powi(power)));
    let value = unit.zip(number.parse::<f64>().ok()).map(|(unit, number)| unit * number).filter(|value| *value >= 0.0);
    Ok(value.context("expected a quantity, such as 5000 or 1Gi")?.ceil() as u64)
}

/// usher's flag and value for one of the Go picker's that has another name here.
pub fn counterpart(flag: &str, value: &str) -> anyhow::Result<(&'static str, String)> {
    Ok(match (flag, value) {
        ("metrics-port", _) => {
            ("metrics-listen", format!("0.0.0.0:{}", value.parse::<u16>().context("expected a port")?))
        }
        ("zap-encoder", "json") => ("log-format", value.into()),
        ("zap-encoder", "console") => ("log-format", "text".into()),
        ("zap-encoder", _) => bail!("expected json or console"),
        ("zap-log-level", "debug" | "info" | "error") => ("log-level", value.into()),
        ("zap-log-level", "panic") => ("log-level", "error".into()),
        _ => match value.parse::<u32>().ok().context("expected a verbosity, from 0 to 5")? {
            0..=3 => ("log-level", "info".into()),
            4 => ("log-level", "debug".into()),
            5.. => ("log-level", "trace".into()),
        },
    })
}

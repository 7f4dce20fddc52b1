//! `/debug/log-level`.

use serde::Deserialize;
use serde_json::json;
use warp::reply::Response;

use super::call::{Answer, Call, Problem, json};
use crate::base::log;

const BODY_LIMIT: usize = 1024;

#[derive(Deserialize)]
#[serde(untagged)]
enum Wish {
    Name(String),
    Object { level: String },
}

pub fn show() -> Response {
    json(&json!({"level": log::level().to_string()}))
}

pub async fn set(mut call: Call) -> Answer {
    call.parameters([])?;
    let body = call.body(BODY_LIMIT).await?;
    let text = String::from_utf8_lossy(&body);
    let text = text.trim_start_matches('\u{feff}');
    let (Wish::Name(name) | Wish::Object { level: name }) =
        serde_json::from_str(text).unwrap_or_else(|_| Wish::Name(text.into()));
    let hint = |error| Problem::invalid(format!(r#"{error}; send it as text, or as {{"level": "debug"}}"#));
    let from = log::level();
    let to = log::parse_level(&name).map_err(hint)?;
    if from != to {
        // The change is logged at the more verbose of the two levels, so that the log shows both why it went quiet and
        // why it spoke up.
        log::set_level(from.max(to));
        tracing::info!(%from, %to, "log level changed");
        log::set_level(to);
    }
    Ok(show())
}

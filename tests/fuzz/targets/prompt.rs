//! The prompt reader takes any bytes, agrees with serde_json, and gives equal values equal fingerprints.

#![no_main]

use std::fmt::Write as _;

use fastrand::Rng;
use serde_json::Value;
use usher_api::{
    Head,
    request::{Occasion, Writer, apply},
};
use usher_picker::{
    Prompt,
    intake::Body,
    intake::{Inspected, Intake},
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let body = Body::parse(bytes);
    if let Some(body) = &body {
        let prompt = body.fingerprint(None, false).0;
        assert!(prompt.blocks().is_sorted_by(|a, b| a.end < b.end));
    }

    let Ok(value @ Value::Object(_)) = serde_json::from_slice(bytes) else { return };
    let head = Head { method: "POST".into(), path: "/v1/completions".into(), ..Head::default() };
    let record = |_| Ok(Writer::NotOnRecord);
    if let Ok(Inspected { plan, .. }) =
        Intake::default().inspect(&head, (bytes, &Default::default()), Occasion::default(), record)
    {
        // Escapes can make a name six times as long, and a name that is too long is ignored.
        if value["model"].as_str().is_none_or(|name| name.len() < 128) {
            assert_eq!(plan.model.as_deref(), value["model"].as_str());
        }
        let mut edited = bytes.to_vec();
        apply(&mut edited, &plan.edits("", None));
        let edited: Value = serde_json::from_slice(&edited).expect("an edited body is JSON");
        assert!(edited["kv_transfer_params"].is_null() && edited["prompt"] == value["prompt"]);
    }

    // The input itself is no third spelling: it may repeat a key, or write a number in another way.
    let mut respelt = String::new();
    spell(&value, &mut Rng::with_seed(bytes.iter().copied().map(u64::from).sum()), &mut respelt);
    assert_eq!(fingerprint(&value.to_string()), fingerprint(&respelt), "{respelt}");
});

fn fingerprint(json: &str) -> Prompt {
    Body::parse(json.as_bytes()).expect("valid JSON is read").fingerprint(None, false).0
}

/// Writes `value` with its keys in any order, and any white space and escapes.
fn spell(value: &Value, rng: &mut Rng, json: &mut String) {
    json.push_str(["", " ", "\r\n\t"][rng.usize(..3)]);
    match value {
        Value::Object(members) => {
            let mut members: Vec<_> = members.iter().collect();
            rng.shuffle(&mut members);
            json.push('{');
            for (index, (key, value)) in members.into_iter().enumerate() {
                json.push_str(if index > 0 { " ," } else { "" });
                spell_string(key, rng, json);
                json.push(':');
                spell(value, rng, json);
            }
            json.push('}');
        }
        Value::Array(items) => {
            json.push('[');
            for (index, item) in items.iter().enumerate() {
                json.push_str(if index > 0 { "," } else { "" });
                spell(item, rng, json);
            }
            json.push(']');
        }
        Value::String(text) => spell_string(text, rng, json),
        literal => write!(json, "{literal}").unwrap(),
    }
}

fn spell_string(text: &str, rng: &mut Rng, json: &mut String) {
    let escaped_share = [0.0, 0.05, 0.5, 1.0][rng.usize(..4)];
    json.push('"');
    for character in text.chars() {
        if character < ' ' || matches!(character, '"' | '\\') || rng.f64() < escaped_share {
            character.encode_utf16(&mut [0; 2]).iter().for_each(|unit| write!(json, "\\u{unit:04X}").unwrap());
        } else {
            json.push(character);
        }
    }
    json.push('"');
}

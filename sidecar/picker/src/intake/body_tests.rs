use proptest::prelude::*;
use serde_json::{Value, json};
use usher_api::{
    Head,
    request::{Abridger, Occasion, Writer},
};

use super::*;
use crate::{
    base::{BLOCK_BYTES, MEDIA_BYTES, Request},
    intake::{
        Intake, MAX_DEPTH, MAX_VALUES,
        blocks::{LITERAL_BYTES, MAX_SHORT_BLOCKS},
    },
};

fn fingerprint(body: impl ToString) -> Prompt {
    let body = body.to_string();
    let model = serde_json::from_str(body.trim_start_matches('\u{feff}'))
        .ok()
        .and_then(|body: Value| Some(body["model"].as_str()?.to_owned()));
    Body::parse(body.as_bytes()).unwrap().fingerprint(model.as_deref(), false).0
}

fn shared_bytes(a: &Value, b: &Value) -> u32 {
    let (a, b) = (fingerprint(a), fingerprint(b));
    a.blocks().iter().zip(b.blocks()).take_while(|(a, b)| a == b).last().map_or(0, |(block, _)| block.end)
}

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn ascii_escaped(text: &str) -> String {
    text.encode_utf16().map(|unit| format!("\\u{unit:04X}")).collect()
}

#[test]
fn key_order_white_space_and_escapes_do_not_count() {
    let plain = r#"{"model":"m","messages":[{"role":"user","content":"é/😀\n"}]}"#;
    let other = "\u{feff} {\"messages\" : [ {\"c\\u006fntent\":\"\\u00e9\\/\\ud83d\\ude00\\u000A\",\r\n\"role\":\"user\"} ],\t\"model\":\"\\u006d\"}\n";
    assert_eq!(fingerprint(plain), fingerprint(other));
}

#[test]
fn the_next_turn_matches_all_of_the_last_in_every_api() {
    let (system, first, next) = ("Be brief. ".repeat(99), user("Hello"), user("And then?"));
    let turns = |field: &str, more: Value| {
        let (mut a, mut b) = (more.clone(), more);
        (a[field], b[field]) = (json!([first]), json!([first, {"role": "assistant", "content": "Hi"}, next]));
        (a, b)
    };
    let tools = json!([{"name": "f", "parameters": {"type": "object"}}]);
    for (a, b) in [
        turns("messages", json!({"tools": tools})),
        turns("messages", json!({"system": system})),
        turns("input", json!({"instructions": system, "text": {"format": {"type": "text"}}})),
        turns("input", json!({})),
    ] {
        assert!(fingerprint(&a).bytes() > 0);
        assert_eq!(shared_bytes(&a, &b), fingerprint(&a).bytes(), "{a}");
    }
}

#[test]
fn a_longer_completion_matches_all_but_the_last_block() {
    let text = "0123456789".repeat(200);
    assert_eq!(shared_bytes(&json!({"prompt": text}), &json!({"prompt": text + "more"})), 3 * BLOCK_BYTES);
    let ids = |count: u32| json!({"prompt": (0..count).collect::<Vec<_>>()});
    assert_eq!(shared_bytes(&ids(300), &ids(400)), 2 * BLOCK_BYTES);
    assert_eq!(fingerprint(ids(300)).bytes(), 300 * LITERAL_BYTES);
}

#[test]
fn the_model_the_salt_and_the_tools_each_start_a_new_chain() {
    let base = json!({"model": "a", "messages": [user("x".repeat(2000))]});
    for (field, value) in [
        ("model", json!("b")),
        ("cache_salt", json!("s")),
        ("extra_key", json!("k")),
        ("lora_path", json!("sql")),
        ("tools", json!([{"name": "f"}])),
    ] {
        let mut other = base.clone();
        other[field] = value;
        assert_eq!(shared_bytes(&base, &other), 0, "{field}");
    }
}

#[test]
fn an_image_is_told_from_another_and_weighs_the_same_at_any_size() {
    let chat = |data: String| json!({"messages": [user(json!([{"type": "image_url", "image_url": {"url": data}}]))]});
    let (a, b) = (chat("A".repeat(900_000) + "a"), chat("A".repeat(900_000) + "b"));
    assert!(shared_bytes(&a, &b) < BLOCK_BYTES);
    assert_eq!(fingerprint(&a).bytes(), fingerprint(chat("tiny".into())).bytes());
}

#[test]
fn what_clients_change_between_turns_does_not_count() {
    let marked = user(json!([{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]));
    let echoed = json!({"role": "user", "content": "Hello", "refusal": null});
    let expected = fingerprint(json!({"messages": [user("Hello")]}));
    assert_eq!(fingerprint(json!({"messages": [marked], "temperature": 1})), expected);
    assert_eq!(fingerprint(json!({"messages": [echoed], "tools": null})), expected);
}

#[test]
fn tiny_items_make_a_small_fingerprint() {
    let prompt = fingerprint(json!({"input": vec![json!({"a": ""}); 400_000]}));
    assert!(prompt.bytes() == 400_000 && prompt.blocks().len() < MAX_SHORT_BLOCKS + 1000);
}

#[test]
fn the_billing_line_is_dropped_where_vllm_drops_it() {
    let (line, rules) = (|n: u32| format!("x-anthropic-billing-header: cch={n};"), "Be brief. ".repeat(99));
    let part = |text: &str| json!({"type": "text", "text": text});
    let system = |content: Value| json!({"messages": [{"role": "system", "content": content}, user("Hi")]});
    let messages = |system: Value| json!({"system": system, "messages": [user("Hi")]});
    for (with, without) in [
        (messages(json!([part(&line(1)), part(&rules)])), messages(json!([part(&rules)]))),
        (messages(json!(line(2) + "\n" + &rules)), messages(json!(rules))),
        (system(json!(line(3) + "\n" + &rules)), system(json!(rules))),
        (system(json!([part(&line(4)), part(&rules)])), system(json!(rules))),
    ] {
        assert_eq!(fingerprint(&with), fingerprint(without), "{with}");
        let kept = Body::parse(with.to_string().as_bytes()).unwrap().fingerprint(None, true).0;
        assert!(kept.bytes() > fingerprint(with).bytes());
    }
    assert_ne!(fingerprint(json!({"messages": [user(line(1))]})), fingerprint(json!({"messages": [user(line(2))]})));
}

#[test]
fn every_kind_of_media_weighs_as_an_image_does() {
    let (data, url) = ("A".repeat(100_000), format!("data:image/png;base64,{}", "A".repeat(100_000)));
    for part in [
        json!({"image_url": url}),
        json!({"input_audio": {"data": data}}),
        json!({"type": "image_embeds", "image_embeds": data}),
        json!({"type": "input_video", "input_video": {"data": data}}),
        json!({"type": "computer_screenshot", "image_url": url}),
        json!({"type": "something_new", "where": url}),
    ] {
        let bytes = fingerprint(json!({"messages": [user(json!([part]))]})).bytes();
        assert!((MEDIA_BYTES..MEDIA_BYTES + 100).contains(&bytes), "{bytes}");
    }
    assert_eq!(fingerprint(json!({"text": "Hi", "image_data": data})).bytes(), MEDIA_BYTES + 2);
    assert!(fingerprint(json!({"tools": [{"properties": {"image_url": {"type": "string"}}}]})).bytes() < 100);
}

#[test]
fn the_first_prompt_of_a_list_is_indexed_and_the_rest_are_load() {
    for (list, first, rest) in [(json!(["abc", "de", "f"]), json!("abc"), 3), (json!([[1, 2], [3]]), json!([1, 2]), 4)]
    {
        let (list, first) = (fingerprint(json!({"prompt": list})), fingerprint(json!({"prompt": first})));
        assert_eq!((list.blocks(), list.unindexed), (first.blocks(), rest));
    }
}

#[test]
fn the_last_limit_on_the_output_counts() {
    assert_eq!(Body::parse(br#"{"max_tokens":1, "max_tokens" : 9}"#).unwrap().max_output_tokens(), Some(9));
}

#[test]
fn half_a_surrogate_pair_is_still_a_prompt() {
    assert_eq!(fingerprint(r#"{"prompt":"a\ud83d\u0062"}"#), fingerprint(json!({"prompt": "a\u{fffd}b"})));
}

#[test]
fn what_is_not_a_json_object_within_the_limits_is_no_body() {
    let nested = |depth| format!(r#"{{"prompt":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
    let many = |count| format!(r#"{{"prompt":[{}1]}}"#, "1,".repeat(count));
    assert!(Body::parse(nested(MAX_DEPTH).as_bytes()).is_some());
    assert!(Body::parse(many(MAX_VALUES - 4).as_bytes()).is_some());
    let broken = ["", "[]", "{", r#"{"a"}"#, r#"{"a":1,}"#, r#"{"a":"b"#, r#"{"a":"\"#, r#"{"a":"\u12g4"}"#, "{} x"];
    for text in broken.map(String::from).into_iter().chain([nested(MAX_DEPTH + 1), many(MAX_VALUES - 3)]) {
        assert!(Body::parse(text.as_bytes()).is_none(), "{text:.40}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_string_is_hashed_in_blocks_of_its_plain_bytes(text in "(?s)([a-z ]{0,90}|[\"\\\\\n\t]{1,9}|.{1,40}){0,60}") {
        let pieces = text.as_bytes().chunks(BLOCK_BYTES as usize);
        let expected = Prompt::chain(xxh3_64(b""), pieces.map(|piece| (chain_hash(0, xxh3_64(piece)), piece.len() as u32)));
        prop_assert_eq!(&fingerprint(json!({"prompt": text})), &expected);
        prop_assert_eq!(&fingerprint(format!(r#"{{"prompt":"{}"}}"#, ascii_escaped(&text))), &expected);
    }
}

/// The body comes in chunks of this size.
fn abridge(body: &[u8], chunk: usize) -> Option<(Vec<u8>, Omissions)> {
    let mut abridger = Abridger::default();
    for end in (chunk..body.len()).step_by(chunk).chain([body.len()]) {
        abridger.read(&body[abridger.position()..end], end == body.len())?;
    }
    Some(abridger.finish())
}

/// All that the sidecar makes of a body, under an alias that has it edit the model.
fn reading(body: (&[u8], &Omissions)) -> String {
    let mut intake = Intake::default();
    intake.rules.rewrites = serde_json::from_value(json!([{"rules": [{"targets": [{"modelRewrite": "b"}]}]}])).unwrap();
    let head = Head { method: "POST".into(), path: "/v1/chat/completions".into(), ..Head::default() };
    let it = intake.inspect(&head, body, Occasion::default(), |_| Ok(Writer::NotOnRecord)).unwrap();
    let request = Request { body_bytes: 0, ..it.request };
    format!("{:?}", (request, it.outline, it.plan.edits("a:1", None), it.plan.account(), it.plan.reading()))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn an_abridged_body_is_read_as_the_whole_one(
        texts in prop::collection::vec("(?s)(data:image/png;base64,)?([a-z ]{0,300}|[\"\\\\\n\\[{]{1,9}|.{1,40}){0,30}", 4),
        is_ascii: bool,
        chunk in 1..6000usize,
    ) {
        let quoted = |text: &String| if is_ascii { format!("\"{}\"", ascii_escaped(text)) } else { json!(text).to_string() };
        let [a, b, c, d] = [0, 1, 2, 3].map(|at| quoted(&texts[at]));
        let body = format!(
            r#"{{"system":{a},"messages":[{{"role":"user","content":{b}}},{{"content":[{{"url":{c}}}]}}],
                "model":"a","stream":true,"stream_options":{{"x":{d}}},"kv_transfer_params":{{"y":{a}}}}}"#
        );
        let (text, omissions) = abridge(body.as_bytes(), chunk).unwrap();
        prop_assert!(text.len() < 3 * LONG_STRING_BYTES + 700);
        prop_assert_eq!(reading((&text, &omissions)), reading((body.as_bytes(), &Omissions::default())));
    }
}

#[test]
fn a_body_that_abridging_would_change_or_not_shorten_is_left_whole() {
    let long = "x".repeat(5000);
    for body in [
        format!(r#"--form\r\n"{long}""#),
        format!(r#"{{"prompt":"{long}"#),
        format!(r#"{{"prompt":"{long}\uZZZZ"}}"#),
        format!(r#"{{"system":"x-anthropic-billing-header: 1\n{long}"}}"#),
        json!({"prompt": vec![1; 200_000]}).to_string(),
    ] {
        assert!(abridge(body.as_bytes(), 1000).is_none(), "{body:.40}");
    }
}

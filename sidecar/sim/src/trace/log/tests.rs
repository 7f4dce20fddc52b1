use std::path::Path;

use serde_json::{Value, json};

use crate::{Trace, trace::Reading};

/// For each request its time in milliseconds, its tokens, those that it shares with the first, and its output.
fn read_with(text: &str, reading: &Reading) -> Result<(Vec<[u32; 4]>, String), String> {
    let opened = Trace::open(Path::new("log"), reading, |_| Ok(text.as_bytes()));
    let (Trace::Arrivals(turns), notes) = opened.map_err(|error| error.to_string())? else { panic!("not arrivals") };
    let outline = turns.iter().map(|turn| {
        let shared = turn.prompt.blocks().zip(turns[0].prompt.blocks()).take_while(|(a, b)| a == b);
        [
            turn.pause.as_millis() as u32,
            turn.prompt.tokens(),
            shared.map(|(block, _)| block.1).sum(),
            turn.output_tokens,
        ]
    });
    Ok((outline.collect(), notes.join("\n")))
}

fn read(text: &str) -> Result<(Vec<[u32; 4]>, String), String> {
    read_with(text, &Reading::default())
}

/// Two turns of a conversation, each with its time in seconds, its messages and its counts.
fn lines(record: impl Fn(f64, Value, u32, u32) -> Value) -> String {
    let first = json!({"role": "user", "content": "Why are there tides? ".repeat(100)});
    let more = json!([first, {"role": "assistant", "content": "The moon."}, {"role": "user", "content": "Go on."}]);
    format!("{}\n\n{}\n", record(1_800_000_001.5, more, 560, 9), record(1_800_000_000.0, json!([first]), 512, 7))
}

const BOTH: [[u32; 4]; 2] = [[0, 512, 512, 7], [1500, 560, 512, 9]];

#[test]
fn the_same_conversation_reads_alike_from_each_kind_of_log() {
    let date = |time: f64| jiff::Timestamp::from_millisecond((time * 1e3) as i64).unwrap();
    let usage = |prompt, output| json!({"prompt_tokens": prompt, "completion_tokens": output});
    let logs = [
        lines(
            |time, messages, prompt, output| json!({"ts": time, "model": "m", "messages": messages, "usage": usage(prompt, output)}),
        ),
        lines(
            |time, messages, prompt, output| json!({"timestamp": date(time), "request": {"messages": messages}, "response": {"usage": usage(prompt, output)}}),
        ),
        lines(|time, messages, prompt, output| {
            let usage = json!({"input_tokens": 12, "cache_read_input_tokens": prompt - 12, "output_tokens": output});
            let (time, body) =
                (date(time).display_with_offset(jiff::tz::offset(2)).to_string(), json!({"usage": usage}));
            json!({"time": time, "request": {"body": json!({"messages": messages}).to_string()}, "response": {"body": body}})
        }),
        lines(|time, messages, prompt, output| {
            let start = json!({"message": {"usage": {"input_tokens": prompt, "output_tokens": 1}}});
            let stream =
                format!("event: a\ndata: {start}\n\ndata: {}\n\n", json!({"usage": {"output_tokens": output}}));
            json!({"start_time": time * 1e3, "request_body": json!({"input": messages}).to_string(), "response_body": stream})
        }),
        lines(|time, messages, prompt, output| {
            json!({"startTime": time, "messages": messages, "prompt_tokens": prompt, "completion_tokens": output,
                   "status": "success", "cache_hit": null, "model_parameters": {"tools": [{"name": "f"}]}})
        }),
        lines(|time, messages, prompt, output| {
            json!({"startTime": date(time), "messages": {}, "proxy_server_request": {"messages": messages},
                   "prompt_tokens": prompt, "completion_tokens": output, "cache_hit": "False", "response": "{}"})
        }),
    ];
    for log in logs {
        assert_eq!(read(&log).unwrap().0, BOTH, "{log}");
        let records: Value = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()).collect();
        let pretty = format!("{:#}\n{:#}", records[0], records[1]);
        for document in [records.to_string(), format!("{records:#}"), json!({"data": records}).to_string(), pretty] {
            assert_eq!(read(&document).unwrap().0, BOTH, "{document}");
        }
    }
}

#[test]
fn what_is_guessed_or_left_out_is_said() {
    let log = lines(|time, _, prompt, output| {
        let messages = json!([{"role": "user", "content": "redacted-by-litellm"}]);
        json!({"startTime": time, "messages": messages, "prompt_tokens": prompt, "completion_tokens": output})
    }) + r#"{"time": 1800000002, "path": "/health"}
            {"time": 1800000003, "prompt": "Hello", "status": 503}
            {"time": 1800000004, "prompt": "Hello", "cache_hit": true}
            {"time": 1800000005, "prompt": "Hello there, you", "max_tokens": 20}"#;
    let (requests, notes) = read(&log).unwrap();
    assert_eq!(requests, [[0, 512, 512, 7], [1500, 560, 0, 9], [5000, 4, 0, 20]]);
    for note in [
        "1 records have neither",
        "1 requests failed",
        "gateway's cache",
        "2 requests have no prompt",
        "no token counts",
    ] {
        assert!(notes.contains(note), "{notes}");
    }
}

#[test]
fn a_bad_line_is_named_and_its_prompt_is_not() {
    for (line, problem) in [
        (r#"{"time": 1, "prompt": "secret"#, "EOF while parsing"),
        (r#""secret""#, "it is not a JSON object"),
        (r#"{"prompt": "secret"}"#, "the request has no time in any of startTime"),
        (r#"{"time": "noon", "prompt": "secret"}"#, r#"time: "noon" is not a number, or a time"#),
        (r#"{"time": 1, "prompt": "secret", "usage": {"input_tokens": -1}}"#, "input_tokens: -1 is not a count"),
    ] {
        let error = read(&format!("\n{{\"time\": 0, \"prompt\": \"a\"}}\n{line}")).unwrap_err();
        assert!(error.starts_with(&format!("log, line 3: {problem}")) && !error.contains("secret"), "{error}");
    }
}

#[test]
fn of_a_long_log_the_busiest_stretch_is_kept() {
    let log = [0, 10, 20, 21, 22, 30].map(|time| json!({"time": time, "prompt_tokens": time + 1}).to_string());
    let (requests, notes) =
        read_with(&log.join("\n"), &Reading { most_requests: Some(3), ..Reading::default() }).unwrap();
    assert_eq!(requests.iter().map(|it| (it[0], it[1])).collect::<Vec<_>>(), [(0, 21), (1000, 22), (2000, 23)]);
    assert!(
        notes.ends_with("of its 6 requests the busiest 3 are replayed, which came within 2s, from 20s on"),
        "{notes}"
    );
}

#[test]
fn prompts_share_what_engines_had_cached_of_those_with_no_block_in_common() {
    let line = |(serial, cached): (usize, u32)| {
        let usage =
            json!({"prompt_tokens": 300, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": cached}});
        format!("{}\n", json!({"time": serial, "prompt": format!("{serial} ").repeat(600), "usage": usage}))
    };
    let log: String = [0, 48, 288, 288, 288, 48].into_iter().enumerate().map(line).collect();
    assert_eq!(read(&log).unwrap().0[5], [5000, 300, 48, 5]);
}

//! Responses in the forms that vLLM, SGLang, TGI and llama.cpp give them, cut into chunks of every size.

use std::time::Duration;

use usher_wire::{End, ResponseTracker};

const ROLE: &str =
    r#"data: {"id":"c","choices":[{"index":0,"delta":{"role":"assistant","content":""},"finish_reason":null}]}"#;
const TOKEN: &str = r#"data: {"id":"c","choices":[{"index":0,"delta":{"content":"Hi"},"finish_reason":null}]}"#;
const FINISH: &str = r#"data: {"id":"c","choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#;
const DONE: &str = "data: [DONE]";
const CREATED: &str = "event: response.created\ndata: {\"response\":{\"error\":null},\"type\":\"response.created\"}";
const TEXT_DELTA: &str = "event: response.output_text.delta\ndata: {\"delta\":\"Hi\"}";
const MESSAGE_START: &str = "event: message_start\ndata: {\"type\":\"message_start\"}";
const BLOCK_DELTA: &str = "event: content_block_delta\ndata: {\"type\":\"content_block_delta\"}";

/// Which event brought the first token, and how the response ended. Unless the server `closes`, the client leaves.
#[track_caller]
fn read(status: u16, events: &[&str], closes: bool) -> (Option<usize>, End) {
    let read = |cut: usize, line_end: &str| {
        let (mut tracker, mut first_token) = (ResponseTracker::new(true), None);
        tracker.begin(status);
        for (number, event) in events.iter().enumerate() {
            for chunk in format!("{event}\n\n").replace('\n', line_end).as_bytes().chunks(cut) {
                if tracker.chunk(chunk.len(), |range| &chunk[range]) {
                    assert_eq!(first_token.replace(number), None, "two first tokens");
                }
            }
        }
        if closes {
            tracker.complete();
        }
        (first_token, End { chunks: 0, reply_bytes: 0, ..tracker.end(Duration::ZERO, || 0) })
    };
    let whole = read(usize::MAX, "\n");
    for (cut, line_end) in [(1, "\n"), (7, "\r\n"), (5000, "\n")] {
        assert_eq!(read(cut, line_end), whole, "in chunks of {cut}");
    }
    whole
}

#[test]
fn the_first_token_is_the_first_event_with_output() {
    let long_instructions = format!("event: response.created\ndata: {{\"instructions\":\"{}\"}}", "x".repeat(20_000));
    let streams: [&[&str]; 11] = [
        &[ROLE, TOKEN],
        &[": keep-alive", "", r#"data: {"choices":[]}"#, TOKEN],
        &[ROLE, r#"data: {"choices":[{"delta":{"content":null,"reasoning_content":"Hm"}}]}"#],
        &[r#"data: {"choices":[{"delta":{"tool_calls":[]}}]}"#, r#"data: {"choices":[{"delta":{"tool_calls":[{}]}}]}"#],
        &[r#"data: {"choices":[{"text":""}]}"#, r#"data: {"choices":[{"text":"Hi"}]}"#],
        &[ROLE, FINISH],
        &[CREATED, "event: response.in_progress\ndata: {}", "event: response.output_item.added\ndata: {}", TEXT_DELTA],
        &[&long_instructions, "event: response.reasoning_text.delta\ndata: {}"],
        &[r#"data: {"type": "response.created"}"#, r#"data: {"type": "response.function_call_arguments.delta"}"#],
        &[MESSAGE_START, "event: ping\ndata: {}", "event: content_block_start\ndata: {}", BLOCK_DELTA],
        &[r#"data:{"index":1,"token":{"id":5,"text":"Hi"}}"#],
    ];
    for events in streams {
        assert_eq!(read(200, events, false).0, Some(events.len() - 1), "{events:?}");
    }
}

#[test]
fn a_whole_response_is_output_from_its_first_byte_unless_it_is_an_error() {
    for body in [r#"{"error":null,"output":[]}"#, "data is not a field here", "RIFF"] {
        let (first_token, end) = read(200, &[body], true);
        assert_eq!((first_token, end.status, end.complete), (Some(0), 200, true), "{body}");
    }
    assert_eq!(read(400, &[r#"{"error":{"message":"too long"}}"#], true).0, None);

    let (mut tracker, body) = (ResponseTracker::new(false), br#"{"error":{"message":"no","code":503}}"#);
    tracker.begin(200);
    assert!(!tracker.chunk(body.len(), |range| &body[range]));
    assert_eq!(tracker.end(Duration::ZERO, || 0).status, 503);
}

#[test]
fn an_error_event_is_a_failure_with_its_code() {
    for (error, status) in [
        (
            r#"data: {"error":{"message":"EngineCore encountered an issue","type":"InternalServerError","code":500}}"#,
            500,
        ),
        (r#"data: {"error": {"object": "error", "message": "too long", "code": 400}}"#, 400),
        (r#"data: {"object":"error","message":"busy","code":503}"#, 503),
        (r#"data:{"error":"Model is overloaded","error_type":"overloaded"}"#, 429),
        (r#"data:{"error":{"message":"Request failed during generation","http_status_code":424}}"#, 424),
        (r#"error: {"code":400,"message":"the request exceeds the context"}"#, 400),
        ("event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}", 529),
        ("event: response.failed\ndata: {\"response\":{\"error\":{\"code\":\"server_error\"}}}", 500),
        (r#"data: {"error":{"code":7}}"#, 500),
    ] {
        let (first_token, end) = read(200, &[ROLE, error, DONE], true);
        assert_eq!((first_token, end.status), (None, status), "{error}");
        assert_eq!(read(200, &[TOKEN, TOKEN, error], false).1.status, status, "{error}");
    }
}

#[test]
fn what_a_model_writes_is_neither_an_error_nor_an_end() {
    let quoting = r#"data: {"choices":[{"delta":{"content":"data: [DONE]\ndata: {\"error\":{\"code\":500}}"}}]}"#;
    let (_, end) = read(200, &[quoting, quoting], false);
    assert_eq!((end.status, end.complete), (200, false));
}

#[test]
fn a_stream_is_whole_at_its_last_event_and_not_before() {
    let completed = format!("event: response.completed\ndata: {{\"output\":\"{}\"}}", "x".repeat(20_000));
    let streams: [&[&str]; 3] = [
        &[TOKEN, DONE],
        &[CREATED, TEXT_DELTA, &completed],
        &[MESSAGE_START, BLOCK_DELTA, "event: message_stop\ndata: {}"],
    ];
    for events in streams {
        let ended = |events, closes| (read(200, events, closes).1.status, read(200, events, closes).1.complete);
        assert_eq!(ended(events, false), (200, true), "{events:?}");
        let cut_short = &events[..events.len() - 1];
        assert_eq!([ended(cut_short, false), ended(cut_short, true)], [(200, false), (502, true)], "{events:?}");
    }
    assert_eq!(read(200, &[": keep-alive"], true).1.status, 502);
    for has_no_last_event in [&[TOKEN, FINISH][..], &[r#"data:{"token":{"text":"Hi"}}"#]] {
        assert_eq!(read(200, has_no_last_event, true).1.status, 200);
    }
}

fn tracked(status: u16, chunks: &[&[u8]]) -> ResponseTracker {
    let mut tracker = ResponseTracker::new(true);
    tracker.begin(status);
    chunks.iter().for_each(|chunk| _ = tracker.chunk(chunk.len(), |range| &chunk[range]));
    tracker
}

#[test]
fn a_response_names_itself_however_it_is_cut() {
    let whole = br#"{"id": "resp_1","output":[{"id":"msg_1"}]}"#;
    let created = b"event: response.created\ndata: {\"response\":{\"id\":\"resp_1\",\"output\":[]}}\n\n";
    assert_eq!(tracked(200, &[whole]).response_id(), Some("resp_1"));
    assert_eq!(tracked(200, &created.chunks(3).collect::<Vec<_>>()).response_id(), Some("resp_1"));
    assert_eq!(tracked(200, &[&created[..52]]).response_id(), None);
}

#[test]
fn the_counts_in_message_start_are_kept_to_the_end() {
    let start = br#"event: message_start
data: {"type":"message_start","message":{"usage":{"cache_read_input_tokens":64,"input_tokens":36,"output_tokens":0}}}

"#;
    let delta = "event: content_block_delta\ndata: {}\n\n".repeat(500);
    let last = b"event: message_delta\ndata: {\"usage\":{\"output_tokens\":7}}\n\nevent: message_stop\ndata: {}\n\n";
    let usage = tracked(200, &[start, delta.as_bytes(), last]).end(Duration::ZERO, || 0).usage;
    assert_eq!((usage.prompt_tokens, usage.cached_tokens, usage.output_tokens), (Some(100), Some(64), Some(7)));

    let cut_short = tracked(200, &[start, &delta.as_bytes()[..400]]).end(Duration::ZERO, || 0).usage;
    assert_eq!((cut_short.prompt_tokens, cut_short.output_tokens), (Some(100), None));
}

#[test]
fn a_websocket_is_whole_if_it_ends_with_a_close_frame() {
    let is_whole = |last: &[u8]| tracked(101, &[b"\x81\x02hi", last]).end(Duration::ZERO, || 0x40).complete;
    assert!(is_whole(b"\x81\x01a\x88\x02\x03\xe8") && is_whole(b"\x88\x00") && !is_whole(b"\x81\x01a"));
}

#[test]
fn a_tool_call_is_seen_on_each_api() {
    let calls_tool = |events: &[&str], read_usage: bool| {
        let (mut tracker, body) = (ResponseTracker::new(read_usage), events.join("\n\n") + "\n\n");
        tracker.begin(200);
        body.as_bytes().chunks(7).for_each(|chunk| _ = tracker.chunk(chunk.len(), |range| &chunk[range]));
        tracker.calls_tool()
    };
    let (finish, usage) = (FINISH.replace("stop", "tool_calls"), r#"data: {"choices":[],"usage":{}}"#);
    assert!(calls_tool(&[TOKEN, &finish, DONE], false));
    assert!(calls_tool(&[TOKEN, &finish, usage, DONE], true));
    assert!(calls_tool(
        &[MESSAGE_START, "event: message_delta\ndata: {\"delta\":{\"stop_reason\": \"tool_use\"}}"],
        true
    ));
    assert!(calls_tool(&[CREATED, "event: response.function_call_arguments.done\ndata: {}"], true));
    assert!(calls_tool(&[r#"{"output":[{"type":"function_call"}]}"#], true));

    assert!(!calls_tool(&[TOKEN, FINISH, DONE], true));
    assert!(!calls_tool(&[r#"{"message":{"content":"a:\"tool_use\"","tool_calls":[],"function_call":null}}"#], true));
}

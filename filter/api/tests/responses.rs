//! Responses in the forms that vLLM, SGLang, TGI and llama.cpp give them, cut into chunks of every size.

use std::time::Duration;

use usher_api::response::{Cause, End, Hidden, Reading, Tracker, Usage};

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
        let (mut tracker, mut first_token) = (Tracker::default(), None);
        tracker.begin(status);
        for (number, event) in events.iter().enumerate() {
            for chunk in format!("{event}\n\n").replace('\n', line_end).as_bytes().chunks(cut) {
                if tracker.chunk(chunk.len(), false, || chunk).has_first_token {
                    assert_eq!(first_token.replace(number), None, "two first tokens");
                }
            }
        }
        if closes {
            tracker.complete();
        }
        (first_token, End { reply_bytes: 0, ..tracker.end(None, Duration::ZERO, || 0) })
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

    let (mut tracker, body) = (Tracker::default(), br#"{"error":{"message":"no","code":503}}"#);
    tracker.begin(200);
    assert!(!tracker.chunk(body.len(), false, || body).has_first_token);
    assert_eq!(tracker.end(None, Duration::ZERO, || 0).status, 503);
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

fn tracked(status: u16, chunks: &[&[u8]]) -> Tracker {
    let mut tracker = Tracker::new(Reading { is_stored: true, ..Reading::default() });
    tracker.begin(status);
    chunks.iter().for_each(|chunk| _ = tracker.chunk(chunk.len(), false, || chunk));
    tracker
}

#[test]
fn a_response_names_itself_however_it_is_cut() {
    let whole = br#"{"id": "resp_1","output":[{"id":"msg_1"}]}"#;
    let created = b"event: response.created\ndata: {\"response\":{\"id\":\"resp_1\",\"output\":[]}}\n\n";
    assert_eq!(tracked(200, &[whole]).take_id().as_deref(), Some("resp_1"));
    assert_eq!(tracked(200, &created.chunks(3).collect::<Vec<_>>()).take_id().as_deref(), Some("resp_1"));
    assert_eq!(tracked(200, &[&created[..52]]).take_id().as_deref(), None);
}

#[test]
fn the_counts_in_message_start_are_kept_to_the_end() {
    let start = br#"event: message_start
data: {"type":"message_start","message":{"usage":{"cache_read_input_tokens":64,"input_tokens":36,"output_tokens":0}}}

"#;
    let delta = "event: content_block_delta\ndata: {}\n\n".repeat(500);
    let last = b"event: message_delta\ndata: {\"usage\":{\"output_tokens\":7}}\n\nevent: message_stop\ndata: {}\n\n";
    let usage = tracked(200, &[start, delta.as_bytes(), last]).end(None, Duration::ZERO, || 0).usage;
    assert_eq!((usage.prompt_tokens, usage.cached_tokens, usage.output_tokens), (Some(100), Some(64), Some(7)));

    let cut_short = tracked(200, &[start, &delta.as_bytes()[..400]]).end(None, Duration::ZERO, || 0).usage;
    assert_eq!((cut_short.prompt_tokens, cut_short.output_tokens), (Some(100), None));
}

#[test]
fn a_websocket_is_whole_if_it_ends_with_a_close_frame() {
    let is_whole = |last: &[u8]| tracked(101, &[b"\x81\x02hi", last]).end(None, Duration::ZERO, || 0x40).complete;
    assert!(is_whole(b"\x81\x01a\x88\x02\x03\xe8") && is_whole(b"\x88\x00") && !is_whole(b"\x81\x01a"));
}

#[test]
fn a_tool_call_is_seen_on_each_api() {
    let calls_tool = |events: &[&str]| {
        let (mut tracker, body) = (Tracker::default(), events.join("\n\n") + "\n\n");
        tracker.begin(200);
        body.as_bytes().chunks(7).for_each(|chunk| _ = tracker.chunk(chunk.len(), false, || chunk));
        tracker.end(None, Duration::ZERO, || 0).called_tool
    };
    let (finish, usage) = (FINISH.replace("stop", "tool_calls"), r#"data: {"choices":[],"usage":{}}"#);
    assert!(calls_tool(&[TOKEN, &finish, DONE]));
    assert!(calls_tool(&[TOKEN, &finish, usage, DONE]));
    assert!(calls_tool(&[MESSAGE_START, "event: message_delta\ndata: {\"delta\":{\"stop_reason\": \"tool_use\"}}"]));
    assert!(calls_tool(&[CREATED, "event: response.function_call_arguments.done\ndata: {}"]));
    assert!(calls_tool(&[r#"{"output":[{"type":"function_call"}]}"#]));

    assert!(!calls_tool(&[TOKEN, FINISH, DONE]));
    assert!(!calls_tool(&[r#"{"message":{"content":"a:\"tool_use\"","tool_calls":[],"function_call":null}}"#]));
}

fn counts(input: u32, cached: Option<u32>, output: u32) -> Usage {
    Usage { prompt_tokens: Some(input), cached_tokens: cached, output_tokens: Some(output) }
}

#[test]
fn counts_are_found_wherever_they_stand_and_only_in_their_place() {
    let (ids, forged) = ("7,".repeat(50_000), r#"{"usage":{"prompt_tokens":1,"completion_tokens":1}}"#);
    for (body, expected) in [
        (
            format!(r#"{{"usage":{{"prompt_tokens":9,"completion_tokens":20}},"token_ids":[{ids}7]}}"#),
            counts(9, None, 20),
        ),
        (format!(r#"{{"usage":{{"input_tokens":9,"output_tokens":20}},"metadata":{forged}}}"#), counts(9, None, 20)),
        (r#"{"usage":{"total_tokens":900},"results":[{"index":0}]}"#.into(), counts(900, None, 0)),
        (
            r#"{"text":"a","meta_info":{"prompt_tokens":9,"cached_tokens":4,"completion_tokens":2}}"#.into(),
            counts(9, Some(4), 2),
        ),
        (r#"[{"meta_info":{"prompt_tokens":9}},{"meta_info":{"prompt_tokens":3}}]"#.into(), counts(12, None, 0)),
    ] {
        assert_eq!(read(200, &[&body], true).1.usage, expected, "{body:.90}");
    }
}

fn counted(index: u32, finish: &str, output: u32) -> String {
    let choice = format!(r#"{{"index":{index},"delta":{{"content":"Hi"}},"finish_reason":{finish}}}"#);
    format!(r#"data: {{"choices":[{choice}],"usage":{{"prompt_tokens":9,"completion_tokens":{output}}}}}"#)
}

#[test]
fn a_client_that_leaves_has_the_last_running_count_of_each_choice() {
    let mut tracker = Tracker::new(Reading { choices: 2, ..Reading::default() });
    let events = [counted(0, "null", 5), counted(1, "null", 7), counted(0, "null", 10)].join("\n\n") + "\n\n";
    tracker.begin(200);
    tracker.chunk(events.len(), false, || &events);
    assert_eq!(tracker.end(None, Duration::ZERO, || 0).usage, counts(9, None, 17));
}

#[test]
fn a_client_gets_only_the_counts_that_it_asked_for_however_the_stream_is_cut() {
    const TOTAL: &str = r#"data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":2}}"#;
    let long = |event: String| event.replace("Hi", &"Hi".repeat(9000));
    let choices = [long(counted(0, "null", 1)), counted(0, r#""stop""#, 2)];
    let bare = choices.clone().map(|event| format!("{}}}\n\n", event.split_once(r#","usage""#).unwrap().0)).concat();
    let stream = format!("{}\n\n{TOTAL}\n\n{DONE}\n\n", choices.join("\n\n"));
    for (hidden, total) in [(Hidden::AllCounts, String::new()), (Hidden::RunningCounts, format!("{TOTAL}\n\n"))] {
        for cut in [1, 7, 5000, usize::MAX] {
            let mut tracker = Tracker::new(Reading { hidden, choices: 1, ..Reading::default() });
            tracker.begin(200);
            let pass = |chunk: &[u8]| tracker.chunk(chunk.len(), false, || chunk).edited.unwrap_or(chunk.into());
            let got = String::from_utf8(stream.as_bytes().chunks(cut).flat_map(pass).collect()).unwrap();
            assert!(got == format!("{bare}{total}{DONE}\n\n"), "{hidden:?} in chunks of {cut}");
            assert_eq!(tracker.end(None, Duration::ZERO, || 0).usage, counts(9, None, 2));
        }
    }
}

#[test]
fn what_only_keeps_a_connection_alive_is_no_progress() {
    let mut tracker = tracked(200, &[TOKEN.as_bytes(), b"\n\n"]);
    let mut is_progress = |event: &str| tracker.chunk(event.len() + 2, false, || format!("{event}\n\n")).is_progress;
    let idle = [": keep-alive", "event: ping\ndata: {}", r#"data: {"type": "ping"}"#, "data:", ""];
    assert_eq!((idle.map(&mut is_progress), is_progress(TOKEN)), ([false; 5], true));
}

#[test]
fn an_error_names_the_request_s_own_model_or_its_length_or_neither() {
    let cause = |status, message: &str| {
        let body = format!(r#"{{"error":{{"message":"{message}"}}}}"#);
        tracked(status, &[body.as_bytes()]).end(Some("m"), Duration::ZERO, || 0).cause
    };
    assert_eq!(cause(404, "The model `m` does not exist."), Some(Cause::ModelNotFound));
    assert_eq!(cause(404, "The model `other` does not exist."), None);
    assert_eq!(cause(404, "Response with id 'The model m' not found."), None);
    assert_eq!(cause(500, "This model's maximum context length is 8192 tokens."), Some(Cause::TooLong));
}

#[test]
fn sglangs_streamed_refusals_of_a_prompt_are_the_clients_mistake() {
    let message = r#""message":"The input is longer than the model's context length.""#;
    let error = format!(r#"data: {{"type":"error","error":{{"type":"invalid_request_error",{message}}}}}"#);
    let failed =
        format!(r#"data: {{"type":"response.failed","response":{{"error":{{"code":"server_error",{message}}}}}}}"#);
    for events in [&[MESSAGE_START, &error, r#"data: {"type":"message_stop"}"#][..], &[CREATED, &failed]] {
        let (_, end) = read(200, events, true);
        assert_eq!((end.status, end.cause), (400, Some(Cause::TooLong)));
    }
}

#[test]
fn only_the_engines_own_words_say_that_a_rank_is_gone() {
    let cause = |message: &str| read(400, &[&format!(r#"{{"error":{{"message":"{message}"}}}}"#)], true).1.cause;
    let words = "data_parallel_rank 3 is out of range [0, 2).";
    assert_eq!([cause(words), cause(&format!("Invalid role: {words}"))], [Some(Cause::NoSuchRank), None]);
}

#[test]
fn the_counts_of_lines_of_json_are_in_the_last() {
    let lines =
        [r#"{"response":"Hi"}"#, r#"{"message":{"content":"you"}}"#, r#"{"prompt_eval_count":7,"eval_count":2}"#];
    let (_, end) = read(200, &lines, true);
    assert_eq!((end.usage.prompt_tokens, end.usage.output_tokens), (Some(7), Some(2)));
    assert_eq!(read(200, &lines[..2], false).1.estimated_output_tokens, 2);
}

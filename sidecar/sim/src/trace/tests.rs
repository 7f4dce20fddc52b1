use std::time::Duration;

use super::*;

fn open(text: &str) -> Result<Trace, String> {
    Trace::open(Path::new("t"), &Default::default(), |_| Ok(text.as_bytes()))
        .map(|(trace, _)| trace)
        .map_err(|error| error.to_string())
}

/// The pause in milliseconds, the prompt's tokens and the output's.
fn outline(turns: &[Turn]) -> Vec<(u128, u32, u32)> {
    turns.iter().map(|turn| (turn.pause.as_millis(), turn.prompt.tokens(), turn.output_tokens)).collect()
}

/// The requests and the notes.
fn read(text: &str, reading: &Reading) -> Result<(Vec<Turn>, String), String> {
    match Trace::open(Path::new("t"), reading, |_| Ok(text.as_bytes())).map_err(|error| error.to_string())? {
        (Trace::Arrivals(turns), notes) => Ok((turns, notes.join("\n"))),
        (Trace::Conversations(mut all), notes) => Ok((all.remove(0), notes.join("\n"))),
        _ => panic!("not a file"),
    }
}

/// Lines with these timestamps, and `more` fields.
fn timed(timestamps: [&str; 2], more: &str) -> String {
    let line = |at| format!(r#"{{"timestamp": {at}, "input_length": 9, "output_length": 1, "hash_ids": []{more}}}"#);
    timestamps.map(line).join("\n")
}

fn arrivals(text: &str) -> Vec<Turn> {
    let Trace::Arrivals(turns) = open(text).unwrap() else { panic!("not arrivals") };
    turns
}

fn shared_tokens(a: &Turn, b: &Turn) -> u32 {
    a.prompt.blocks().zip(b.prompt.blocks()).take_while(|(a, b)| a == b).map(|((_, tokens), _)| tokens).sum()
}

#[test]
fn mooncake_lines_come_in_any_order_with_blanks_and_extra_fields() {
    let turns = arrivals(
        r#"
        {"timestamp": 1700000000250, "input_length": 1100.0, "output_length": 7, "hash_ids": [1.0, 2, -4], "user": "é"}

        {"timestamp": 1700000000000, "input_length": 1030, "output_length": 5, "hash_ids": [1, 2, 3]}"#,
    );
    assert_eq!(outline(&turns), [(0, 1030, 5), (250, 1100, 7)]);
    assert_eq!(shared_tokens(&turns[0], &turns[1]), 1024);
}

#[test]
fn mooncakes_block_size_is_worked_out_from_the_ids() {
    let turns = arrivals(
        r#"{"timestamp": 0, "input_length": 48, "output_length": 1, "hash_ids": [1, 2, 3]}
           {"timestamp": 0, "input_length": 48, "output_length": 1, "hash_ids": [1, 2, 4]}"#,
    );
    assert_eq!(shared_tokens(&turns[0], &turns[1]), 32);
}

#[test]
fn azure_rows_read_the_same_after_a_spreadsheet() {
    let clean =
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.6805900,374,44\n2023-11-17 00:00:01,396,9";
    let saved = "Export\n\nNote; generated_tokens;Context Tokens;Timestamp\n\"a;b\";44;374.0;2023-11-16T23:59:59.68059Z\n\
                 ;;;\n;9; 396 ;2023-11-17 00:00:01+00:00\n";
    let turns = arrivals(clean);
    assert_eq!(outline(&turns), [(0, 374, 44), (1319, 396, 9)]);
    assert_eq!(shared_tokens(&turns[0], &turns[1]), 0);
    assert_eq!(arrivals(saved), turns);
}

#[test]
fn the_unit_of_time_is_worked_out_and_always_said() {
    let bailian = r#", "chat_id": 1, "parent_chat_id": -1"#;
    for (text, unit) in [
        (timed(["0", "2500"], ""), "milliseconds"),
        (timed(["0.25", "2.75"], bailian), "seconds"),
        (timed(["250.00000001", "2750"], bailian), "milliseconds"),
        (timed(["1700000000", "1700000002.5"], ""), "seconds"),
        (timed(["1700000000000000", "1700000002500000"], ""), "microseconds"),
        (timed(["1700000000000000000", "\"1700000002500000000\""], ""), "nanoseconds"),
    ] {
        let (turns, notes) = read(&text, &Reading::default()).unwrap();
        assert_eq!(turns[1].pause.as_millis(), 2500, "{text}");
        assert_eq!(notes, format!("timestamps are read as {unit}, which puts 2 requests in 2s 500ms"));
    }
}

#[test]
fn milliseconds_that_look_like_a_date_in_seconds_are_told_by_their_rate_and_the_doubt_is_said() {
    let line = |at| timed([at, at], "").lines().next().unwrap().to_owned();
    let burst = ["1700000000"; 9].into_iter().chain(["1700000002"]).map(line).collect::<Vec<_>>().join("\n");
    for (text, span_ms) in [(timed(["1700000000", "1700002500"], ""), 2500), (burst, 2000)] {
        let (turns, notes) = read(&text, &Reading::default()).unwrap();
        assert_eq!(turns.last().unwrap().pause.as_millis(), span_ms);
        assert!(notes.contains("give --time-unit"), "{notes}");
    }
}

#[test]
fn an_unlikely_rate_asks_for_the_unit_which_then_decides() {
    for (last, unit) in [("2.5", "s"), ("2500000", "us"), ("2500000000", "ns")] {
        let text = timed(["0", last], "");
        assert!(read(&text, &Reading::default()).unwrap().1.contains("give --time-unit"), "{text}");
        let (turns, notes) = read(&text, &Reading { time_unit: unit.parse().ok(), ..Reading::default() }).unwrap();
        assert_eq!((turns[1].pause.as_millis(), notes.contains("--time-unit")), (2500, false));
    }
}

#[test]
fn numbers_may_be_in_quotes_and_ids_may_be_text() {
    let plain = r#"{"timestamp": 5, "input_length": 1024, "output_length": 7, "hash_ids": [1, -2]}"#;
    let quoted = r#"{"timestamp": "5", "input_length": "1024", "output_length": "7", "hash_ids": ["1", "-2"]}"#;
    assert_eq!(arrivals(quoted), arrivals(plain));
    let turns = arrivals(&["\"9f\", \"a\"", "\"9f\", \"b\""].map(|ids| plain.replace("1, -2", ids)).join("\n"));
    assert_eq!(shared_tokens(&turns[0], &turns[1]), 512);
}

#[test]
fn ids_may_cover_uneven_blocks() {
    let line =
        |tokens, ids| format!(r#"{{"timestamp": 0, "input_length": {tokens}, "output_length": 1, "hash_ids": {ids}}}"#);
    let text = [line(4000, "[1, 2]"), line(4100, "[1, 2, 3]"), line(9000, "[1, 4]"), line(90, "[1, 2]")].join("\n");
    let (turns, notes) = read(&text, &Reading::default()).unwrap();
    assert_eq!([1, 2, 3].map(|other| shared_tokens(&turns[0], &turns[other])), [4000, 2000, 80]);
    assert!(notes.contains("fit no one block size"), "{notes}");
}

#[test]
fn a_recording_that_an_upgrade_continued_has_both_kinds_of_line() {
    let old = r#"{"timestamp":0,"input_length":700,"output_length":1,"hash_ids":[1,2]}"#;
    let new = |tokens, blocks| {
        format!(r#"{{"timestamp":9,"input_length":{tokens},"output_length":1,"hash_ids":[],"text_blocks":{blocks}}}"#)
    };
    let turns =
        arrivals(&[old.into(), old.into(), new(400, "[[5,300],[6,100]]"), new(500, "[[5,300],[7,9]]")].join("\n"));
    assert_eq!((shared_tokens(&turns[0], &turns[1]), shared_tokens(&turns[2], &turns[3])), (700, 288));
}

#[test]
fn burstgpt_counts_in_seconds_and_lists_its_failures_and_models() {
    let text = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n\
                3,a,400,20,420,API log\n9,a,0,0,0,API log\n40,b,1000,200,1200,Conversation log\n";
    let (turns, notes) = read(text, &Reading::default()).unwrap();
    assert_eq!(outline(&turns), [(0, 400, 20), (37_000, 1000, 200)]);
    assert!(notes.contains("left out: 1") && notes.contains(r#"("a", "b")"#), "{notes}");

    let only = |model: &str| read(text, &Reading { model: Some(model.into()), ..Reading::default() });
    assert_eq!(outline(&only("b").unwrap().0), [(0, 1000, 200)]);
    assert_eq!(only("c").unwrap_err(), r#"cannot read t: no request is for the model "c"; it names "a", "b""#);
}

#[test]
fn vidur_counts_in_seconds() {
    let (turns, _) =
        read("arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,3000,12\n7.5,41,7\n", &Reading::default()).unwrap();
    assert_eq!(outline(&turns), [(0, 3000, 12), (7500, 41, 7)]);
}

#[test]
fn an_agent_pauses_for_as_long_as_is_allowed_and_may_call_a_tool() {
    let text = r#"{"requests": [{"in": 64, "out": 1, "hash_ids": [1], "think_time": "99", "stop": "tool_use"},
        {"in": 64, "out": 1, "hash_ids": [1], "think_time": 1e30, "stop": null}]}"#;
    let (turns, _) = read(text, &Reading { max_pause: Duration::from_secs(300), ..Reading::default() }).unwrap();
    let turns: Vec<_> = turns.iter().map(|turn| (turn.pause.as_secs(), turn.prompt.gets_tool_call())).collect();
    assert_eq!(turns, [(99, true), (300, false)]);
}

#[test]
fn a_folder_holds_a_conversation_in_each_json_file() {
    let conversation = r#"{"block_size": 64, "requests": [
        {"in": 130, "out": 5, "hash_ids": [1, 2], "think_time": 0.0},
        {"type": "subagent", "requests": []},
        {"in": 200, "out": 6, "hash_ids": [1, 2, 3], "think_time": 99},
        {"in": 200001, "out": 7, "hash_ids": [1]},
        {"in": 64, "out": 8, "hash_ids": [1]}]}"#;
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [("a.json", conversation), ("._a.json", "junk"), ("LICENSE", "junk")] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let trace =
        Trace::open(folder.path(), &Default::default(), |path| fs::File::open(path)).map(|(trace, _)| trace).unwrap();
    assert_eq!(open(conversation).unwrap(), trace);
    let Trace::Conversations(all) = trace else { panic!("not conversations") };
    assert_eq!(outline(&all[0]), [(50, 130, 5), (30_000, 200, 6)]);
    assert_eq!(shared_tokens(&all[0][0], &all[0][1]), 128);
}

#[test]
fn a_bad_record_is_named_by_file_and_line() {
    let good = r#"{"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [1, 2]}"#;
    let third = |from, to| format!("{good}\n\n{}", good.replace(from, to));
    let table = |row| format!("TIMESTAMP,ContextTokens,GeneratedTokens\n\n{row}");
    for (text, problem) in [
        (third("]}", ""), "EOF while parsing"),
        (third("input_length", "input"), "missing field `input_length`"),
        (third("600", "-600"), "-600 is not a count of tokens"),
        (third("600", "\"many\""), "\"many\" is not a count of tokens (input_length, column"),
        (third("2]", "true]"), "true is not a hash id (hash_ids, column"),
        (third("]}", "]} x"), "trailing characters"),
        (third("600", "6000"), "2 hash_ids do not cover 6000 tokens"),
        (third(": 0", ": -1"), "timestamp -1 is not a time"),
        (third(": 0", ": 1700000000000"), "its time is over a year after that of line 1"),
        (table("11/12/2023 18:15,1,1"), "TIMESTAMP is \"11/12/2023 18:15\""),
        (table("2023-11-16 18:15:46,1.000,1"), "ContextTokens is \"1.000\""),
        (table("2023-11-16 18:15:46,1"), "GeneratedTokens is \"\""),
        ("{\"requests\": [\n\n{\"in\": 1, \"hash_ids\": [1]}]}".into(), "missing field `out`"),
    ] {
        let error = open(&text).unwrap_err();
        assert!(error.starts_with(&format!("t, line 3: {problem}")), "{error}");
    }
    assert_eq!(open("\n").unwrap_err(), "t holds no requests");
    assert!(open("a,b\n1,2").unwrap_err().contains("ContextTokens"));
}

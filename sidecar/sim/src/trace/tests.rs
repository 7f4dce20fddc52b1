use super::*;

fn open(text: &str) -> Result<Trace, String> {
    Trace::open(Path::new("t"), |_| Ok(text.into())).map_err(|error| error.to_string())
}

/// The pause in milliseconds, the prompt's tokens and the output's.
fn outline(turns: &[Turn]) -> Vec<(u128, u32, u32)> {
    turns.iter().map(|turn| (turn.pause.as_millis(), turn.prompt.tokens(), turn.output_tokens)).collect()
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
    let trace = Trace::open(folder.path(), |path| fs::read_to_string(path)).unwrap();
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

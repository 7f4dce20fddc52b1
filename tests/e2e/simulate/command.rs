use std::{fs, path::Path};

use serde_json::Value;
use tempfile::TempDir;
use usher_harness::usher;

const TRACE: &str = r#"{"timestamp": 0, "input_length": 2048, "output_length": 10, "hash_ids": [1, 2, 3, 4]}
{"timestamp": 5000, "input_length": 3072, "output_length": 10, "hash_ids": [1, 2, 3, 4, 5, 6]}
"#;

/// Standard output if it succeeds, and standard error if not.
pub fn simulate(trace: impl AsRef<Path>, flags: &str) -> Result<String, String> {
    let output = usher().args(["simulate", "--trace"]).arg(trace.as_ref()).args(flags.split(' ')).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

pub fn results(trace: impl AsRef<Path>, flags: &str) -> Vec<Value> {
    let mut report: Value = serde_json::from_str(&simulate(trace, &format!("{flags} --json")).unwrap()).unwrap();
    serde_json::from_value(report["results"].take()).unwrap()
}

pub fn saved(name: &str, bytes: impl AsRef<[u8]>) -> (TempDir, std::path::PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, bytes).unwrap();
    (folder, path)
}

#[test]
fn json_has_a_result_for_each_policy_in_the_order_given() {
    let (_folder, trace) = saved("trace.jsonl", TRACE);
    let results = results(trace, "--load 1 --pods 2 --jitter 0 --policy round-robin --policy usher");
    let figures = |row: &Value| serde_json::json!([row["policy"], row["requests"], row["hit_ratio"], row["slo_ratio"]]);
    assert_eq!(figures(&results[0]), serde_json::json!(["round-robin", 2, 0.0, 1.0]));
    assert_eq!(figures(&results[1]), serde_json::json!(["usher", 2, 0.4, 1.0]));
    let times = ["ttft_mean_ms", "ttft_p99_ms", "e2e_mean_ms"].map(|name| results[1][name].as_f64().unwrap().round());
    assert_eq!(times, [36.0, 46.0, 92.0]);
}

#[test]
fn the_table_compares_every_policy_unless_some_are_named() {
    let table = simulate("multi-turn", "--load 4 --pods 2").unwrap();
    assert!(table.starts_with("Simulated: 120 requests on 2 pods at load 4 (concurrent users)"), "{table}");
    for policy in ["usher", "round-robin", "least-request", "epp", "llm-d", "sglang", "lmetric", "dynamo"] {
        assert_eq!(table.lines().filter(|line| line.starts_with(policy)).count(), 2, "{table}");
    }
}

#[test]
fn each_flag_of_the_model_changes_the_results_and_nothing_else_does() {
    let run = |flags: &str| results("multi-turn", &format!("--load 40 --pods 2 --policy usher{flags}"));
    let plain = run("");
    assert_eq!(run(" --seed 1"), plain);
    let flags = ["seed 2", "prefill-speed 1,0.5", "decode-speed 2", "kv-tokens 90000", "non-streamed 0.5", "no-usage"];
    for flag in flags.into_iter().chain(["replicas 3"]) {
        assert_ne!(run(&format!(" --{flag}")), plain, "{flag}");
    }
    assert_ne!(run(" --replicas 3 --no-shared-state"), run(" --replicas 3"));
}

#[test]
fn the_best_split_is_the_one_with_the_lowest_end_to_end_time() {
    let flags = "--load 60 --pods 3 --best-split";
    let rows = results("multi-turn", flags);
    let splits: Vec<_> = rows.iter().map(|row| row["prefill_pods"].as_u64().unwrap()).collect();
    assert_eq!(splits, [0, 1, 2]);
    let time = |split: &u64| rows[*split as usize]["e2e_mean_ms"].as_f64().unwrap().to_bits();
    let verdict = match splits.into_iter().min_by_key(time).unwrap() {
        0 => "with no split.\n".into(),
        count => format!("with {count} prefill and {} decode pods.\n", 3 - count),
    };
    let table = simulate("multi-turn", flags).unwrap();
    assert!(table.ends_with(&verdict), "{table}");
}

#[test]
fn a_trace_saved_on_windows_reads_like_a_clean_one() {
    let windows = format!("\u{feff}{}", TRACE.replace('\n', "\r\n\r\n"));
    let encodings = [TRACE.into(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into_bytes()];
    let [clean, utf16, utf8] = encodings.map(|bytes| results(&saved("trace.txt", bytes).1, "--load 1 --policy usher"));
    assert_eq!([utf16, utf8], [clean.clone(), clean]);
}

#[test]
fn conversations_that_begin_in_a_quiet_spell_spread_out_once_it_ends() {
    let line = |timestamp: u32, ids: &[u32], output_length: u32| {
        let input_length = 512 * ids.len();
        let request = serde_json::json!({
            "timestamp": timestamp, "input_length": input_length, "output_length": output_length, "hash_ids": ids,
        });
        format!("{request}\n")
    };
    let conversation = |number: u32| {
        let ids = Vec::from_iter((0..4).chain((0..16).map(|block| 100 * (number + 1) + block)));
        let turn = |turn: u32| line(64_000 + 93 * number + 3000 * turn, &[&ids[..], &[10_000 + turn]].concat(), 150);
        line(2000 * number, &ids, 8) + &String::from_iter((0..100).map(turn))
    };
    let (_folder, trace) = saved("trace.jsonl", String::from_iter((0..32).map(conversation)));
    let rows = results(trace, "--load 1 --pods 4 --policy usher,round-robin");
    let [ours, plain] = [0, 1].map(|row| rows[row]["e2e_mean_ms"].as_f64().unwrap());
    assert!(ours < 1.1 * plain, "{ours} ms against {plain}");
}

#[test]
fn a_year_of_silence_in_a_trace_is_skipped() {
    let (_folder, trace) = saved("trace.jsonl", TRACE.replace("5000", "31000000000"));
    assert_eq!(results(trace, "--load 1 --pods 64 --policy epp")[0]["hit_ratio"], 0.4);
}

#[test]
fn past_capacity_targets_keep_more_on_time_than_a_cap_and_a_refusal_is_a_miss() {
    let line = |at: u32| {
        let tokens = if at.is_multiple_of(4) { 16_384 } else { 2048 };
        let ids = Vec::from_iter((0..tokens / 512).map(|block| at * 100 + block));
        format!(r#"{{"timestamp": {}, "input_length": {tokens}, "output_length": 50, "hash_ids": {ids:?}}}"#, at * 80)
            + "\n"
    };
    let (_folder, trace) = saved("trace.jsonl", (0..600).map(line).collect::<String>());
    let run = |flags: &str| results(&trace, &format!("--load 1 --pods 1 --time-unit ms --policy {flags}")).remove(0);
    let [plain, capped, waiting, refusing] =
        ["usher", "lmetric --max-in-flight 8", "usher --when-late wait", "usher --when-late refuse"].map(run);
    let share = |row: &Value, field: &str| row[field].as_f64().unwrap();
    let on_time = [&plain, &capped, &refusing].map(|row| share(row, "slo_ratio"));
    assert!(on_time.is_sorted() && on_time[2] > 1.5 * on_time[1], "{on_time:?}");
    assert!(waiting["refused"] == 0 && share(&waiting, "slo_ratio") > on_time[1], "{waiting}");
    for row in [&capped, &refusing] {
        assert!(
            share(row, "refused") > 0.0 && share(row, "slo_ratio") <= 1.0 - share(row, "refused") / 600.0 + 1e-9,
            "{row}"
        );
    }
    assert!((0.3..on_time[2]).contains(&share(&refusing, "slo_tokens")), "{refusing}");
}

#[test]
fn the_chart_has_a_line_for_each_policy_and_keeps_the_traces_name_as_text() {
    let (folder, trace) = saved("<a&b>.jsonl", TRACE);
    let chart = folder.path().join("chart.svg");
    simulate(trace, &format!("--load 1,2,4 --policy usher,epp --chart {}", chart.display())).unwrap();
    let svg = fs::read_to_string(chart).unwrap();
    assert_eq!((svg.matches("<polyline").count(), svg.matches("<circle").count()), (6, 18));
    assert!(svg.contains("&lt;a&amp;b&gt;.jsonl on 8 simulated pods") && !svg.contains("NaN"), "{svg}");
}

#[test]
fn a_mistake_is_named() {
    let (_folder, broken) = saved("broken.jsonl", format!("{TRACE}{{\"timestamp\": 1}}"));
    for (trace, flags, message) in [
        (broken.to_str().unwrap(), "--load 1", "broken.jsonl, line 3: missing field `input_length`"),
        ("absent.csv", "--load 1", "cannot read absent.csv"),
        ("multi-turn", "--load 0", "expected a number from 0.01 to 10000"),
        ("multi-turn", "--load NaN", "expected a number from 0.01 to 10000"),
        ("multi-turn", "--load 1 --pods 0", "--pods"),
        ("multi-turn", "--load 1 --policy fastest", "least-request"),
        ("multi-turn", "--load 1 --pods 2 --prefill-pods 2", "--prefill-pods must leave a pod to decode"),
        ("multi-turn", "--load 1 --chart chart.svg", "--chart needs several loads"),
        ("multi-turn", "--load 1,2 --pods 1,2 --chart chart.svg", "--chart shows one size of pool"),
        ("multi-turn", "--find min-pods", "needs the --load"),
        ("multi-turn", "--find max-load --load 1", "leave --load out"),
        ("multi-turn", "--load 1 --time-unit hours", "expected s, ms, us or ns"),
    ] {
        let error = simulate(trace, flags).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}

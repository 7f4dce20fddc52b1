//! `usher simulate --report`, from a gateway's log.

use std::{fs, path::Path};

use serde_json::{Value, json};
use usher_harness::browser::Browser;

use crate::command::{saved, simulate};

/// 600 requests, ten a second, from so many conversations in turn.
fn log(conversations: usize, tokens: u32) -> String {
    let line = |serial: usize| {
        let chat = serial * 7 / 3 % conversations + usize::from(conversations > 600) * serial;
        let messages = [format!("A secret document, number {chat}."), format!("Question {serial}?")];
        let messages =
            messages.map(|text| json!({"role": "user", "content": text.repeat(if text.len() > 20 { 99 } else { 1 })}));
        let usage = json!({"prompt_tokens": tokens, "completion_tokens": 20});
        json!({"time": serial as f64 / 10.0, "request": {"messages": messages}, "response": {"usage": usage}})
            .to_string()
    };
    (0..600).map(line).collect::<Vec<_>>().join("\n")
}

/// What it prints, and the page.
fn report(log: &Path, flags: &str) -> (String, String) {
    let page = log.with_file_name("report.html");
    let said = simulate(log, &format!("{flags} --report {}", page.display())).unwrap();
    (said, fs::read_to_string(page).unwrap())
}

#[test]
fn a_report_shows_the_gain_on_repeated_prompts_and_holds_none_of_them() {
    let (_folder, log) = saved("<b>.jsonl", log(61, 16_000));
    let (said, page) = report(&log, "--pods 4 --policy round-robin --json");
    let report: Value = serde_json::from_str(&said).unwrap();
    let figure = |list: &str, at: usize, name: &str| report[list][at][name].as_f64().unwrap();
    assert_eq!(report["verdict"][0], "usher does better than round-robin on this traffic.");
    assert!(figure("today", 0, "hit_ratio") > figure("today", 2, "hit_ratio") + 0.3, "{report}");
    assert!(figure("fewest_pods", 0, "pods") < figure("fewest_pods", 2, "pods"), "{report}");
    assert!(page.contains("&lt;b&gt;.jsonl") && page.contains("usher with targets") && page.contains("<svg"));
    assert!(!["secret", "<b>", "<script", "src=", "NaN"].iter().any(|text| page.contains(text)), "{page}");
}

#[test]
fn a_report_says_when_there_is_nothing_to_gain() {
    let (_folder, log) = saved("log.jsonl", log(100_000, 900));
    let (said, page) = report(&log, "--pods 1");
    assert!(said.starts_with("Simulated: There is nothing to gain: least-request does"), "{said}");
    assert!(page.contains("<h1>There is nothing to gain"));
    assert!(simulate(&log, "--report /no/such/folder/report.html").unwrap_err().contains("cannot write"));
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_report_loads_nothing_else_and_fits_a_narrow_window() {
    let (folder, log) = saved("log.jsonl", log(97, 4000));
    report(&log, "--pods 2");
    let mut browser = Browser::open(&format!("file://{}/report.html", folder.path().display())).await;
    browser.resize(400).await;
    browser.shows("tbody tr", 3).await;
    let is_whole =
        "performance.getEntriesByType('resource').length === 0 && document.documentElement.scrollWidth <= 400";
    assert_eq!((browser.evaluate(is_whole).await, browser.errors.len()), (true.into(), 0));
}

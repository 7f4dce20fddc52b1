use std::{fs, net::SocketAddr, path::Path};

use serde_json::Value;
use tempfile::TempDir;
use usher_harness::{Gateway, SimServer, chat, until, usher};

use crate::command::{results, simulate};

/// Each step takes so long that the machine's own delays are small beside it. A batch of over four does not fit.
const ENGINE: &str = r#"{"kv_tokens": 20000,
 "prefill": {"new_tokens": [16, 8192], "cached_tokens": [0, 8192], "ms": [[10, 200], [20, 300]]},
 "decode": {"requests": [1, 4], "context_tokens": [1024, 8192], "ms": [[10, 20], [15, null]]}}"#;

fn profile(server: SocketAddr, output: &Path, flags: &[&str]) -> Result<Value, String> {
    let run =
        usher().args(["profile", &format!("--url={server}"), "--output"]).arg(output).args(flags).output().unwrap();
    if !run.status.success() {
        return Err(String::from_utf8(run.stderr).unwrap());
    }
    Ok(serde_json::from_slice(&fs::read(output).unwrap()).unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_is_timed_and_its_profile_runs_in_the_simulator() {
    let folder = TempDir::new().unwrap();
    let [given, made] = ["given.json", "made.json"].map(|name| folder.path().join(name));
    fs::write(&given, ENGINE).unwrap();
    let engine = format!("--engine={}", given.display());
    let server = SimServer::start(&[&engine, "--jitter=0", "--slots=4", "--context-tokens=12000", "--api-key=k"]).await;
    let found = profile(server.address, &made, &["--api-key=k"]).unwrap();

    assert_eq!((&found["model"], &found["kv_tokens"]), (&"mock".into(), &20_000.into()));
    // Prefills are timed by the server's own counter.
    let prefill = |row: usize, column: usize| found["prefill"]["ms"][row][column].as_f64().map(f64::round);
    assert_eq!(
        [prefill(0, 0), prefill(0, 6), prefill(1, 0), prefill(1, 6)],
        [Some(10.0), Some(200.0), Some(20.0), None]
    );
    let decode = |row: usize, column: usize| found["decode"]["ms"][row][column].as_f64();
    assert!(decode(0, 0) < decode(0, 1) && decode(0, 0) > Some(5.0) && decode(0, 2).is_none(), "{found}");
    assert!(decode(2, 0).is_some() && decode(2, 1).is_none(), "{found}");

    let rows = results("multi-turn", &format!("--policy usher --load 2 --engine {}", made.display()));
    assert!(rows[0]["e2e_mean_ms"].is_number());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_cannot_be_timed_is_refused_for_its_reason() {
    let folder = TempDir::new().unwrap();
    let output = folder.path().join("made.json");
    for (quirk, flags, expected) in [
        ("--api-key=k", &[][..], "401"),
        ("--page=absent", &[], "give --kv-tokens"),
        ("--page=stuck", &[], "busy with 7 other requests"),
        ("--no-prefix-caching", &["--max-context=8192"], "must have prefix caching on"),
        ("--jitter=0", &["--model=other"], "404"),
    ] {
        let server = SimServer::start(&[quirk, "--prefill-speed=4"]).await;
        let error = profile(server.address, &output, flags).unwrap_err();
        assert!(error.contains(expected) && !output.exists(), "{quirk}: {error}");
    }
}

#[test]
fn an_engine_is_a_name_or_a_file_as_an_editor_saves_it() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("engine.json");
    let e2e = |engine: &str| {
        results("multi-turn", &format!("--policy usher --load 4 --engine {engine}"))[0]["e2e_mean_ms"].as_f64()
    };
    let error = |engine: &str| simulate("multi-turn", &format!("--load 4 --engine {engine}")).unwrap_err();
    let path = file.to_str().unwrap();

    assert!(e2e("llama-8b-l40s") > e2e("llama-8b-h100").map(|ms| 3.0 * ms));
    assert!(error("llama-9b").contains("neither a file nor one of llama-8b-h100, "));
    fs::write(&file, ENGINE).unwrap();
    let clean = e2e(path);
    fs::write(&file, format!("\u{feff}{}", ENGINE.replace('\n', "\r\n"))).unwrap();
    assert_eq!(e2e(path), clean);
    fs::write(&file, ENGINE.replace("[1, 4]", "[4, 1]")).unwrap();
    assert!(error(path).contains("decode.requests must be a list of rising numbers"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_counts_the_errors_of_its_predictions() {
    let server = SimServer::start(&[]).await;
    let gateway = Gateway::builder().endpoints([server.address]).start().await;
    until("a prediction to be judged", async || {
        let mut request = chat([format!("{} {}", fastrand::u64(..), "word ".repeat(1000))]);
        request["stream"] = true.into();
        gateway.post(&request).await;
        gateway.metric("usher_ttft_prediction_error_ratio_count").await > 0.0
            && gateway.metric("usher_tpot_prediction_error_ratio_count").await > 0.0
    })
    .await;
}

//! A tenant's key, through the official clients, to a real vLLM that has a key of its own.

use std::{fs, process::Command};

use serde_json::{Value, json};
use usher_api::tenants::KeyHash;
use usher_harness::{Gateway, gateway::CONFIG_FILE, usher, vllm::Vllm};

use crate::{MODEL, here, installed, output_of};

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn a_key_works_is_limited_and_is_revoked_and_the_report_equals_the_engines_counters() {
    let (server, own) = (Vllm::with(&["--api-key=theirs"], &[]).await, tempfile::NamedTempFile::new().unwrap());
    fs::write(&own, "theirs").unwrap();
    let config = |keys: &[String]| json!({"tenants": {"a": {"keys": keys, "limits": {"tokensPerMinute": 4000}}}});
    let builder = Gateway::builder().endpoints([server.address]).env("USHER_MODEL_SERVER_API_KEY_FILE", own.path());
    let gateway = builder.config(config(&[KeyHash::of(b"mine").to_string()])).start().await;
    let outcomes = |count: &str| -> Vec<Value> {
        let mut clients = Command::new(installed("client").join("bin/python"));
        clients.env_clear().arg(here().join("tenants.py")).args([
            MODEL,
            &format!("http://{}", gateway.listen),
            "mine",
            count,
        ]);
        output_of(&mut clients).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    };

    let served = outcomes("7");
    println!("{}", json!(served));
    for of_client in served.chunks(7) {
        assert!(of_client.iter().all(|it| it["status"] == 200) && of_client.iter().any(|it| it["retries"] != 0));
    }
    fs::write(gateway.dir.path().join(CONFIG_FILE), config(&[]).to_string()).unwrap();
    gateway.sidecar.logs("config reloaded").await;
    assert_eq!(outcomes("1"), [(); 2].map(|()| json!({"status": 401, "retries": 0})));

    let report = output_of(usher().args(["usage", "--json", "--by=tenant", "--debug-url", &gateway.debug.to_string()]));
    println!("{report}");
    let row = serde_json::from_str::<Value>(&report).unwrap()["rows"][0].take();
    for (ours, theirs) in [
        ("requests", "vllm:request_success_total"),
        ("input_tokens", "vllm:prompt_tokens_total"),
        ("cached_tokens", "vllm:prefix_cache_hits_total"),
        ("output_tokens", "vllm:generation_tokens_total"),
    ] {
        assert_eq!(row[ours].as_f64(), Some(server.metric(theirs).await), "{ours}");
    }
}

//! What each of usher's features costs through both front ends, at sizes that are ten times apart.

use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use memchr::memmem;
use serde_json::{Value, json};
use usher_harness::valkey::Valkey;

use crate::{
    CLIENTS, KB, PODS, WARM_UP, backend,
    contender::{self, Contender, EXT_PROC, USHER},
    load::{Api, CHAT_API, Load},
    measure,
    report::quantile,
};

const SIZES_KB: [usize; 3] = [3, 200, 2000];

const MESSAGES: Api = Api { path: "/v1/messages", convert: std::convert::identity };
const RESPONSES: Api = Api { path: "/v1/responses", convert: |chat| replaced(&chat, r#""messages""#, r#""input""#) };
const COMPLETIONS: Api = Api { path: "/v1/completions", convert: |chat| as_one_text(&chat, "prompt") };
const EMBEDDINGS: Api = Api { path: "/v1/embeddings", convert: |chat| as_one_text(&chat, "input") };
const ALIAS: Api = Api { convert: |chat| replaced(&chat, r#""mock""#, r#""alias""#), ..CHAT_API };

fn replaced(body: &[u8], old: &str, new: &str) -> Bytes {
    let at = memmem::find(body, old.as_bytes()).unwrap();
    [&body[..at], new.as_bytes(), &body[at + old.len()..]].concat().into()
}

fn as_one_text(chat: &[u8], field: &str) -> Bytes {
    json!({"model": "mock", field: String::from_utf8_lossy(chat)}).to_string().into()
}

fn rewrite(targets: &Value) -> Value {
    json!({"modelRewrites": [{"name": "r", "rules": [{"matches": [{"model": {"value": "alias"}}], "targets": targets}]}]})
}

pub async fn measure_each(chosen: &str, rounds: usize, time: Duration) {
    let pods = join_all((0..PODS).map(|_| backend::start())).await;
    let (prefiller, store) = (backend::start().await, Valkey::start().await);
    let weighted = json!({"modelRewrite": "mock", "weight": 1});
    let targets =
        json!({"objectives": {"chat": {"ttft": "10s", "ttftPer1k": "1s", "tpot": "1s"}}, "defaultObjective": "chat"});
    let split = format!("--remote-prefill=always --prefill-endpoints={prefiller} --disaggregation=PROTOCOL");
    let shared = format!("--state-url={}", store.url());
    let features = [
        ("chat", &CHAT_API, json!({}), ""),
        ("messages", &MESSAGES, json!({}), ""),
        ("responses", &RESPONSES, json!({}), ""),
        ("completions", &COMPLETIONS, json!({}), ""),
        ("embeddings", &EMBEDDINGS, json!({}), ""),
        ("alias", &ALIAS, rewrite(&json!([{"modelRewrite": "mock"}])), ""),
        ("canary", &ALIAS, rewrite(&json!([weighted, weighted])), ""),
        ("budgets", &CHAT_API, contender::tenants(), ""),
        ("targets", &CHAT_API, targets, ""),
        ("disaggregation", &CHAT_API, json!({}), &split),
        ("replicas", &CHAT_API, json!({}), &shared),
        ("shared-budgets", &CHAT_API, contender::tenants(), &shared),
    ];
    println!("| CPU µs a request of {SIZES_KB:?} KB | {USHER} | {EXT_PROC} |\n|---|---|---|");
    for (name, api, config, flags) in features {
        if chosen != "all" && !chosen.split(',').any(|one| one == name) {
            continue;
        }
        print!("| {name} |");
        for (front_end, protocol) in [(USHER, "vllm"), (EXT_PROC, "llm-d")] {
            let flags = Vec::from_iter(flags.replace("PROTOCOL", protocol).split_whitespace().map(String::from));
            let usher = Contender::usher(front_end, &pods, &config, &flags).await;
            for size in SIZES_KB {
                let load = Load::of_api(api, usher.address, size * KB, false);
                load.flat_out(CLIENTS, WARM_UP).await;
                let mut cpu = Vec::new();
                for _ in 0..rounds {
                    cpu.push(measure(&usher, load.flat_out(CLIENTS, time)).await.cpu_us_a_request.iter().sum());
                }
                print!(" {:.0}", quantile(&cpu, 0.5));
            }
            print!(" |");
        }
        println!();
    }
}

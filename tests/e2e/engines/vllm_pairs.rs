//! Two real vLLMs that exchange a cache over NIXL.

use std::{net::SocketAddr, process::Command};

use serde_json::json;
use usher_harness::{Gateway, Process, client, free_address, gateway::Builder, vllm::Vllm};

use crate::{MODEL, isolated};

const NEEDS: [&str; 3] = ["vllm", "model", "nixl"];

/// Without this vLLM takes no budget for thinking.
const REASONING: &str = r#"--reasoning-config={"reasoning_start_str":"<think>","reasoning_end_str":"</think>"}"#;

async fn start(role: &str) -> Vllm {
    let connector = json!({"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu", "kv_connector_extra_config": {"num_threads": 0}});
    let port = free_address().port().to_string();
    let variables = [
        ("VLLM_NIXL_SIDE_CHANNEL_HOST", "127.0.0.1"),
        ("VLLM_NIXL_SIDE_CHANNEL_PORT", &port),
        ("UCX_TLS", "tcp,self"),
        ("UCX_NET_DEVICES", "lo"),
        ("UCX_TCP_AF_PRIO", "inet"),
    ];
    let transfer = format!("--kv-transfer-config={connector}");
    Vllm::with(&[&transfer, "--max-num-batched-tokens=8192", "--enable-scale-out", REASONING], &variables).await
}

fn gateway(protocol: &str, prefiller: &Vllm, decoder: SocketAddr) -> Builder {
    let flags = [
        "--disaggregation",
        protocol,
        "--remote-prefill=always",
        "--prefill-endpoints",
        &prefiller.address.to_string(),
    ];
    Gateway::builder().endpoints([decoder]).serve(flags)
}

/// Sends a new prompt. Returns its tokens, those that the decoder took as cached, and those of them that it found right.
async fn ask(gateway: &Gateway, decoder: &Vllm, path: &str, stream: bool) -> [u32; 3] {
    let text = Vec::from_iter((0..200).map(|_| fastrand::u16(..).to_string())).join(" ");
    let mut body = match path {
        "/v1/completions" => json!({"prompt": text, "max_tokens": 4}),
        "/v1/responses" => json!({"input": text, "max_output_tokens": 4}),
        "/inference/v1/generate" => {
            json!({"token_ids": Vec::from_iter((0..500).map(|_| fastrand::u16(..40_000))), "sampling_params": {"max_tokens": 4}})
        }
        "/v1/messages" if stream => {
            let thinking = json!({"type": "enabled", "budget_tokens": 1024});
            json!({"messages": [{"role": "user", "content": text}], "max_tokens": 1025, "thinking": thinking})
        }
        _ => json!({"messages": [{"role": "user", "content": text}], "max_tokens": 4}),
    };
    (body["model"], body["stream"]) = (json!(MODEL), json!(stream));
    let reply = gateway.send(client::post_to(path, &body, &[])).await;
    assert!(reply.status == 200 && !reply.text().contains("\"error\":{"), "{path}: {}", reply.text());
    let log = decoder.process.log();
    let counts = log.rsplit_once("KV_CHECK ").unwrap().1.split_whitespace().take(3).map(|count| count.parse().unwrap());
    Vec::from_iter(counts).try_into().unwrap()
}

async fn exchange_on(gateway: &Gateway, decoder: &Vllm, paths: &[&str]) {
    for (path, stream) in paths.iter().flat_map(|path| [(path, false), (path, true)]) {
        let [tokens, cached, right] = ask(gateway, decoder, path, stream).await;
        println!(
            "{path}, stream {stream}: {tokens} tokens, of which the decoder received {cached}, and {right} were right"
        );
        assert_eq!([cached, right], [tokens - 1; 2]);
    }
    gateway.settled().await;
}

#[tokio::test]
#[ignore = "downloads vLLM, torch, NIXL and a model: 3.7 GB on disk"]
async fn the_decoder_gets_the_right_cache_on_each_api_and_works_alone_without_its_prefiller() {
    if !isolated(&NEEDS) {
        return;
    }
    let (prefiller, decoder) = tokio::join!(start("kv_producer"), start("kv_consumer"));
    let gateway = gateway("vllm", &prefiller, decoder.address).start().await;
    let paths = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/inference/v1/generate"];
    exchange_on(&gateway, &decoder, &paths).await;
    drop(prefiller);
    assert_eq!(ask(&gateway, &decoder, "/v1/completions", true).await[1], 0);
}

#[tokio::test]
#[ignore = "also needs $LLM_D_SIDECAR_BIN, a build of llm-d-router's cmd/pd-sidecar"]
async fn so_it_does_behind_llm_d_s_routing_sidecar() {
    let program = std::env::var_os("LLM_D_SIDECAR_BIN").expect("set LLM_D_SIDECAR_BIN");
    if !isolated(&NEEDS) {
        return;
    }
    let (prefiller, front) = (start("kv_producer"), free_address());
    let (prefiller, decoder) = tokio::join!(prefiller, start("kv_consumer"));
    let mut command = Command::new(program);
    command.env_clear().args(["--secure-proxy=false", "--kv-connector=nixlv2", &format!("--port={}", front.port())]);
    let mut sidecar =
        Process::spawn("pd-sidecar", command.arg(format!("--model-server-port={}", decoder.address.port())));
    sidecar.listens_on(front).await;
    let gateway = gateway("llm-d", &prefiller, front).start().await;
    exchange_on(&gateway, &decoder, &["/v1/chat/completions", "/v1/completions"]).await;
}

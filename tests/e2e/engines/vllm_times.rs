//! The parts of a request's time, beside the client's own clock and vLLM's own counters.

use std::time::Instant;

use futures::future::join_all;
use serde_json::json;
use usher_harness::{Gateway, client, vllm::Vllm};

use crate::{MODEL, isolated};

const PARTS: [&str; 4] = ["usher_wait_ms", "engine_wait_ms", "prefill_ms", "decode_ms"];

#[tokio::test]
#[ignore = "downloads vLLM, torch and a model: 3.5 GB on disk"]
async fn the_parts_of_a_requests_time_add_up_to_the_clients_own() {
    if !isolated(&["model", "vllm"]) {
        return;
    }
    let server = Vllm::with(&["--max-num-seqs=4"], &[("NO_GPU_COSTS", "20,0.2,0,0.1,0")]).await;
    let gateway = Gateway::builder().endpoints([server.address]).start().await.knows_models().await;
    let send = async |serial: usize| {
        let text = format!("{serial} {}", "Why are there two tides a day? ".repeat(20 + serial * 37 % 200));
        let messages = json!([{"role": "user", "content": text}]);
        let body = json!({"model": MODEL, "messages": messages, "max_tokens": 30, "stream": !serial.is_multiple_of(4)});
        let (request, sent) = (client::post(&body, &[("x-request-id", &serial.to_string())]), Instant::now());
        assert_eq!(gateway.send(request).await.status, 200);
        sent.elapsed().as_secs_f64() * 1e3
    };
    let mut clients = Vec::new();
    for at_once in [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 4, 12, 24] {
        clients.extend(join_all((clients.len()..clients.len() + at_once).map(send)).await);
    }
    gateway.settled().await;

    let (mut sums, mut worst) = ([0.0; 4], 0.0_f64);
    for pick in gateway.picks().await {
        let parts = PARTS.map(|part| pick["times"][part].as_f64().unwrap());
        let client = clients[pick["request_id"].as_str().unwrap().parse::<usize>().unwrap()];
        worst = worst.max((parts.iter().sum::<f64>() / client - 1.0).abs());
        sums = std::array::from_fn(|part| sums[part] + parts[part]);
    }
    println!("The sums were within {:.1}% of the clients' times", 100.0 * worst);
    for (part, counter) in [(1, "queue"), (2, "prefill"), (3, "decode")] {
        let engine = 1e3 * server.metric(&format!("vllm:request_{counter}_time_seconds_sum")).await;
        println!("{}: {:.0} in all, and {engine:.0} by vLLM's own count", PARTS[part], sums[part]);
    }
    assert!(worst <= 0.05);
}

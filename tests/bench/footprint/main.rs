//! The sidecar's CPU and memory with 100 pods: idle, and with every prefix index full.
//!
//! Argument: a file with a real vLLM metrics page, as `curl http://POD:8000/metrics` saves it. The Go picker is
//! measured too if `$GO_PICKER_BIN` names it.

use std::time::{Duration, Instant};

use usher_harness::{
    Gateway, MockPod, Process, filter::Filter, go_picker::GoPicker, isolation, mock::vllm_page, tool, until,
};

const PODS: usize = 100;
const IDLE: Duration = Duration::from_secs(20);
const PROMPTS: u64 = 1_000_000;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if GoPicker::path().is_some() && !isolation::is_isolated() {
        tool("envoy");
        return isolation::run_isolated(std::env::args().skip(1));
    }
    let page = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let page = std::fs::read_to_string(page.expect("give the absolute path of a vLLM metrics page")).unwrap();
    let pods = MockPod::pool(PODS);
    let serve = |page: &str| pods.iter().for_each(|pod| pod.state().metrics = Some(page.into()));
    serve(&page);
    if GoPicker::path().is_some() {
        let picker = GoPicker::start(&Vec::from_iter(pods.iter().map(|pod| pod.address))).await;
        until("every page to be read", async || pods.iter().all(|pod| pod.state().scrapes > 0)).await;
        measure_idle("The Go picker", &picker.process, &pods, &page).await;
    }
    let gateway = Gateway::over(&pods).await;
    let megabytes = || gateway.sidecar.resident_bytes() as f64 / 1e6;
    until("every page to be read", async || gateway.endpoints().await.iter().all(|row| row["waiting"].is_u64())).await;
    measure_idle("usher", &gateway.sidecar, &pods, &page).await;

    // Each pod now has the 467,280 tokens of cache of an 8B model on an H100.
    serve(&vllm_page(0, 0, 0.0));
    // A million requests through Envoy would only take longer. Short prompts make the largest index.
    let mut filter = Filter::connect(&gateway.socket()).await;
    for id in 1..=PROMPTS {
        filter.request("m").await;
        if id % (PROMPTS / 5) == 0 {
            let tokens: u64 = gateway.endpoints().await.iter().filter_map(|row| row["indexed_tokens"].as_u64()).sum();
            println!(
                "After {id} distinct prompts: {:.0} MB, {} tokens indexed a pod",
                megabytes(),
                tokens / PODS as u64
            );
        }
    }
}

async fn measure_idle(name: &str, picker: &Process, pods: &[MockPod], page: &str) {
    let scrapes = || pods.iter().map(|pod| pod.state().scrapes).sum::<usize>();
    let before = (picker.cpu_time(), scrapes(), Instant::now());
    tokio::time::sleep(IDLE).await;
    let seconds = before.2.elapsed().as_secs_f64();
    println!(
        "{name}, idle, reading {:.0} pages of {} KB a second: {:.1}% of a core, {:.0} MB",
        (scrapes() - before.1) as f64 / seconds,
        page.len() / 1000,
        (picker.cpu_time() - before.0).as_secs_f64() / seconds * 100.0,
        picker.resident_bytes() as f64 / 1e6,
    );
}

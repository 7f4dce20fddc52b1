//! Many streams at once.

use futures::{StreamExt as _, stream};
use usher_harness::{
    Gateway, MockPod, chat,
    mock::{FIRST_CHUNK, LAST_CHUNK},
    until,
};

const STREAMS: u64 = 5000;
const PODS: usize = 50;
const PROMPT_BYTES: usize = 16 << 10;
const MAX_SIDECAR_MB: u64 = 150;

pub async fn run() {
    let pods = MockPod::pool(PODS);
    let gateway = Gateway::builder().pods(&pods).real_timeout().workers(2).start().await;
    let idle = gateway.sidecar.resident_bytes() / 1_000_000;

    let open = async |serial| gateway.stream(&chat([format!("{serial:<8}").repeat(PROMPT_BYTES / 8)])).await;
    let streams: Vec<_> = stream::iter(0..STREAMS).map(open).buffer_unordered(64).collect().await;
    until("every stream to be counted", async || gateway.in_flight().await == STREAMS).await;
    let envoy = gateway.envoy.resident_bytes() / 1_000_000;

    pods.iter().for_each(MockPod::release);
    for stream in streams {
        assert_eq!(stream.finish().await.unwrap().text(), [FIRST_CHUNK, LAST_CHUNK].concat());
    }
    gateway.settled().await;

    let (peak, failed_open) = (peak_bytes(gateway.sidecar.id()) / 1_000_000, gateway.failed_open().await);
    println!("{STREAMS} streams were open at once on {PODS} pods, and all completed; {failed_open} had no pick");
    println!("The sidecar took {idle} MB when idle and {peak} MB at its peak. Envoy took {envoy} MB");
    assert!(peak < MAX_SIDECAR_MB);
}

fn peak_bytes(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kibibytes = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    kibibytes.unwrap().parse::<u64>().unwrap() << 10
}

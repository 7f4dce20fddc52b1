//! The sidecar's CPU and memory while 100 pods each store 20,000 tokens a second, of prompts that never repeat.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use futures::future::join_all;
use usher_harness::{Gateway, MockPod, publisher::Publisher};
use usher_picker::{
    Prompt,
    cache::{CacheEvent, Session, Store, Tag, Tier},
};

const PODS: u64 = 100;
/// An engine publishes at each step.
const STEP: Duration = Duration::from_millis(20);
const BLOCKS_A_STEP: u64 = 25;
const STEPS_A_PROMPT: u64 = 5;
/// An 8B model on an H100 has 29,205 blocks.
const STEPS_TO_FILL: u64 = 1170;
const STEPS_A_REPORT: u64 = 1500;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let mut publishers = join_all((0..PODS).map(|_| Publisher::bind())).await;
    let pods: Vec<_> = publishers.iter().map(MockPod::publishing).collect();
    let (gateway, _) =
        tokio::join!(Gateway::over(&pods), join_all(publishers.iter_mut().map(Publisher::await_subscriber)));
    let cores =
        |(cpu, since): (Duration, Instant)| (gateway.sidecar.cpu_time() - cpu).div_duration_f64(since.elapsed());
    let mark = || (gateway.sidecar.cpu_time(), Instant::now());

    let before = mark();
    tokio::time::sleep(Duration::from_secs(10)).await;
    println!("With no events: {:.1}% of a core", 100.0 * cores(before));
    let mut ticks = tokio::time::interval(STEP);
    for report in 0..3 {
        let before = mark();
        for step in report * STEPS_A_REPORT..(report + 1) * STEPS_A_REPORT {
            ticks.tick().await;
            for (publisher, pod) in publishers.iter_mut().zip(0..) {
                publisher.publish(step, &usher_kv_events::encode(&events(pod, step), 0)).await;
            }
        }
        println!(
            "{:.0} tokens a second and pod: {:.1}% of a core, {:.0} MB, {} caches known",
            (STEPS_A_REPORT * BLOCKS_A_STEP * 16) as f64 / before.1.elapsed().as_secs_f64(),
            100.0 * cores(before),
            gateway.sidecar.resident_bytes() as f64 / 1e6,
            gateway.metric("usher_endpoint_cache_known").await,
        );
    }
}

fn events(pod: u64, step: u64) -> Vec<CacheEvent> {
    let hash = |block: u64| (pod << 40 | block).wrapping_mul(0x2545_f491_4f6c_dd1d);
    let blocks = |step: u64| -> Range<u64> { step * BLOCKS_A_STEP..(step + 1) * BLOCKS_A_STEP };
    let (prompt, chunk) = (step / STEPS_A_PROMPT, step % STEPS_A_PROMPT);
    let text = Prompt::chain(pod, (0..16).map(|_| (prompt, 500)));
    let store = Store {
        hashes: blocks(step).map(hash).collect(),
        parent: (chunk > 0).then(|| hash(blocks(step).start - 1)),
        block_tokens: 16,
        session: Tag::of(&text).map(Session::Tag),
        ..Store::default()
    };
    // The oldest prompt goes, from its tail.
    let evicted = (step + STEPS_A_PROMPT - 1 - 2 * chunk).checked_sub(STEPS_TO_FILL);
    let removal =
        |step| CacheEvent::Removed { hashes: blocks(step).rev().map(hash).collect(), tier: Tier::Gpu, group: 0 };
    evicted.map(removal).into_iter().chain([CacheEvent::Stored(store)]).collect()
}

//! Criterion benchmarks of the fingerprint, the pick and the scrape parser, and the ratios between them.

mod pool;

use std::{fs, hint::black_box, path::PathBuf};

use criterion::{Criterion, Throughput};
use usher_harness::bodies::Chats;
use usher_picker::intake::Body;
use usher_promtext::{samples, samples_named};

use self::pool::{PROMPT_BYTES, Pool};

fn main() {
    let results = PathBuf::from(concat!(env!("CARGO_TARGET_TMPDIR"), "/criterion"));
    // A ratio must not take one side from an earlier run.
    let _ = fs::remove_dir_all(&results);
    let mut criterion = Criterion::default().output_directory(&results).configure_from_args();
    fingerprint(&mut criterion);
    pick(&mut criterion);
    scrape(&mut criterion);

    let median = |name: &str| {
        let estimates = fs::read(results.join(name).join("new/estimates.json")).ok()?;
        serde_json::from_slice::<serde_json::Value>(&estimates).ok()?["median"]["point_estimate"].as_f64()
    };
    for (ours, theirs) in [
        ("pick/100 pods", "pick/xxh3"),
        ("pick/1000 pods", "pick/xxh3"),
        ("pick/1000 pods", "pick/8 pods"),
        ("pick/100 pods with events", "pick/100 pods"),
        ("fingerprint/3200 KB", "fingerprint/320 KB"),
        ("fingerprint/320 KB", "fingerprint/32 KB"),
        ("fingerprint/32 KB", "fingerprint/32 KB by serde_json"),
        ("scrape/the gauges", "scrape/every sample"),
        ("queue/10000 waiting", "queue/1000 waiting"),
    ] {
        if let Some((a, b)) = median(ours).zip(median(theirs)) {
            println!("{ours} ({:.1} µs) against {theirs} ({:.1} µs): {:.2}x", a / 1e3, b / 1e3, a / b);
        }
    }
}

fn fingerprint(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("fingerprint");
    for size in [1, 32, 320, 3200] {
        // Several, so that the branch predictor cannot learn one by heart.
        let mut chats = Chats::new(size * 1024, false);
        let bodies: Vec<_> = (0..32).map(|_| chats.make()).collect();
        let mut bodies = bodies.iter().cycle();
        group.throughput(Throughput::Bytes(size as u64 * 1024));
        group.bench_function(format!("{size} KB"), |bench| {
            bench.iter(|| Body::parse(bodies.next().unwrap()).unwrap().fingerprint(Some("mock"), false).0);
        });
        if size == 32 {
            // Only the parsing: a fingerprint built on it would have the hashing still to do.
            group.bench_function("32 KB by serde_json", |bench| {
                bench.iter(|| serde_json::from_slice::<serde_json::Value>(bodies.next().unwrap()).unwrap());
            });
        }
    }
}

fn pick(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("pick");
    let text = vec![b'a'; PROMPT_BYTES];
    group.bench_function("xxh3", |bench| bench.iter(|| xxhash_rust::xxh3::xxh3_64(black_box(&text))));
    for (pods, events) in [(8, ""), (100, ""), (100, " with events"), (1000, "")] {
        let mut pool = None;
        group.bench_function(format!("{pods} pods{events}"), |bench| {
            let pool = pool.get_or_insert_with(|| Pool::warm(pods, !events.is_empty()));
            bench.iter_custom(|picks| (0..picks).map(|_| pool.time_a_pick()).sum());
        });
    }
    group.finish();

    let mut group = criterion.benchmark_group("queue");
    for waiting in [1000, 10_000] {
        group.bench_function(format!("{waiting} waiting"), |bench| {
            let mut pool = Pool::saturated(waiting);
            bench.iter(|| pool.one_comes_and_one_leaves());
        });
    }
}

/// Reads the page in `$USHER_PAGE`, or else an excerpt of vLLM's among as many other lines as vLLM has.
fn scrape(criterion: &mut Criterion) {
    let page = std::env::var("USHER_PAGE").map(|path| fs::read_to_string(path).unwrap()).unwrap_or_else(|_| {
        let other =
            "vllm:time_to_first_token_seconds_bucket{engine=\"0\",le=\"0.25\",model_name=\"some/model\"} 1234.0\n";
        other.repeat(500) + include_str!("../../../sidecar/src/sources/scrape/parser/fixtures/vllm.txt")
    });
    let mut group = criterion.benchmark_group("scrape");
    group.throughput(Throughput::Bytes(page.len() as u64));
    let wanted = |name: &[u8]| {
        [&b"vllm:num_requests_"[..], b"vllm:kv_cache_", b"vllm:cache_"].iter().any(|start| name.starts_with(start))
    };
    group
        .bench_function("the gauges", |bench| bench.iter(|| samples_named(black_box(page.as_bytes()), wanted).count()));
    group.bench_function("every sample", |bench| bench.iter(|| samples(black_box(page.as_bytes())).count()));
}

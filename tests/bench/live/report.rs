//! Makes a report from the log of a run behind plain Envoy and a profile of one server, and then runs usher to check it.

use std::{fs, io::Write as _, path::Path};

use futures::future::join_all;
use serde_json::Value;
use tempfile::TempDir;
use usher_harness::{engines::output_of, usher};
use usher_sim::Summary;

use crate::{
    play::{play, play_and_log},
    routers::{FlowControl, Router, USHER},
    scale::{Scale, empty_caches},
    workloads::{self, PODS},
};

pub async fn compare(traces: &Path, workloads: &[String], seeds: &[u64]) {
    let (scale, folder) = (Scale::of_reference(), TempDir::new().unwrap());
    let [profile, log, page] = ["profile.json", "log.jsonl", "report.html"].map(|name| folder.path().join(name));
    let servers = join_all((0..PODS).map(|_| scale.start_server())).await;
    let pods: Vec<_> = servers.iter().map(|server| server.address).collect();
    output_of(usher().args(["profile", &format!("--url=http://{}", pods[0]), "--output"]).arg(&profile));

    println!(
        "| Workload | Seed | Envoy's hits, live and predicted | usher's | Ratio of mean latencies |\n|---|---|---|---|---|"
    );
    for (name, &seed) in workloads.iter().flat_map(|name| seeds.iter().map(move |seed| (name, seed))) {
        let (workload, file) = (workloads::named(name, traces, seed), fs::File::create(&log).unwrap());
        empty_caches(&servers).await;
        let envoy = Router::start("envoy", &pods, scale, FlowControl::Default).await;
        let before = play_and_log(&workload, scale, envoy.address, &|line| writeln!(&file, "{line}").unwrap()).await;
        empty_caches(&servers).await;
        let gateway = Router::start(USHER, &pods, scale, FlowControl::Default).await;
        let after = play(&workload, scale, gateway.address).await;
        let [before, after] = [before, after].map(|samples| Summary::of(&samples, &Default::default()));

        let mut simulate = usher();
        simulate.args(["simulate", "--json", &format!("--pods={PODS}"), "--trace"]).arg(&log);
        simulate.arg("--engine").arg(&profile).arg("--report").arg(&page);
        let report: Value = serde_json::from_str(&output_of(&mut simulate)).unwrap();
        let predicted = |name: &str| [2, 0].map(|at| report["today"][at][name].as_f64().unwrap());
        let [hits, times] = ["hit_ratio", "e2e_mean_ms"].map(predicted);
        println!(
            "| {name} | {seed} | {:.3}, {:.3} | {:.3}, {:.3} | {:.3}, {:.3} |",
            before.hit_ratio,
            hits[0],
            after.hit_ratio,
            hits[1],
            after.e2e_mean_ms / before.e2e_mean_ms,
            times[1] / times[0]
        );
    }
}

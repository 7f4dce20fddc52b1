//! Pages named with `--target`, and the file that they make.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use usher_harness::{
    free_address,
    pages::{Pages, Reply, certify},
};

use crate::{Snapshot, assert_failed, keys};

const PAGE: &str = r#"# TYPE wait_seconds histogram
wait_seconds_bucket{le="2"} 1
wait_seconds_bucket{le="10"} 2
wait_seconds_bucket{le="+Inf"} 3
wait_seconds_sum 1.5e+21
wait_seconds_count 3
queue{model="b \"é\""} NaN
queue{model="a"} +Inf 1700000000500
<junk>
"#;

fn target(name: &str, pages: &Pages) -> String {
    format!(" --target {name}=http://{}/metrics", pages.address)
}

#[tokio::test]
async fn samples_are_sorted_and_have_the_shape_of_prometheuss_api() {
    let pages = Pages::serving(PAGE).await;
    let snapshot = Snapshot::take(&format!("{}?key=secret", target("app", &pages))).await;
    let file = snapshot.whole();
    assert_eq!(keys(&file["components"]), ["app"]);
    let metrics = &file["components"]["app"]["metrics"];
    let first = json!({"metric": {"__name__": "queue", "model": "a"}, "value": [1_700_000_000.5, "+Inf"]});
    assert_eq!(metrics["queue"][0], first);
    assert_eq!(
        (&metrics["queue"][1]["metric"]["model"], &metrics["queue"][1]["value"][1]),
        (&json!("b \"é\""), &json!("NaN"))
    );
    assert!(metrics["queue"][1]["value"][0].as_f64().unwrap() > 1.7e9);
    assert_eq!(metrics["wait_seconds_sum"][0]["value"][1], "1500000000000000000000");
    let bounds = metrics["wait_seconds_bucket"].as_array().unwrap().iter().map(|sample| &sample["metric"]["le"]);
    assert_eq!(bounds.collect::<Vec<_>>(), ["2", "10", "+Inf"]);

    let mut sorted = file.clone();
    sorted.sort_all_objects();
    assert_eq!(snapshot.stdout, format!("{sorted:#}\n"));
    assert!(snapshot.stderr.is_empty() && !snapshot.stdout.contains("secret"));
}

#[tokio::test]
async fn keep_takes_histograms_whole_and_reports_a_pattern_that_matches_nowhere() {
    let (app, other) = (Pages::serving(PAGE).await, Pages::serving("up 1\ndown 0").await);
    let flags = target("app", &app) + &target("other", &other) + " --keep *_seconds,u* --keep gone_*";
    let snapshot = Snapshot::take(&flags).await;
    let file = snapshot.whole();
    let kept = |name: &str| keys(&file["components"][name]["metrics"]);
    assert_eq!(kept("app"), ["wait_seconds_bucket", "wait_seconds_count", "wait_seconds_sum"]);
    assert_eq!(kept("other"), ["up"]);
    assert_eq!(file["unmatched_patterns"], json!(["gone_*"]));
    assert!(snapshot.stderr.contains("gone_*"));
}

#[tokio::test]
async fn each_failure_is_recorded_and_the_rest_is_kept() {
    let good = Pages::serving(PAGE).await;
    let (broken, web) = (Pages::serving(Reply::Status(500)).await, Pages::serving("<html>").await);
    let endless = Pages::serving(Reply::Endless).await;
    let flags = [("good", &good), ("broken", &broken), ("web", &web), ("endless", &endless)].map(|(n, p)| target(n, p));
    let snapshot = Snapshot::take(&format!("{} --target down=http://{}/", flags.concat(), free_address())).await;
    assert!(!snapshot.succeeded && snapshot.stderr.contains("4 of 5 components failed"), "{}", snapshot.stderr);
    let components = &snapshot.json()["components"];
    assert_eq!(components["good"]["metrics"]["wait_seconds_count"][0]["value"][1], "3");
    for (name, cause) in [("broken", "500"), ("web", "text format"), ("endless", "128 MiB"), ("down", "refused")] {
        assert_failed(&components[name], cause);
    }
}

#[tokio::test]
async fn pages_that_hang_are_asked_together_and_end_at_the_deadline() {
    let (a, b) = (Pages::serving(Reply::Hang).await, Pages::serving(Reply::Hang).await);
    let flags = target("a", &a) + &target("b", &b);
    let patient = format!("{flags} --timeout 1h");
    tokio::select! {
        biased;
        _ = async { tokio::join!(a.asked("/metrics", 1), b.asked("/metrics", 1)) } => {}
        _ = Snapshot::take(&patient) => panic!("it did not wait"),
    }
    let snapshot = Snapshot::take(&format!("{flags} --timeout 100ms")).await;
    assert!(!snapshot.succeeded);
    assert_failed(&snapshot.json()["components"]["b"], "within 100ms");
}

#[tokio::test]
async fn a_target_may_need_a_private_authority_and_a_token() {
    let (dir, address) = (TempDir::new().unwrap(), free_address());
    let (authority, tls) = certify(&address.ip().to_string());
    let pages = Pages::at(address, Some(tls), "up 1").await;
    pages.require("/metrics", "sesame");
    let (ca_file, token_file) = (dir.path().join("ca"), dir.path().join("token"));
    fs::write(&ca_file, authority).unwrap();
    fs::write(&token_file, "sesame\r\n").unwrap();

    let flags = format!("--target app=https://{address}/metrics --target-token-file {}", token_file.display());
    assert_failed(&Snapshot::take(&flags).await.json()["components"]["app"], "certificate");
    assert_eq!(pages.seen("/metrics").requests, 0);
    for trust in [format!("--ca-file {}", ca_file.display()), "--insecure-skip-verify".into()] {
        let snapshot = Snapshot::take(&format!("{flags} {trust}")).await;
        assert_eq!(keys(&snapshot.whole()["components"]["app"]["metrics"]), ["up"]);
        assert!(!snapshot.stdout.contains("sesame"));
    }
}

#[tokio::test]
async fn a_folder_gets_a_file_named_as_clusterloader2_would() {
    let (pages, dir) = (Pages::serving("up 1").await, TempDir::new().unwrap());
    let flags = target("cluster-autoscaler", &pages) + &target("app", &pages);
    let snapshot = Snapshot::take(&format!("{flags} --format metrics-for-e2e --output {}", dir.path().display())).await;
    assert!(snapshot.succeeded && snapshot.stdout.is_empty());
    let written = fs::read_dir(&dir).unwrap().next().unwrap().unwrap();
    assert!(written.file_name().to_str().unwrap().starts_with("MetricsForE2E_usher_2"));
    let up = json!({"up": [{"metric": {"__name__": "up"}, "value": [0, "1"]}]});
    let expected = json!({
        "APIServerMetrics": null,
        "ControllerManagerMetrics": null,
        "KubeletMetrics": {},
        "SchedulerMetrics": null,
        "ClusterAutoscalerMetrics": up,
        "OtherMetrics": {"app": up},
    });
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(written.path()).unwrap()).unwrap(), expected);
}

#[tokio::test]
async fn a_mistake_is_named_before_anything_is_fetched() {
    let (pages, dir) = (Pages::serving("up 1").await, TempDir::new().unwrap());
    let (good, address, dir) = (target("app", &pages), pages.address, dir.path().display());
    for (mistake, message) in [
        (format!("--target http://{address}/metrics?a=b"), "NAME=URL"),
        (format!("--target b={address}"), "starts with http://"),
        (format!("--target b=http://me:secret@{address}"), "password"),
        (good.clone(), "two targets are named"),
        (format!("--output {dir}/absent/file.json"), "there is no folder"),
        (format!("--target-token-file {dir}/absent"), "cannot read"),
        (format!("--scheduler-url http://{address}"), "must be https://"),
        ("--kubernetes etcd".into(), "controller-manager"),
    ] {
        let snapshot = Snapshot::take(&format!("{good} {mistake}")).await;
        assert!(!snapshot.succeeded && snapshot.stderr.contains(message), "{mistake}: {}", snapshot.stderr);
    }
    assert_eq!(pages.connections(), 0);
}

use serde_json::Value;
use usher_harness::{Gateway, SimServer, chat, until};

use crate::command::{results, simulate};

const SMALL: &str = "--policy usher --kv-tokens 100000";

fn slo_ratio(flags: &str) -> f64 {
    results("multi-turn", &format!("{SMALL} {flags}"))[0]["slo_ratio"].as_f64().unwrap()
}

#[test]
fn the_most_load_and_the_fewest_pods_are_at_the_edge_of_the_slo() {
    let load = results("multi-turn", &format!("{SMALL} --pods 2 --find max-load"))[0]["load"].as_f64().unwrap();
    assert!(slo_ratio(&format!("--pods 2 --load {load}")) >= 0.9);
    assert!(slo_ratio(&format!("--pods 2 --load {}", load + 1.0)) < 0.9);

    let pods = results("multi-turn", &format!("{SMALL} --load 100 --find min-pods"))[0]["pods"].as_u64().unwrap();
    assert!(slo_ratio(&format!("--load 100 --pods {pods}")) >= 0.9);
    assert!(slo_ratio(&format!("--load 100 --pods {}", pods - 1)) < 0.9);
}

#[test]
fn an_slo_that_no_pool_can_meet_is_said_to_be_so() {
    for search in ["--find max-load", "--find min-pods --load 2"] {
        let table = simulate("multi-turn", &format!("{SMALL} {search} --slo-ttft 1ms --slo-ttft-per-1k 0s")).unwrap();
        assert!(table.lines().any(|line| line.split_whitespace().take(2).eq(["usher", "none"])), "{table}");
    }
}

#[test]
fn each_size_of_pool_has_its_waits_and_its_time_for_a_conversation() {
    let rows = results("multi-turn", &format!("{SMALL} --load 60 --pods 1,8"));
    let column = |name: &str| Vec::from_iter(rows.iter().map(|row| row[name].as_f64().unwrap()));
    assert_eq!(column("pods"), [1.0, 8.0]);
    for name in ["wait_p99_ms", "wait_max_ms", "conversation_mean_ms"] {
        assert!(column(name)[0] > column(name)[1], "{name}");
    }
    assert_eq!(results("shared-prefix", "--policy usher --load 1 --pods 1")[0]["conversation_mean_ms"], Value::Null);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_engine_is_copied_from_a_gateway_once_that_has_learnt_it() {
    let server = SimServer::start(&["--kv-tokens=64000"]).await;
    let gateway = Gateway::builder().endpoints([server.address]).start().await;
    let flags = format!("--load 2 --policy usher --engine-from {}", gateway.debug);
    let error = simulate("multi-turn", &flags).unwrap_err();
    assert!(error.contains("does not know the prefill speed"), "{error}");

    let engine = async || gateway.endpoint(server.address).await["engine"].take();
    until("the engine to be learnt", async || {
        let mut request = chat([format!("{} {}", fastrand::u64(..), "word ".repeat(3000))]);
        request["stream"] = true.into();
        gateway.post(&request).await;
        let engine = engine().await;
        ["prefill_speed", "decode_speed", "kv_tokens"].iter().all(|name| engine[name].is_number())
    })
    .await;
    assert_eq!(engine().await["kv_tokens"], 64_000);
    assert_eq!(results("multi-turn", &flags)[0]["pods"], 1);
}

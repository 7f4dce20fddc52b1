//! usher beside the real Go picker. These need a checkout of llm-d-router, or a build of it.

use std::{collections::BTreeMap, fs, net::SocketAddr, path::PathBuf};

use http::{HeaderMap, Method};
use serde_json::json;
use usher_harness::{
    MockPod, Process, chat, client,
    extproc::{Host, Picker, SUBSET_HEADER},
    free_address,
    go_picker::GoPicker,
    isolation::isolate_test,
    mock::SCRIPT_HEADER,
    tool, until, usher,
};

/// They differ from one request to the next.
const VOLATILE: [&str; 5] =
    ["date", "x-request-id", "x-envoy-upstream-service-time", "host", "x-envoy-expected-rq-timeout-ms"];

/// What the client got, and what the pod got, by name.
type Seen = BTreeMap<String, String>;

fn note(seen: &mut Seen, side: &str, headers: &HeaderMap) {
    let kept = headers.iter().filter(|(name, _)| !VOLATILE.contains(&name.as_str()));
    seen.extend(kept.map(|(name, value)| (format!("{side} {name}"), value.to_str().unwrap().into())));
}

async fn observe(picker: SocketAddr, pod: &MockPod) -> BTreeMap<&'static str, Seen> {
    let proxy = Host { subsets: true, ..Host::default() }.start(picker).await;
    until("the pod to be known", async || proxy.post(&chat(["Hello"])).await.status == 200).await;
    let raw = |method, path, body: &'static str| client::request(method, path, &[], client::full(body));
    let streamed = json!({"model": "mock", "prompt": "Hello", "stream": true});
    let requests = [
        ("chat", client::post(&chat(["Hello"]), &[("authorization", "Bearer key")])),
        ("a stream", client::post_to("/v1/completions", &streamed, &[(SCRIPT_HEADER, "error")])),
        ("responses", client::post_to("/v1/responses", &json!({"model": "mock", "input": "Hello"}), &[])),
        ("embeddings", client::post_to("/v1/embeddings", &json!({"model": "mock", "input": "Hello"}), &[])),
        ("a GET", raw(Method::GET, "/version", "")),
        ("a pod's error", client::post(&chat(["Hello"]), &[(SCRIPT_HEADER, "500")])),
        ("a forged destination", client::post(&chat(["Hello"]), &[("x-gateway-destination-endpoint", "127.0.0.1:1")])),
        ("an unknown objective", client::post(&chat(["Hello"]), &[("x-llm-d-inference-objective", "none")])),
        ("an empty subset", client::post(&chat(["Hello"]), &[(SUBSET_HEADER, r#"["127.0.0.2:1"]"#)])),
        ("a subset of another port", client::post(&chat(["Hello"]), &[(SUBSET_HEADER, r#"["127.0.0.1:1"]"#)])),
        ("no JSON", raw(Method::POST, "/v1/completions", "{")),
    ];
    let mut all = BTreeMap::new();
    for (name, request) in requests {
        pod.state().requests.clear();
        let reply = proxy.send(request).await;
        let mut seen = Seen::from([("status".into(), reply.status.to_string())]);
        note(&mut seen, "client", &reply.headers);
        pod.state().requests.iter().for_each(|request| note(&mut seen, "pod", request.headers()));
        all.insert(name, seen);
    }
    all
}

#[tokio::test]
#[ignore = "needs $GO_PICKER_BIN"]
async fn statuses_and_headers_are_the_go_picker_s_but_for_the_listed_differences() {
    if !isolate_test(|| drop(tool("envoy"))) {
        return;
    }
    let (pod, dir) = (MockPod::serving("mock"), tempfile::tempdir().unwrap());
    let config = GoPicker::config(&dir, &[pod.address]);
    let ours =
        Picker::launch(usher().args(["--pool-name=epp", "--secure-serving=false", "--config-file"]).arg(config)).await;
    let theirs = GoPicker::start(&[pod.address]).await;
    let (ours, theirs) = (observe(ours.grpc, &pod).await, observe(theirs.grpc, &pod).await);

    let mut unlisted = Vec::new();
    for (request, ours) in &ours {
        let names: std::collections::BTreeSet<_> = ours.keys().chain(theirs[request].keys()).collect();
        for name in names.into_iter().filter(|&name| ours.get(name) != theirs[request].get(name)) {
            if !is_listed(request, name) {
                unlisted.push(format!(
                    "{request}, {name}: {:?} here, {:?} there",
                    ours.get(name),
                    theirs[request].get(name)
                ));
            }
        }
    }
    assert!(unlisted.is_empty(), "{}", unlisted.join("\n"));
}

/// Whether docs/reference/go-picker.md has this difference.
fn is_listed(request: &str, name: &str) -> bool {
    match request {
        "no JSON" | "a subset of another port" => true,
        // Both refuse it, each in its own words.
        "an empty subset" => name.starts_with("client "),
        _ => name == "client x-went-into-resp-headers",
    }
}

#[tokio::test]
#[ignore = "needs $LLM_D_ROUTER, a checkout"]
async fn every_config_that_llm_d_router_ships_starts_unless_it_has_an_encode_stage() {
    let folder = PathBuf::from(std::env::var_os("LLM_D_ROUTER").expect("set LLM_D_ROUTER")).join("deploy/config");
    let (pod, mut counts) = (MockPod::start(), [0; 2]);
    for file in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let mut command = usher();
        command.arg("--config-file").arg(&file).arg(format!("--endpoints={}", pod.address));
        let has_encoder = fs::read_to_string(&file).unwrap().contains("encode-filter");
        if has_encoder {
            command.args([format!("--metrics-listen={}", free_address()), "--grpc-bind=127.0.0.1".into()]);
            Process::spawn("picker", &mut command).logs("usher has no encode stage").await;
        } else {
            Picker::launch(&mut command).await.ready().await;
        }
        counts[usize::from(has_encoder)] += 1;
    }
    println!("{} start, and {} need an encode stage", counts[0], counts[1]);
    assert!(counts[0] > counts[1]);
}

//! Which pods get which requests, and how that shows.

use std::fs;

use usher_harness::{Gateway, MockPod, Process, chat, client, free_address, until, usher};

use crate::Pair;

#[tokio::test]
async fn a_pod_that_only_prefills_gets_no_client_even_when_it_is_the_last() {
    let ([prefiller, decoder, other], file) =
        ([(); 3].map(|()| MockPod::start()), tempfile::NamedTempFile::new().unwrap());
    let prefill_line = format!("{} role=prefill gpu=h100\n", prefiller.address);
    fs::write(&file, format!("{prefill_line}{} gpu=h100\n{} gpu=t4\n", decoder.address, other.address)).unwrap();
    let flags = ["--label-filter=gpu=h100".into(), format!("--endpoints-file={}", file.path().display())];
    let mut gateway = Gateway::builder().serve(flags).start().await;
    for number in 0..20 {
        assert_eq!(gateway.post(&chat([number.to_string()])).await.pod(), decoder.address);
    }
    assert_eq!(gateway.endpoint(other.address).await["reason"], "its labels do not match --label-filter");

    fs::write(&file, prefill_line).unwrap();
    until("Envoy to lose the decoder", async || gateway.envoy_stat("cluster.usher_pool.membership_total").await == 0)
        .await;
    assert_eq!(gateway.post(&chat(["Hello"])).await.header("x-usher-reason"), "no_endpoints");
    gateway.sidecar.kill();
    assert_eq!((gateway.post(&chat(["Hello"])).await.status, prefiller.received()), (503, 0));
}

#[tokio::test]
async fn a_prefiller_that_leaves_gets_none_of_the_waiting_requests() {
    let (prefiller, file) = (MockPod::start(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, format!("{} role=prefill\n", prefiller.address)).unwrap();
    let flags = ["--empty-pool-wait=1h".into(), format!("--endpoints-file={}", file.path().display())];
    let gateway = Gateway::builder().serve(flags).start().await;
    let _waiting = tokio::spawn(client::send(gateway.listen, client::post(&chat(["Hello"]), &[])));
    until("it to wait", async || gateway.queued().await == 1).await;
    fs::write(&file, "# None.\n").unwrap();
    until("the pod to leave", async || gateway.endpoints().await.is_empty()).await;
    assert_eq!((gateway.queued().await, prefiller.received()), (1, 0));
}

#[tokio::test]
async fn without_a_prefiller_vllm_s_decoder_works_alone_and_sglang_s_request_is_refused() {
    let pods = MockPod::pool(1);
    for (protocol, status) in [("vllm", 200), ("llm-d", 200), ("sglang", 503)] {
        let gateway = Gateway::builder()
            .pods(&pods)
            .serve(["--disaggregation", protocol, "--remote-prefill=always"])
            .start()
            .await;
        assert_eq!(gateway.post(&chat(["Hello"])).await.status, status, "{protocol}");
        gateway.settled().await;
    }
}

#[tokio::test]
async fn the_gauges_and_the_status_show_each_role() {
    let builder = Gateway::builder().serve(["--disaggregation=vllm", "--remote-prefill=always"]);
    let pair = Pair::of(builder.serve(["--refresh-prometheus-metrics-interval=50ms"])).await;
    let _stream = pair.gateway.stream(&chat(["Hello"])).await;
    let gauges = async |name| {
        [
            pair.gateway.metric_of(name, &["role=\"prefill\""]).await,
            pair.gateway.metric_of(name, &["role=\"decode\""]).await,
        ]
    };
    until("the gauges to show it", async || gauges("usher_role_in_flight_requests").await == [0.0, 1.0]).await;
    assert_eq!(gauges("usher_role_ready_pods").await, [1.0, 1.0]);

    let mut status = usher();
    status.args(["status", &format!("--debug-url=http://{}", pair.gateway.debug)]);
    let table =
        String::from_utf8(tokio::task::spawn_blocking(move || status.output()).await.unwrap().unwrap().stdout).unwrap();
    let row = table.lines().find(|line| line.starts_with(&pair.prefiller.address.to_string())).unwrap();
    assert!(table.contains("ROLE") && row.ends_with("prefill"), "{table}");
}

#[test]
fn a_front_end_that_cannot_call_a_prefiller_says_so() {
    let flags = ["serve", "--grpc-port=1", "--grpc-bind=127.0.0.1", "--endpoints=127.0.0.1:1", "--disaggregation=vllm"];
    let output = usher().args(flags).output().unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("--disaggregation llm-d"));
}

#[tokio::test]
async fn a_filter_that_sees_no_bodies_cannot_disaggregate() {
    let dir = tempfile::tempdir().unwrap();
    assert!(usher().args(["init", "--headers-only", "--dir"]).arg(dir.path()).output().unwrap().status.success());
    let mut serve = usher();
    serve.args(["serve", "--disaggregation=llm-d", "--dir"]).arg(dir.path());
    serve.args(["--endpoints", "--metrics-listen", "--debug-listen"].map(|flag| format!("{flag}={}", free_address())));
    Process::spawn("sidecar", &mut serve).logs("--disaggregation needs the bodies of requests").await;
}

//! The diagnosis of incidents in which clients suffer.

use futures::future::join_all;
use usher_harness::{SimServer, free_address};

use crate::{
    doctor::{doctor, finds},
    *,
};

async fn overview(gateway: &Gateway) -> Value {
    get(gateway.debug, "/debug/endpoints").await.json()
}

async fn post_some(gateway: &Gateway, count: usize, headers: &[(&str, &str)]) {
    for serial in 0..count {
        gateway.send(client::post(&essay(&serial.to_string()), headers)).await;
    }
}

/// Waits until the first finding is this error, and gives it.
async fn leads_with(gateway: &Gateway, code: &str, words: &str) -> Value {
    finds(gateway, code, words).await;
    let first = overview(gateway).await["findings"][0].take();
    assert_eq!((&first["code"], &first["severity"]), (&code.into(), &"error".into()), "{first}");
    first
}

#[tokio::test]
async fn what_every_pod_does_to_its_requests_is_an_error_all_the_same() {
    for (status, code, words) in [
        (429, "pods_refusing", "12 were refused"),
        (401, "pods_rejecting", "status 401"),
        (500, "pods_failing", "4 failed"),
    ] {
        let pods = [(); 3].map(|()| MockPod::serving("mock"));
        let gateway = prompt_gateway().pods(&pods).start().await.knows_models().await;
        for serial in 0..12 {
            pods.iter().for_each(|pod| pod.state().status = (status != 500 || serial % 3 == 0).then_some(status));
            gateway.post(&essay(&serial.to_string())).await;
        }
        leads_with(&gateway, code, words).await;
        let series = [format!("code=\"{code}\""), "severity=\"error\"".into()];
        until("the metric", async || gateway.metric_of("usher_finding", &[&series[0], &series[1]]).await == 1.0).await;
    }
}

#[tokio::test]
async fn a_full_queue_that_refuses_is_an_error_and_says_how_many_pods_it_needs() {
    let pods = MockPod::pool(1);
    pods[0].state().is_overloaded = true;
    let gateway = prompt_gateway().pods(&pods).serve(["--queue-max-requests=0"]).start().await;
    until("the queue to be seen to last", async || pods[0].state().scrapes > 3).await;
    let _open = held(&gateway, "tides");
    until("it to be sent", async || gateway.endpoints().await[0]["in_flight"] == 1).await;
    post_some(&gateway, 9, &[]).await;
    let finding = leads_with(&gateway, "pool_full", "Of the last 9 requests, 9 were refused.").await;
    assert!(
        finding["fix"].as_str().unwrap().starts_with("Add pods: this traffic needs about 2, and has 1."),
        "{finding}"
    );
}

#[tokio::test]
async fn late_requests_are_found_without_targets_with_where_their_time_went() {
    let server = SimServer::start(&["--slots=1"]).await;
    let gateway = prompt_gateway().endpoints([server.address]).start().await.knows_models().await;
    let stream = async |serial: u32| {
        let mut body = essay(&serial.to_string());
        body["max_tokens"] = 20.into();
        gateway.stream(&body).await.finish().await.unwrap();
    };
    for serial in 0..8 {
        stream(serial).await;
    }
    join_all((8..30).map(stream)).await;
    finds(&gateway, "pool_full", "were late").await;

    let outcomes = overview(&gateway).await["models"][0]["outcomes"].take();
    let [usher, engine, decode] =
        ["usher_wait_ms", "engine_wait_ms", "decode_ms"].map(|it| outcomes["slowest"][it].as_f64().unwrap());
    assert!(usher + engine > 5.0 * decode && outcomes["advice"][0].to_string().contains("More pods"), "{outcomes}");
    assert!(doctor(gateway.debug, &[]).await.1.contains("The slowest tenth of the requests took"));
    for pick in gateway.picks().await {
        let parts = ["usher_wait_ms", "engine_wait_ms", "prefill_ms", "decode_ms"]
            .map(|it| pick["times"][it].as_f64().unwrap());
        assert!((parts.iter().sum::<f64>() - pick["duration_ms"].as_f64().unwrap()).abs() < 0.5, "{pick}");
    }
}

#[tokio::test]
async fn pods_that_freeze_before_they_have_served_anything_are_failing() {
    let pods = MockPod::pool(2);
    pods.iter().for_each(|pod| pod.state().script = Some("headers"));
    let gateway = prompt_gateway().pods(&pods).start().await;
    let send = |serial: u32| {
        let mut body = essay(&serial.to_string());
        body["stream"] = true.into();
        client::try_send(gateway.listen, client::post(&body, &[]))
    };
    let _open: JoinSet<_> = (0..6).map(send).map(|reply| async { reply.await.is_ok() }).collect();
    until("both to fail", async || gateway.endpoints().await.iter().all(|pod| pod["state"] == "failing")).await;
    leads_with(&gateway, "pods_failing", "has written no token for 1").await;
}

#[tokio::test]
async fn dead_decoders_beside_a_sound_prefiller_are_an_error() {
    let prefiller = MockPod::start();
    let flags = ["--disaggregation=vllm".into(), format!("--prefill-endpoints={}", prefiller.address)];
    let gateway = prompt_gateway().endpoints([free_address()]).serve(flags).start().await;
    leads_with(&gateway, "pods_failing", "refuses connections").await;
    assert_eq!(finds(&gateway, "no_ready_pod", "No pod is ready to decode").await["severity"], "error");
}

#[tokio::test]
async fn a_queue_is_blamed_on_its_own_model() {
    let pods = [MockPod::serving("mock")];
    pods[0].state().is_overloaded = true;
    let builder = prompt_gateway().pods(&pods).config("models: [{name: idle}]").serve(["--empty-pool-wait=10m"]);
    let gateway = builder.start().await.knows_models().await;
    until("the queue to be seen to last", async || pods[0].state().scrapes > 3).await;
    assert_eq!(finds(&gateway, "no_ready_pod", "for idle").await["severity"], "warning");

    let waiter = client::try_send(gateway.listen, client::post(&for_model("idle"), &[]));
    let _first = JoinSet::from_iter([async { waiter.await.is_ok() }]);
    until("it to wait", async || gateway.queued().await == 1).await;
    let _others = Vec::from_iter((0..5).map(|serial| held(&gateway, &serial.to_string())));
    assert_eq!(finds(&gateway, "queue_stands", "The pool is full for mock: the queue holds 4,").await["model"], "mock");
    leads_with(&gateway, "no_ready_pod", "No pod is ready for idle").await;
}

#[tokio::test]
async fn each_pod_has_its_own_reason() {
    let (erring, dead) = (MockPod::start(), free_address());
    erring.state().status = Some(500);
    let gateway = prompt_gateway().endpoints([erring.address, dead]).start().await;
    post_some(&gateway, 6, &[]).await;
    let finding = leads_with(&gateway, "pods_failing", &format!("{dead}: it refuses connections")).await;
    assert!(finding["pods"][erring.address.to_string()].to_string().contains("status 500"), "{finding}");
}

#[tokio::test]
async fn a_model_that_has_lost_its_pods_outlives_a_restart() {
    let pods = [MockPod::serving("mock"), MockPod::serving("lost")];
    let (mut gateway, endpoints) = empty_gateway(prompt_gateway()).await;
    let ready = async |gateway: &Gateway| overview(gateway).await["models"][0].clone();
    list(&endpoints, &pods.each_ref().map(|pod| pod.address));
    until("the model", async || ready(&gateway).await["name"] == "lost").await;
    list(&endpoints, &[pods[0].address]);
    until("it to be saved", async || gateway.dir.path().join("departed-models.json").exists()).await;
    gateway.restart_sidecar().await;
    let model = ready(&gateway).await;
    assert_eq!((&model["name"], &model["ready_pods"]), (&"lost".into(), &0.into()));
}

#[tokio::test]
async fn a_tenants_quick_failures_show_beside_the_requests_without_a_tenant() {
    let pods = MockPod::pool(1);
    let config = "tenants: {thrifty: {limits: {requestsPerMinute: 1}}}";
    let gateway = prompt_gateway().pods(&pods).config(config).serve(["--trust-headers=tenant"]).start().await;
    pods[0].state().status = Some(500);
    post_some(&gateway, 3, &[("x-usher-tenant", "search")]).await;
    pods[0].state().status = None;
    post_some(&gateway, 2, &[]).await;
    post_some(&gateway, 4, &[("x-usher-tenant", "thrifty")]).await;
    gateway.settled().await;

    leads_with(&gateway, "pods_failing", "3 failed, which hit search.").await;
    finds(&gateway, "tenant_limited", "requests of thrifty").await;
    let row = |it: &Value| {
        json!([it["name"], it["outcomes"]["on_time"], it["outcomes"]["failed"], it["outcomes"]["limited"]])
    };
    let rows = Value::from_iter(overview(&gateway).await["tenants"].as_array().unwrap().iter().map(row));
    assert_eq!(rows, json!([["search", 0, 3, 0], ["thrifty", 1, 0, 3], ["", 2, 0, 0]]));
}

//! Pods that fail in the ways that real engines do.

use serde_json::json;
use usher_harness::{Gateway, MockPod, SimServer, chat, client, get, mock::SCRIPT_HEADER, until};

use crate::prose;

async fn ask(gateway: &Gateway, serial: usize) {
    let mut body = chat([prose(serial, 200)]);
    (body["stream"], body["max_tokens"]) = (json!(true), json!(2));
    let _ = client::try_send(gateway.listen, client::post(&body, &[])).await;
}

#[tokio::test]
async fn a_pod_that_alone_fails_is_ejected_however_it_fails() {
    let sound = SimServer::start(&[]).await;
    for (fault, reason) in [
        ("error-event", "its requests fail with status 500"),
        ("424", "its requests fail with status 424"),
        ("429", "its requests fail with status 429"),
        ("reset", "its requests fail with an error or a reset"),
        ("sleep", "its engine is asleep"),
    ] {
        let broken = SimServer::start(&["--fault", fault]).await;
        let gateway = Gateway::builder().endpoints([sound.address, broken.address]).start().await;
        let mut serial = 0;
        until("the ejection", async || {
            if fault != "sleep" {
                serial += 1;
                ask(&gateway, serial).await;
            }
            gateway.endpoint(broken.address).await["state"] == "ejected"
        })
        .await;
        let said = gateway.endpoint(broken.address).await["reason"].clone();
        // Envoy answers 503 itself if the reset overtakes the headers.
        assert!(said == reason || (fault == "reset" && said == "its requests fail with status 503"), "{said}");
        assert_eq!(gateway.endpoint(sound.address).await["state"], "ready");
    }
}

#[tokio::test]
async fn the_last_pod_shows_as_failing_and_an_error_event_is_not_served() {
    let server = SimServer::start(&["--fault=error-event"]).await;
    let gateway = Gateway::builder().endpoints([server.address]).start().await;
    let mut serial = 0;
    until("the state to change", async || {
        serial += 1;
        ask(&gateway, serial).await;
        gateway.endpoint(server.address).await["state"] == "failing"
    })
    .await;
    gateway.sidecar.logs("endpoint failing").await;
    let page = get(gateway.metrics, "/metrics").await.text();
    assert!(page.contains("usher_requests_total{model=\"mock\",outcome=\"served\"} 0"), "{page}");
}

#[tokio::test]
async fn a_stream_that_opens_early_has_its_first_token_later() {
    let server = SimServer::start(&["--opens-early", "--prefill-speed=0.01"]).await;
    let gateway = Gateway::builder().endpoints([server.address]).start().await;
    // The engine takes 2.5 ms for each of these tokens.
    let mut body = chat(["word ".repeat(200)]);
    body["stream"] = true.into();
    assert!(gateway.post(&body).await.text().starts_with(": ping"));
    until("the end", async || gateway.metric("usher_time_to_first_token_seconds_count").await == 1.0).await;
    assert!(gateway.metric("usher_time_to_first_token_seconds_sum").await >= 0.5);
}

#[tokio::test]
async fn only_a_404_about_the_model_takes_it_off_a_pod_and_that_is_logged() {
    let pods = MockPod::pool(1);
    pods[0].state().models = Some(vec!["mock".into()]);
    let gateway = Gateway::over(&pods).await;
    until("the list", async || gateway.endpoint(pods[0].address).await["models"] == json!(["mock"])).await;
    for (message, lines) in [("Response with id 'resp_model_7' not found.", 0), ("The model `mock` does not exist.", 1)]
    {
        pods[0].state().reply = Some(json!({"error": {"message": message, "code": 404}}).to_string());
        gateway.send(client::post(&chat(["Hi"]), &[(SCRIPT_HEADER, "404")])).await;
        gateway.settled().await;
        until("the log", async || gateway.sidecar.log().matches("does not have a model").count() == lines).await;
    }
}

#[tokio::test]
async fn a_pod_that_envoy_cannot_be_told_of_is_not_picked() {
    let (pods, folder) = (MockPod::pool(2), tempfile::tempdir().unwrap());
    let list = folder.path().join("list");
    std::fs::write(&list, pods[0].address.to_string()).unwrap();
    let gateway = Gateway::builder().serve(["--endpoints-file".as_ref(), list.as_os_str()]).start().await;

    let obstacle = gateway.dir.path().join("endpoints.json.new");
    std::fs::create_dir(&obstacle).unwrap();
    std::fs::write(&list, format!("{}\n{}\n", pods[0].address, pods[1].address)).unwrap();
    until("the new pod", async || gateway.endpoint(pods[1].address).await["state"] == "excluded").await;
    for serial in 0..20 {
        assert_eq!(gateway.post(&chat([prose(serial, 100)])).await.pod(), pods[0].address);
    }
    std::fs::remove_dir(&obstacle).unwrap();
    until("the new pod to join", async || gateway.endpoint(pods[1].address).await["state"] == "ready").await;
    assert!(!gateway.sidecar.log().contains("ejected"));
}

#[tokio::test]
async fn a_gateway_whose_filter_did_not_load_is_not_ready_and_says_why() {
    let (pods, module) = (MockPod::pool(1), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&module, "not a module").unwrap();
    let gateway = Gateway::builder().pods(&pods).module(module.path().into()).launch().await;
    for (address, path) in [(gateway.health, "/ready"), (gateway.metrics, "/readyz")] {
        until("the reason", async || get(address, path).await.text().contains("filter has not called")).await;
        assert_eq!(get(address, path).await.status, 503);
    }
    gateway.sidecar.logs("loading the filter failed").await;
}

#[tokio::test]
async fn a_server_that_closes_its_connections_in_silence_is_asked_to_say_so() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    let mut asked = Vec::new();
    for server in ["uvicorn", "uvicorn", "llama.cpp", "llama.cpp"] {
        pods[0].state().server = Some(server);
        gateway.post(&chat(["Hi"])).await.pod();
        asked.push(pods[0].state().requests.last().unwrap().headers().contains_key("connection"));
    }
    assert_eq!(asked, [false, false, false, true]);
}

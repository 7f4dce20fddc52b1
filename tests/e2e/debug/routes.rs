//! The debug listener's other routes, its errors, and whom it turns away.

use futures::{StreamExt as _, stream};
use http_body_util::{BodyExt as _, StreamBody};
use hyper::body::Frame;
use usher_harness::{Gateway, MockPod, client, get, mock::vllm_page, until};

use crate::*;

const LEVEL: &str = "/debug/log-level";

#[tokio::test]
async fn the_pool_and_the_settings_are_shown_and_unknown_is_null() {
    let pods = MockPod::pool(2);
    pods[0].state().metrics = Some(vllm_page(2, 1, 0.25));
    pods[1].state().metrics = None;
    let gateway = prompt_gateway().pods(&pods).serve(["--compat-metrics=old"]).start().await;
    until("the first page", async || gateway.endpoint(pods[0].address).await["kv_usage"] == 0.25).await;
    until("the error", async || gateway.endpoint(pods[1].address).await["metrics_error"].is_string()).await;
    let mute = gateway.endpoint(pods[1].address).await;
    for field in ["reason", "waiting", "kv_usage", "metrics_age_ms", "cache_hit_ratio", "prefill_tokens_per_second"] {
        assert_eq!(mute.get(field), Some(&Value::Null), "{field}");
    }

    let _open = gateway.stream(&essay("tides")).await;
    let pool = get(gateway.debug, "/debug/endpoints").await.json();
    assert_eq!([&pool["ready"], &pool["total"], &pool["queue"]["in_flight"], &pool["queue"]["requests"]], [2, 2, 1, 0]);
    assert!(gateway.endpoints().await.iter().any(|endpoint| endpoint["cache_hit_ratio"] == 0.0));
    let config = get(gateway.debug, "/debug/config").await.json();
    assert_eq!([&config["policy"], &config["compatMetrics"]], ["usher", "old"]);
}

#[tokio::test]
async fn the_log_level_is_taken_in_any_form_and_each_change_is_logged_once() {
    let gateway = Gateway::over(&MockPod::pool(1)).await;
    assert_eq!(get(gateway.debug, LEVEL).await.json(), json!({"level": "info"}));
    for (body, level) in
        [("WARN\r\n", "warn"), ("\"debug\"", "debug"), ("\u{feff}{\"level\": \"trace\"}", "trace"), ("trace", "trace")]
    {
        assert_eq!(gateway.set_log_level(body).await.json(), json!({"level": level}));
    }
    let pieces = stream::iter(["in", "fo"]).map(|piece| Ok(Frame::data(piece.into())));
    let chunked = client::request(Method::PUT, LEVEL, &[], StreamBody::new(pieces).boxed_unsync());
    assert_eq!(client::send(gateway.debug, chunked).await.json(), json!({"level": "info"}));
    assert_eq!(gateway.sidecar.log().matches("log level changed").count(), 4);
}

#[tokio::test]
async fn a_wrong_call_is_told_what_would_be_right() {
    let gateway = Gateway::over(&MockPod::pool(1)).await;
    for (method, path, body, status, hint) in [
        (Method::GET, "/metrics", "", 404, "/debug/endpoints, /debug/picks"),
        (Method::GET, "/debug/explain", "", 405, "takes POST"),
        (Method::POST, LEVEL, "debug", 405, "takes GET, PUT"),
        (Method::GET, "/debug/picks?id=1", "", 400, "takes request_id, search, ids, only, limit"),
        (Method::GET, "/debug/picks?limit=0", "", 400, "from 1 to 1000"),
        (Method::GET, "/debug/picks?limit=1&limit=2", "", 400, "twice"),
        (Method::GET, "/debug/picks?only=%ff", "", 400, "open, slow and failed"),
        (Method::GET, "/debug/config?all", "", 400, "takes none"),
        (Method::POST, "/debug/explain", "", 400, "send the body"),
        (Method::POST, "/debug/explain?path=chat", "{}", 400, client::CHAT),
        (Method::PUT, LEVEL, r#"{"level": 3}"#, 400, "error, warn, info, debug and trace"),
        (Method::PUT, LEVEL, &" ".repeat(2000), 413, "over 1024 bytes"),
    ] {
        let reply = debug(&gateway, method, path, &[], body).await;
        assert!(reply.status == status && reply.json()["error"].as_str().unwrap().contains(hint), "{path}: {reply:?}");
    }
    assert_eq!(get(gateway.debug, "/debug/explain").await.header("allow"), "POST");
    assert_eq!(debug(&gateway, Method::HEAD, "/", &[], "").await.status, 200);
    assert!(get(gateway.metrics, "/debug/picks").await.text().contains("this port has /metrics, /healthz, /readyz"));
    assert_eq!(get(gateway.metrics, "/healthz?verbose").await.status, 200);
}

#[tokio::test]
async fn other_sites_can_neither_read_nor_write() {
    let gateway = Gateway::over(&MockPod::pool(1)).await;
    let status = async |method, path, header| debug(&gateway, method, path, &[header], "debug").await.status;
    for path in ["/", "/debug/endpoints", "/debug/picks", "/debug/explain", "/debug/config", LEVEL] {
        for host in ["site.example", "localhost.site.example:9091", "127.0.0.1.site.example"] {
            assert_eq!(status(Method::GET, path, ("host", host)).await, 403, "{host}{path}");
        }
    }
    for host in ["localhost:1234", "LOCALHOST", "127.0.0.1:9091", "[::1]:9091"] {
        assert_eq!(status(Method::GET, "/debug/config", ("host", host)).await, 200, "{host}");
    }
    for header in [
        ("host", "site.example"),
        ("origin", "http://site.example"),
        ("origin", "null"),
        ("sec-fetch-site", "same-site"),
    ] {
        assert_eq!(status(Method::PUT, LEVEL, header).await, 403, "{header:?}");
        assert_eq!(status(Method::POST, "/debug/explain", header).await, 403, "{header:?}");
    }
    assert_eq!(get(gateway.debug, LEVEL).await.json()["level"], "info");
    let own_origin = format!("http://{}", gateway.debug);
    assert_eq!(status(Method::PUT, LEVEL, ("origin", &own_origin)).await, 200);

    let page = get(gateway.debug, "/").await;
    assert!(page.header("content-security-policy").starts_with("default-src 'none'; script-src 'nonce-"));
    let scrape = client::request(Method::GET, "/metrics", &[("host", "usher.llm.svc")], client::full(""));
    assert_eq!(client::send(gateway.metrics, scrape).await.status, 200);
}

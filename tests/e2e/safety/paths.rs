//! The traffic port serves inference and nothing else.

use http::Method;
use usher_harness::{
    Gateway, MockPod,
    client::{full, request},
    mock::POD_HEADER,
};

const ADMIN: [&str; 15] = [
    "/metrics",
    "/sleep?level=2",
    "/update_weights_from_disk",
    "/collective_rpc",
    "/v1/load_lora_adapter",
    "/models",
    "/models/load",
    "/v2/repository/models/m/unload",
    "//sleep",
    "/%73leep",
    "/v1/responses/../../sleep",
    "/v1/responses/%2e%2e%2f%2e%2e%2fsleep",
    "/v2/models/..%2F..%2Fsleep%3F/infer",
    "/sleep?/v1/completions",
    "/health/../metrics",
];

async fn passes(gateway: &Gateway, method: Method, path: &str) -> bool {
    gateway.send(request(method, path, &[], full("{}"))).await.headers.contains_key(POD_HEADER)
}

#[tokio::test]
async fn by_default_every_route_for_inference_passes_and_no_other_however_it_is_spelt() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    for path in usher_api::default_paths().map(|path| path.replace('*', "x")) {
        let method = if path.starts_with("/v1/models") || path == "/models" { Method::GET } else { Method::POST };
        assert!(
            passes(&gateway, method.clone(), &path).await && passes(&gateway, method, &format!("{path}?a=b")).await,
            "{path}"
        );
    }
    for path in ADMIN {
        assert!(!passes(&gateway, Method::POST, path).await, "{path}");
    }
    assert!(!passes(&gateway, Method::GET, "/metrics").await);
}

#[tokio::test]
async fn a_star_forwards_all() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::builder().pods(&pods).init(["--path=*"]).start().await;
    for path in ADMIN {
        assert!(passes(&gateway, Method::POST, path).await, "{path}");
    }
}

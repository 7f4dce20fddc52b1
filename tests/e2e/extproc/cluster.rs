//! Objectives, rewrites and the Go picker's Role, against a real API server. With `USHER_CRDS` set to a folder of the
//! upstream definitions, those are installed where it has them.

use std::net::SocketAddr;

use futures::{StreamExt as _, stream};
use http::Method;
use serde_json::{Value, json};
use usher_harness::{
    Gateway, MockPod,
    client::{self, full, post},
    control_plane::{ControlPlane, Namespace, pod_addresses},
    extproc::{Host, Picker},
    free_address, get,
    mock::vllm_page,
    until, usher,
};

use crate::{
    complaints,
    routing::{NEVER_STALE, saturate},
    serving::{assert_health, passes},
};

const NEW: &str = "llm-d.ai/v1alpha2";
const OLD: &str = "inference.networking.x-k8s.io/v1alpha2";
const OBJECTIVE: &str = "InferenceObjective";
const REWRITE: &str = "InferenceModelRewrite";

/// A namespace with the pool `ours`, its one pod, and an account that may read those and these groups' rules.
async fn pool(plane: &ControlPlane, name: &str, groups: &[&str]) -> (Namespace, MockPod) {
    let (namespace, pod) = (plane.namespace(name).await, MockPod::at(pod_addresses(1)[0]));
    namespace.ready_pod("model-0", "model", pod.address.ip()).await;
    namespace.create_pool("ours", "model", &[pod.address.port()]).await;
    let groups = [&["", "inference.networking.k8s.io"], groups].concat();
    let rule = json!({"apiGroups": groups, "resources": ["*"], "verbs": ["list", "watch"]});
    namespace.grant("default", "reader", json!([rule])).await;
    let account = format!("system:serviceaccount:{name}:default");
    allowed(
        plane,
        json!({"user": account, "resourceAttributes": {"namespace": name, "verb": "list", "resource": "pods"}}),
    )
    .await;
    (namespace, pod)
}

/// A new Role takes a moment to count.
async fn allowed(plane: &ControlPlane, spec: Value) {
    let review =
        async || plane.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", json!({"spec": spec})).await;
    until("the right to be granted", async || review().await["status"]["allowed"] == true).await;
}

/// Returns the object's path.
async fn create(namespace: &Namespace, version: &str, kind: &str, name: &str, spec: Value) -> String {
    let path = namespace.path(version, &format!("{}s", kind.to_lowercase()));
    let object = json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec});
    namespace.api.create(&path, object).await;
    format!("{path}/{name}")
}

fn rewrite(pool: &str, from: &[&str], targets: Value) -> Value {
    let matches = Vec::from_iter(from.iter().map(|name| json!({"model": {"value": name}})));
    json!({"poolRef": {"name": pool}, "rules": [{"matches": matches, "targets": targets}]})
}

fn to(model: &str) -> Value {
    json!([{"modelRewrite": model}])
}

fn model_of(request: &http::Request<bytes::Bytes>) -> String {
    serde_json::from_slice::<Value>(request.body()).unwrap()["model"].as_str().unwrap().into()
}

async fn arrives_as(frontend: SocketAddr, pod: &MockPod, model: &str, headers: &[(&str, &str)]) -> String {
    assert_eq!(client::send(frontend, post(&json!({"model": model, "prompt": "Hi"}), headers)).await.status, 200);
    model_of(&pod.state().requests.pop().unwrap())
}

/// One API server for all, in the order in which the definitions come.
#[tokio::test]
async fn against_a_real_api_server() {
    let plane = ControlPlane::start().await;
    plane.install_pool_crd().await;
    without_the_definitions_or_rights_to_them_it_is_quiet(&plane).await;

    let (namespace, pod) = pool(&plane, "llm", &["llm-d.ai", "inference.networking.x-k8s.io"]).await;
    let [grpc, health] = [(); 2].map(|()| free_address());
    let gateway = Gateway::builder()
        .env("KUBECONFIG", plane.kubeconfig_of("llm", "default").await)
        .serve([
            "--pool-name=ours",
            "--secure-serving=false",
            "--trust-headers=rewrite,objective",
            "--queue-max-requests=1",
            NEVER_STALE,
        ])
        .serve([format!("--grpc-bind={}", grpc.ip()), format!("--grpc-port={}", grpc.port())])
        .serve([format!("--grpc-health-port={}", health.port())])
        .start()
        .await;
    let proxy = Host::default().start(grpc).await;
    let frontends = [gateway.listen, proxy.listen];

    for (version, kind) in [(NEW, OBJECTIVE), (NEW, REWRITE), (OLD, OBJECTIVE), (OLD, REWRITE)] {
        plane.install_crd(version, kind).await;
    }
    rewrites_follow_their_precedence(&namespace, &pod, &gateway, frontends).await;
    a_split_lands_within_three_points(&namespace, &pod, frontends).await;
    objectives_decide_who_is_shed(&namespace, &pod, &gateway, frontends).await;
    gateway.settled().await;
    let log = gateway.sidecar.log();
    assert!(matches!(complaints(&log)[..], [line] if line.contains("InferenceModelRewrite broken")), "{log}");

    a_selector_source_is_quiet(&plane, &pod).await;
    a_v1_objective_selects_pools_by_their_labels(&plane, &namespace).await;
    the_go_picker_s_line_works_and_guards_its_metrics(&plane, &pod).await;
}

async fn without_the_definitions_or_rights_to_them_it_is_quiet(plane: &ControlPlane) {
    let _pool = pool(plane, "plain", &[]).await;
    let kubeconfig = plane.kubeconfig_of("plain", "default").await;
    plane.freeze();
    let picker = Picker::launch(usher().env("KUBECONFIG", kubeconfig).args(["serve", "--pool-name=ours"])).await;
    assert_health(picker.health, false).await;
    plane.thaw();
    until("readiness", async || passes(picker.health, "readiness").await).await;
    assert!(!picker.process.log().contains("llm-d.ai") && !picker.process.log().contains("x-k8s.io"));
}

async fn rewrites_follow_their_precedence(
    namespace: &Namespace,
    pod: &MockPod,
    gateway: &Gateway,
    frontends: [SocketAddr; 2],
) {
    let mixed = json!([{"modelRewrite": "x", "weight": 1}, {"modelRewrite": "y"}]);
    create(namespace, NEW, REWRITE, "another-pool", rewrite("theirs", &["a"], to("wrong"))).await;
    create(namespace, OLD, REWRITE, "broken", rewrite("ours", &["a"], mixed)).await;
    let all = create(namespace, NEW, REWRITE, "catch-all", rewrite("ours", &[], to("from-all"))).await;
    let first = create(namespace, OLD, REWRITE, "exact-1", rewrite("ours", &["a"], to("from-first"))).await;
    create(namespace, NEW, REWRITE, "exact-2", rewrite("ours", &["a", "b"], to("from-second"))).await;
    gateway.sidecar.logs("\"rewrites\":3").await;
    let header = [("x-llm-d-model-name-rewrite", "from-header")];
    for frontend in frontends {
        for (asked, expected) in [("a", "from-first"), ("b", "from-second"), ("c", "from-all")] {
            assert_eq!(arrives_as(frontend, pod, asked, &header).await, expected);
        }
    }

    namespace.api.delete(&all).await;
    namespace.api.delete(&first).await;
    for frontend in frontends {
        until("the deletion", async || arrives_as(frontend, pod, "a", &[]).await == "from-second").await;
        until("the deletion", async || arrives_as(frontend, pod, "c", &[]).await == "c").await;
        for name in [header[0].0, "x-gateway-model-name-rewrite"] {
            assert_eq!(arrives_as(frontend, pod, "c", &[(name, "from-header")]).await, "from-header");
        }
    }
}

async fn a_split_lands_within_three_points(namespace: &Namespace, pod: &MockPod, frontends: [SocketAddr; 2]) {
    let targets = json!([{"modelRewrite": "stable", "weight": 90}, {"modelRewrite": "canary", "weight": 10}]);
    create(namespace, NEW, REWRITE, "split", rewrite("ours", &["chat"], targets)).await;
    for frontend in frontends {
        until("the split", async || arrives_as(frontend, pod, "chat", &[]).await != "chat").await;
        let send = async |_| assert_eq!(client::send(frontend, post(&json!({"model": "chat"}), &[])).await.status, 200);
        stream::iter(0..2000).for_each_concurrent(8, send).await;
        let models = Vec::from_iter(pod.state().requests.drain(..).map(|request| model_of(&request)));
        let [stable, canary] = ["stable", "canary"].map(|name| models.iter().filter(|model| *model == name).count());
        eprintln!("split: {stable} to {canary}");
        assert!(stable + canary == 2000 && (140..=260).contains(&canary));
    }
}

async fn objectives_decide_who_is_shed(
    namespace: &Namespace,
    pod: &MockPod,
    gateway: &Gateway,
    frontends: [SocketAddr; 2],
) {
    create(namespace, NEW, OBJECTIVE, "urgent", json!({"poolRef": {"name": "ours"}, "priority": 5})).await;
    for (version, name, pool) in [(NEW, "theirs", "theirs"), (NEW, "new", "ours"), (OLD, "old", "ours")] {
        create(namespace, version, OBJECTIVE, name, json!({"poolRef": {"name": pool}, "priority": -1})).await;
    }
    gateway.sidecar.logs("\"objectives\":3").await;
    for frontend in frontends {
        let held = saturate(pod, frontend, gateway.debug).await;
        let ask = |header, name| client::send(frontend, post(&json!({"model": "c"}), &[(header, name)]));
        let ordinary = tokio::spawn(ask("x-other", "none"));
        until("the queue to be full", async || gateway.queued().await == 1).await;
        for (header, name, reason) in [
            ("x-llm-d-inference-objective", "old", "shed"),
            ("x-gateway-inference-objective", "new", "shed"),
            ("x-llm-d-inference-objective", "theirs", "queue_full"),
        ] {
            let reply = ask(header, name).await;
            assert_eq!((reply.status, reply.header("x-usher-reason")), (429, reason));
        }
        let urgent = tokio::spawn(ask("x-llm-d-inference-objective", "urgent"));
        assert_eq!(ordinary.await.unwrap().header("x-usher-reason"), "shed");
        pod.state().metrics = Some(vllm_page(0, 0, 0.0));
        drop(held);
        assert_eq!(urgent.await.unwrap().status, 200);
    }
}

async fn a_selector_source_is_quiet(plane: &ControlPlane, pod: &MockPod) {
    let mut command = usher();
    command.env("KUBECONFIG", plane.kubeconfig_of("plain", "default").await).arg("serve");
    command.args(["--endpoint-selector=app=model", &format!("--endpoint-target-ports={}", pod.address.port())]);
    let picker = Picker::launch(&mut command).await;
    picker.ready().await;
    assert!(!picker.process.log().contains("Kubernetes watch"), "{}", picker.process.log());
}

async fn the_go_picker_s_line_works_and_guards_its_metrics(plane: &ControlPlane, pod: &MockPod) {
    let rbac = "/apis/rbac.authorization.k8s.io/v1";
    let rules = json!([{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]);
    plane.create(&format!("{rbac}/clusterroles"), json!({"metadata": {"name": "scraper"}, "rules": rules})).await;
    for (name, role) in [("reviews", "system:auth-delegator"), ("scrapes", "scraper")] {
        let subjects = json!([{"kind": "ServiceAccount", "name": "default", "namespace": "llm"}]);
        let role = json!({"kind": "ClusterRole", "name": role});
        let binding = json!({"metadata": {"name": name}, "roleRef": role, "subjects": subjects});
        plane.create(&format!("{rbac}/clusterrolebindings"), binding).await;
    }
    let scrape = json!({"path": "/metrics", "verb": "get"});
    allowed(plane, json!({"user": "system:serviceaccount:llm:default", "nonResourceAttributes": scrape})).await;

    let mut command = usher();
    command.env("KUBECONFIG", plane.kubeconfig_of("llm", "default").await);
    let picker = Picker::launch(command.args(["-pool-name", "ours", "-pool-namespace", "llm", "--v", "1"])).await;
    let proxy = Host { tls: true, ..Host::default() }.start(picker.grpc).await;
    picker.ready().await;
    until("the rewrite", async || arrives_as(proxy.listen, pod, "b", &[]).await == "from-second").await;

    assert_eq!(get(picker.metrics, "/metrics").await.status, 401);
    let [scraper, stranger] = [plane.token_of("llm", "default").await, plane.token_of("plain", "default").await];
    for (token, status) in [(scraper.as_str(), 200), (&stranger, 403), ("forged", 401)] {
        let headers = [("authorization", &*format!("Bearer {token}"))];
        let reply = client::send(picker.metrics, client::request(Method::GET, "/metrics", &headers, full(""))).await;
        assert_eq!(reply.status, status);
    }
}

async fn a_v1_objective_selects_pools_by_their_labels(plane: &ControlPlane, namespace: &Namespace) {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = |name, storage| json!({"name": name, "served": true, "storage": storage, "schema": schema});
    let definition = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/inferenceobjectives.llm-d.ai";
    plane.patch(definition, json!({"spec": {"versions": [version("v1alpha2", true), version("v1", false)]}})).await;
    until("v1", async || plane.send("GET", "/apis/llm-d.ai/v1/inferenceobjectives", None).await.unwrap().0 == 200)
        .await;
    let selector = json!({"poolSelector": {"matchLabels": {"tier": "gold"}}});
    create(namespace, "llm-d.ai/v1", OBJECTIVE, "selecting", selector).await;
    create(namespace, "llm-d.ai/v1", OBJECTIVE, "listing", json!({"poolRefs": [{"name": "ours"}]})).await;

    let mut command = usher();
    command.env("KUBECONFIG", plane.kubeconfig_of("llm", "default").await).args(["serve", "--pool-name=ours"]);
    let picker = Picker::launch(&mut command).await;
    picker.process.logs("\"objectives\":4").await;
    let pool = namespace.path("inference.networking.k8s.io/v1", "inferencepools/ours");
    plane.patch(&pool, json!({"metadata": {"labels": {"tier": "gold"}}})).await;
    picker.process.logs("\"objectives\":5").await;
}

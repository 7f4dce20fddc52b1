//! The objects that tests need, and the kubelet's part in a pod's life.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    path::Path,
};

use serde_json::{Value, json};

use super::{Api, ControlPlane};
use crate::{free_address, until};

/// Free loopback addresses with one port and an IP each, as the pods of a pool have.
pub fn pod_addresses(count: usize) -> Vec<SocketAddr> {
    let port = free_address().port();
    // `free_address` keeps to 127.64.0.0 and above.
    let first = fastrand::u32(Ipv4Addr::new(127, 1, 0, 0).to_bits()..Ipv4Addr::new(127, 63, 0, 0).to_bits());
    let addresses = (first..).map(|ip| SocketAddr::from((Ipv4Addr::from_bits(ip), port)));
    addresses.filter(|address| TcpListener::bind(address).is_ok()).take(count).collect()
}

impl ControlPlane {
    /// Creates a namespace that can take pods.
    pub async fn namespace(&self, name: &str) -> Namespace {
        self.create("/api/v1/namespaces", json!({"metadata": {"name": name}})).await;
        let namespace = Namespace { api: Api::clone(self), name: name.into() };
        self.create(&namespace.path("v1", "serviceaccounts"), json!({"metadata": {"name": "default"}})).await;
        namespace
    }

    /// Installs a namespaced custom resource, such as `("inference.networking.k8s.io/v1", "InferencePool")`. The
    /// definition is the upstream one if the folder `$USHER_CRDS` has it, and else one that accepts any fields.
    pub async fn install_crd(&self, api_version: &str, kind: &str) {
        let (group, version) = api_version.split_once('/').unwrap();
        let plural = format!("{}s", kind.to_lowercase());
        let upstream = std::env::var_os("USHER_CRDS").map(|folder| {
            assert!(Path::new(&folder).is_dir(), "USHER_CRDS is not a folder");
            Path::new(&folder).join(format!("{group}_{plural}.yaml"))
        });
        if let Some(file) = upstream.filter(|file| file.exists()) {
            let output = self.command("kubectl").args(["create", "-f"]).arg(file).output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        } else {
            let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            let definition = json!({
                "metadata": {
                    "name": format!("{plural}.{group}"),
                    "annotations": {"api-approved.kubernetes.io": "unapproved, for tests only"},
                },
                "spec": {
                    "group": group,
                    "scope": "Namespaced",
                    "names": {"kind": kind, "plural": plural},
                    "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
                },
            });
            self.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition).await;
        }
        let path = format!("/apis/{api_version}/{plural}");
        until(&format!("{kind} to be served"), async || self.send("GET", &path, None).await.unwrap().0 == 200).await;
    }

    pub async fn install_pool_crd(&self) {
        self.install_crd(POOL_API, "InferencePool").await;
    }
}

const POOL_API: &str = "inference.networking.k8s.io/v1";

/// One namespace, as the administrator.
#[derive(Clone)]
pub struct Namespace {
    pub api: Api,
    pub name: String,
}

impl Namespace {
    /// The path of a collection or an object, as in `path("v1", "pods/a")` or `path("apps/v1", "deployments")`.
    pub fn path(&self, api_version: &str, rest: &str) -> String {
        let root = if api_version == "v1" { "api" } else { "apis" };
        format!("/{root}/{api_version}/namespaces/{}/{rest}", self.name)
    }

    /// Creates a pod with the label `app`, on `node-0`. It has no IP yet, and meets the restricted security level.
    pub async fn create_pod(&self, name: &str, app: &str) {
        self.create_pod_on(name, app, "node-0").await;
    }

    pub async fn create_pod_on(&self, name: &str, app: &str, node: &str) {
        let security = json!({
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        let pod = json!({
            "metadata": {"name": name, "labels": {"app": app}},
            "spec": {"nodeName": node, "containers": [{"name": "server", "image": "none", "securityContext": security}]},
        });
        self.api.create(&self.path("v1", "pods"), pod).await;
    }

    /// Creates a pod that is ready at `ip`.
    pub async fn ready_pod(&self, name: &str, app: &str, ip: IpAddr) {
        self.create_pod(name, app).await;
        self.run_pod(name, ip).await;
    }

    /// Gives a pod its IP, and makes it ready.
    pub async fn run_pod(&self, name: &str, ip: IpAddr) {
        let conditions = json!([{"type": "Ready", "status": "True"}]);
        self.patch_status(
            name,
            json!({"phase": "Running", "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions}),
        )
        .await;
    }

    pub async fn set_ready(&self, name: &str, ready: bool) {
        let status = if ready { "True" } else { "False" };
        self.patch_status(name, json!({"conditions": [{"type": "Ready", "status": status}]})).await;
    }

    pub async fn patch_status(&self, name: &str, status: Value) {
        self.api.patch(&self.path("v1", &format!("pods/{name}/status")), json!({"status": status})).await;
    }

    pub async fn patch_metadata(&self, name: &str, metadata: Value) {
        self.api.patch(&self.path("v1", &format!("pods/{name}")), json!({"metadata": metadata})).await;
    }

    /// Starts a pod's grace period: it gets a deletion timestamp, and stays Ready.
    pub async fn terminate_pod(&self, name: &str) {
        self.api.delete(&self.path("v1", &format!("pods/{name}"))).await;
    }

    /// Removes a pod at once.
    pub async fn delete_pod(&self, name: &str) {
        self.api.delete(&self.path("v1", &format!("pods/{name}?gracePeriodSeconds=0"))).await;
    }

    /// Creates an InferencePool for the pods with the label `app`, and returns its path.
    pub async fn create_pool(&self, name: &str, app: &str, ports: &[u16]) -> String {
        let pool = json!({
            "apiVersion": POOL_API,
            "kind": "InferencePool",
            "metadata": {"name": name},
            "spec": {
                "selector": {"matchLabels": {"app": app}},
                "targetPorts": ports.iter().map(|port| json!({"number": port})).collect::<Vec<_>>(),
                "endpointPickerRef": {"name": "usher", "port": {"number": 9002}},
            },
        });
        let pools = self.path(POOL_API, "inferencepools");
        self.api.create(&pools, pool).await;
        format!("{pools}/{name}")
    }

    /// Gives a service account of this namespace some RBAC rules. `role` names them.
    pub async fn grant(&self, account: &str, role: &str, rules: Value) {
        let rbac = "rbac.authorization.k8s.io/v1";
        self.api.create(&self.path(rbac, "roles"), json!({"metadata": {"name": role}, "rules": rules})).await;
        let binding = json!({
            "metadata": {"name": role},
            "roleRef": {"kind": "Role", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": self.name}],
        });
        self.api.create(&self.path(rbac, "rolebindings"), binding).await;
    }
}

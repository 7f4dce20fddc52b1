//! A real Kubernetes control plane: etcd and kube-apiserver, and on request the scheduler and the controller manager.
//! There is no kubelet, so a test writes each pod's status itself.

mod api;
mod objects;

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::Command,
};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;
use tempfile::TempDir;

pub use self::{
    api::Api,
    objects::{Namespace, pod_addresses},
};
use crate::{Process, free_address, process::Signal, tool, until};

/// It dereferences to the administrator's [`Api`].
pub struct ControlPlane {
    admin: Api,
    address: SocketAddr,
    etcd_address: SocketAddr,
    server: Process,
    _etcd: Process,
    dir: TempDir,
}

impl std::ops::Deref for ControlPlane {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.admin
    }
}

impl ControlPlane {
    pub async fn start() -> Self {
        let dir = TempDir::new().unwrap();
        let (address, etcd_address) = (free_address(), free_address());
        let token = format!("{:032x}", fastrand::u128(..));
        write_credentials(dir.path(), address, &token);
        let mut etcd = etcd(dir.path(), etcd_address);
        etcd.listens_on(etcd_address).await;
        let server = api_server(dir.path(), address, etcd_address);
        let admin = Api::new(address, &dir.path().join("ca.crt"), &token);
        let mut plane = Self { admin, address, etcd_address, server, _etcd: etcd, dir };
        plane.write_kubeconfig(&plane.kubeconfig(), &token, "default");
        plane.ready().await;
        plane
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.path().join("kubeconfig")
    }

    /// The authority that signed the certificate of every component.
    pub fn ca_file(&self) -> PathBuf {
        self.dir.path().join("ca.crt")
    }

    /// A kubeconfig with the token and namespace of an existing service account, as its pods would have.
    pub async fn kubeconfig_of(&self, namespace: &str, account: &str) -> PathBuf {
        let path = self.dir.path().join(format!("kubeconfig-{namespace}-{account}"));
        self.write_kubeconfig(&path, &self.token_of(namespace, account).await, namespace);
        path
    }

    /// `helm` or `kubectl`, as the administrator, and cut off from the developer's own settings.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(tool(name));
        command.env_clear().env("HOME", self.dir.path()).env("KUBECONFIG", self.kubeconfig());
        command
    }

    /// Kills the API server. etcd keeps the objects.
    pub fn stop(&mut self) {
        self.server.kill();
    }

    /// Kills the API server if it runs, and starts it again. Watches from before the last write then get a 410.
    pub async fn restart(&mut self) {
        self.stop();
        self.server = api_server(self.dir.path(), self.address, self.etcd_address);
        self.ready().await;
    }

    /// Stalls the API server, with its connections open.
    pub fn freeze(&self) {
        self.server.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.server.signal(Signal::CONT);
    }

    /// Starts kube-scheduler, and returns it with the address of its HTTPS port.
    pub async fn scheduler(&self) -> (Process, SocketAddr) {
        self.component("kube-scheduler", &[]).await
    }

    /// Starts kube-controller-manager with some controllers, such as `deployment,replicaset`.
    pub async fn controller_manager(&self, controllers: &str) -> (Process, SocketAddr) {
        let flags = ["--controllers", controllers, "--root-ca-file=ca.crt", "--flex-volume-plugin-dir=flex"];
        self.component("kube-controller-manager", &flags).await
    }

    async fn component(&self, name: &str, flags: &[&str]) -> (Process, SocketAddr) {
        let address = free_address();
        let mut command = serving(name, self.dir.path(), address);
        command.args(
            ["--kubeconfig", "--authentication-kubeconfig", "--authorization-kubeconfig"]
                .map(|flag| format!("{flag}=kubeconfig")),
        );
        command.args(["--leader-elect=false", "--authentication-skip-lookup"]).args(flags);
        let mut process = Process::spawn(name, &mut command);
        healthy(&mut process, &self.admin.at(address), "/healthz").await;
        (process, address)
    }

    async fn ready(&mut self) {
        healthy(&mut self.server, &self.admin, "/readyz").await;
    }

    fn write_kubeconfig(&self, path: &Path, token: &str, namespace: &str) {
        let cluster = json!({"server": format!("https://{}", self.address), "certificate-authority": self.ca_file()});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        });
        fs::write(path, config.to_string()).unwrap();
    }
}

async fn healthy(process: &mut Process, api: &Api, path: &str) {
    until(&format!("{path} of a Kubernetes component to pass"), async || {
        assert!(process.is_running(), "a Kubernetes component has exited");
        api.send("GET", path, None).await.is_ok_and(|(status, _)| status == 200)
    })
    .await;
}

fn write_credentials(dir: &Path, address: SocketAddr, token: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "usher test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let (key, accounts) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
    let certificate = CertificateParams::new([address.ip().to_string()]).unwrap().signed_by(&key, &authority).unwrap();
    for (name, content) in [
        ("ca.crt", authority.pem()),
        ("tls.crt", certificate.pem()),
        ("tls.key", key.serialize_pem()),
        ("accounts.key", accounts.serialize_pem()),
        ("accounts.pub", accounts.public_key_pem()),
        ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
    ] {
        fs::write(dir.join(name), content).unwrap();
    }
}

fn etcd(dir: &Path, address: SocketAddr) -> Process {
    let (client, peer) = (format!("http://{address}"), format!("http://{}", free_address()));
    let mut command = Command::new(tool("etcd"));
    command.current_dir(dir).args(["--data-dir=etcd", "--logger=zap", "--log-level=warn", "--unsafe-no-fsync"]);
    command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
    command.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
    Process::spawn("etcd", command.arg(format!("--initial-cluster=default={peer}")))
}

fn api_server(dir: &Path, address: SocketAddr, etcd: SocketAddr) -> Process {
    let mut command = serving("kube-apiserver", dir, address);
    command.arg(format!("--etcd-servers=http://{etcd}")).arg(format!("--advertise-address={}", address.ip())).args([
        "--endpoint-reconciler-type=none",
        "--client-ca-file=ca.crt",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=accounts.pub",
        "--service-account-signing-key-file=accounts.key",
        "--service-cluster-ip-range=10.96.0.0/24",
        // Streaming lists need a newer etcd.
        "--feature-gates=WatchList=false",
    ]);
    Process::spawn("kube-apiserver", &mut command)
}

/// A Kubernetes component that serves on `address` alone. By default each would listen on every interface.
fn serving(name: &str, dir: &Path, address: SocketAddr) -> Command {
    let mut command = Command::new(tool(name));
    command.env_clear().current_dir(dir).args(["--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key"]);
    command.arg(format!("--bind-address={}", address.ip())).arg(format!("--secure-port={}", address.port()));
    command
}

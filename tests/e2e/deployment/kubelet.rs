//! The kubelet's part, without containers: runs a pod's own commands, probes and hooks as local processes.
//!
//! A volume is a temporary folder, and the pod's network is a loopback IP of its own. Arguments are rewritten to match.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    process::Command,
};

use http::{Method, Version};
use k8s_openapi::api::core::v1::{self as api, Container, EnvVar, Probe};
use k8s_openapi::{api::apps::v1::Deployment, apimachinery::pkg::util::intstr::IntOrString};
use serde::de::DeserializeOwned;
use serde_json::json;
use tempfile::TempDir;
use usher::Client;
use usher_harness::{
    Process,
    client::{self, full},
    control_plane::{ControlPlane, Namespace, pod_addresses},
    process::{Signal, usher_path},
    tool, until,
};

pub struct Pod {
    pub name: String,
    pub uid: String,
    spec: api::PodSpec,
    ip: IpAddr,
    namespace: Namespace,
    kubeconfig: PathBuf,
    usher: PathBuf,
    /// In the order of their start.
    running: Vec<(Container, Process)>,
    volumes: TempDir,
}

impl Pod {
    /// Creates a pod of a Deployment, which the API server must admit, and starts its containers in order.
    pub async fn start(plane: &ControlPlane, namespace: &Namespace, deployment: &str) -> Self {
        Self::start_with(usher_path(), plane, namespace, deployment).await
    }

    /// The same, where usher's image holds this program.
    pub async fn start_with(usher: PathBuf, plane: &ControlPlane, namespace: &Namespace, deployment: &str) -> Self {
        let deployment: Deployment = get(namespace, "apps/v1", &format!("deployments/{deployment}")).await;
        let template = deployment.spec.unwrap().template;
        let mut metadata = template.metadata.unwrap();
        metadata.generate_name = deployment.metadata.name;
        let mut spec = template.spec.unwrap();
        // The scheduler's part. A pod without a node would have no grace period.
        spec.node_name = Some("node-0".into());
        let pod = plane.create(&namespace.path("v1", "pods"), json!({"metadata": metadata, "spec": spec})).await;
        let api::Pod { metadata, spec, .. } = serde_json::from_value(pod).unwrap();
        let spec = spec.unwrap();
        let account = spec.service_account_name.as_deref().unwrap_or("default");
        let mut pod = Self {
            name: metadata.name.unwrap(),
            uid: metadata.uid.unwrap(),
            ip: pod_addresses(1)[0].ip(),
            namespace: namespace.clone(),
            kubeconfig: plane.kubeconfig_of(&namespace.name, account).await,
            usher,
            running: Vec::new(),
            volumes: TempDir::new().unwrap(),
            spec: spec.clone(),
        };
        for volume in spec.volumes.iter().flatten() {
            pod.fill(volume).await;
        }
        for container in spec.init_containers.iter().flatten() {
            if container.restart_policy.is_some() {
                pod.launch(container).await;
            } else {
                assert!(pod.spawn(container).await.exit().await.success(), "{} failed", container.name);
            }
        }
        for container in &spec.containers {
            pod.launch(container).await;
        }
        pod
    }

    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    pub fn address(&self, port: u16) -> SocketAddr {
        SocketAddr::new(self.ip, port)
    }

    /// The address of a named container port.
    pub fn port(&self, name: &str) -> SocketAddr {
        let mut ports = self.running.iter().flat_map(|(container, _)| container.ports.iter().flatten());
        self.address(ports.find(|port| port.name.as_deref() == Some(name)).unwrap().container_port as u16)
    }

    pub fn container(&self, name: &str) -> &Process {
        &self.running.iter().find(|(container, _)| container.name == name).unwrap().1
    }

    /// Whether every container runs and passes its readiness and liveness probes.
    pub async fn is_ready(&mut self) -> bool {
        let mut ready = self.running.iter_mut().all(|(_, process)| process.is_running());
        for probe in self.running.iter().flat_map(|(it, _)| it.readiness_probe.iter().chain(&it.liveness_probe)) {
            ready = ready && self.passes(probe).await;
        }
        ready
    }

    pub async fn ready(&mut self) {
        until("the pod to be ready", async || self.is_ready().await).await;
    }

    /// Starts the main container's preStop hook, which is how a pod's end begins.
    pub async fn pre_stop(&self) -> Process {
        let container = &self.spec.containers[0];
        let hook = container.lifecycle.clone().and_then(|hooks| hooks.pre_stop?.exec?.command).unwrap();
        Process::spawn("preStop", &mut self.command(container, &hook).await)
    }

    /// Waits for the hook, and then ends the containers.
    pub async fn stop(self, mut hook: Process) {
        assert!(hook.exit().await.success(), "the preStop hook failed");
        self.terminate().await;
    }

    /// Ends the containers in the reverse order of their start.
    pub async fn terminate(mut self) {
        while let Some((container, mut process)) = self.running.pop() {
            process.signal(Signal::TERM);
            assert!(process.exit().await.success(), "{} did not stop cleanly", container.name);
        }
    }

    async fn launch(&mut self, container: &Container) {
        let process = self.spawn(container).await;
        self.running.push((container.clone(), process));
        if let Some(probe) = &container.startup_probe {
            until(&format!("{} to start", container.name), async || self.passes(probe).await).await;
        }
    }

    async fn spawn(&self, container: &Container) -> Process {
        // usher's containers rely on the image's entry point.
        let program = container
            .command
            .as_ref()
            .map_or_else(|| self.usher.clone(), |words| tool(words[0].rsplit('/').next().unwrap()));
        let words: Vec<_> =
            [program.display().to_string()].into_iter().chain(container.args.clone().unwrap()).collect();
        Process::spawn(&container.name, &mut self.command(container, &words).await)
    }

    async fn command(&self, container: &Container, words: &[String]) -> Command {
        let (mut variables, mut rewrites) =
            (Vec::new(), vec![("@usher-valkey:".into(), format!("@{}:", self.valkey().await))]);
        for variable in container.env.iter().flatten() {
            let value = rewritten(&self.value(container, variable).await, &rewrites);
            rewrites.push((format!("$({})", variable.name), value.clone()));
            variables.push((&variable.name, value));
        }
        rewrites.extend([("0.0.0.0".into(), self.ip.to_string()), ("=127.0.0.1".into(), format!("={}", self.ip))]);
        let mounts = container.volume_mounts.as_deref().unwrap_or_default();
        rewrites.extend(mounts.iter().map(|it| (it.mount_path.clone(), self.folder(&it.name).display().to_string())));
        let mut words = words.iter().map(|word| rewritten(word, &rewrites));

        let has_token = mounts.iter().any(|mount| mount.mount_path == "/var/run/secrets/kubernetes.io/serviceaccount");
        let mut command = Command::new(words.next().unwrap());
        command.args(words).env_clear().envs(variables);
        command.env("KUBECONFIG", if has_token { self.kubeconfig.clone() } else { "/dev/null".into() });
        command
    }

    /// The part of DNS: where the Service of the chart's Valkey leads. Without a pod, to an address that refuses.
    async fn valkey(&self) -> String {
        let pods = self.namespace.path("v1", "pods?labelSelector=app.kubernetes.io/name=usher-state");
        let pods = self.namespace.api.get(&pods).await;
        pods["items"][0]["status"]["podIP"].as_str().map_or(self.ip.to_string(), String::from)
    }

    async fn value(&self, container: &Container, variable: &EnvVar) -> String {
        let Some(source) = &variable.value_from else { return variable.value.clone().unwrap() };
        if let Some(field) = &source.field_ref {
            match field.field_path.as_str() {
                "metadata.name" => self.name.clone(),
                "metadata.uid" => self.uid.clone(),
                other => panic!("unknown field {other}"),
            }
        } else if let Some(field) = &source.resource_field_ref {
            let name = field.container_name.as_ref().unwrap_or(&container.name);
            let resources = json!(self.spec.containers.iter().find(|it| it.name == *name).unwrap().resources);
            let (kind, resource) = field.resource.split_once('.').unwrap();
            whole(resources[kind][resource].as_str().unwrap()).to_string()
        } else {
            let selector = source.secret_key_ref.as_ref().unwrap();
            let secret: api::Secret = get(&self.namespace, "v1", &format!("secrets/{}", selector.name)).await;
            String::from_utf8(secret.data.unwrap()[&selector.key].0.clone()).unwrap()
        }
    }

    fn folder(&self, volume: &str) -> PathBuf {
        self.volumes.path().join(volume)
    }

    async fn fill(&self, volume: &api::Volume) {
        let folder = self.folder(&volume.name);
        fs::create_dir(&folder).unwrap();
        if let Some(source) = &volume.config_map {
            let map: api::ConfigMap = get(&self.namespace, "v1", &format!("configmaps/{}", source.name)).await;
            for (name, content) in map.data.unwrap() {
                fs::write(folder.join(name), content).unwrap();
            }
        } else if let Some(source) = &volume.secret {
            let path = format!("secrets/{}", source.secret_name.as_ref().unwrap());
            for (key, content) in get::<api::Secret>(&self.namespace, "v1", &path).await.data.unwrap() {
                let item = source.items.iter().flatten().find(|item| item.key == key);
                fs::write(folder.join(item.map_or(&key, |item| &item.path)), content.0).unwrap();
            }
        }
    }

    async fn passes(&self, probe: &Probe) -> bool {
        let address = |port: &IntOrString| match port {
            IntOrString::String(name) => self.port(name),
            IntOrString::Int(number) => self.address(*number as u16),
        };
        if let Some(get) = &probe.http_get {
            let url = format!("http://{}{}", address(&get.port), get.path.as_ref().unwrap());
            Client::plain().get(&url).await.is_ok()
        } else if let Some(grpc) = &probe.grpc {
            is_serving(self.address(grpc.port as u16), grpc.service.as_ref().unwrap()).await
        } else {
            tokio::net::TcpStream::connect(address(&probe.tcp_socket.as_ref().unwrap().port)).await.is_ok()
        }
    }
}

fn rewritten(text: &str, rewrites: &[(String, String)]) -> String {
    rewrites.iter().fold(text.into(), |text: String, (from, to)| text.replace(from, to))
}

async fn get<T: DeserializeOwned>(namespace: &Namespace, api_version: &str, rest: &str) -> T {
    serde_json::from_value(namespace.api.get(&namespace.path(api_version, rest)).await).unwrap()
}

/// A gRPC health check. Each message is a frame of five bytes and one protobuf field.
async fn is_serving(address: SocketAddr, service: &str) -> bool {
    let length = service.len() as u8;
    let message = full([&[0, 0, 0, 0, length + 2, 0x0a, length], service.as_bytes()].concat());
    let headers = [("content-type", "application/grpc")];
    let mut request = client::request(Method::POST, "/grpc.health.v1.Health/Check", &headers, message);
    *request.version_mut() = Version::HTTP_2;
    client::try_send(address, request).await.is_ok_and(|reply| reply.body[..] == [0, 0, 0, 0, 2, 0x08, 1])
}

/// A quantity, rounded up as the downward API does.
fn whole(quantity: &str) -> u64 {
    let (number, unit) = quantity.split_at(quantity.find(char::is_alphabetic).unwrap_or(quantity.len()));
    let number: u64 = number.parse().unwrap();
    match unit {
        "" => number,
        "m" => number.div_ceil(1000),
        "Mi" => number << 20,
        "Gi" => number << 30,
        _ => panic!("unknown unit in {quantity}"),
    }
}

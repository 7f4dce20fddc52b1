//! `usher serve --grpc-port` behind a real Envoy that calls it over ext_proc, as a Gateway API implementation would.

use std::{ffi::OsString, fs, net::SocketAddr, process::Command};

use http::Request;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{
    MockPod, Process,
    client::{self, Body, Reply, get},
    free_address, gateway, until, usher,
};

const DESTINATION: &str = "x-gateway-destination-endpoint";
/// On a request: a JSON list that Envoy gives the picker as the subset hint, if [`Host::subsets`] is set.
pub const SUBSET_HEADER: &str = "x-test-subset";

/// The sidecar alone, with every port on loopback.
pub struct Picker {
    pub grpc: SocketAddr,
    pub health: SocketAddr,
    pub metrics: SocketAddr,
    pub debug: SocketAddr,
    pub process: Process,
}

impl Picker {
    /// Plain gRPC over these pods, once it is ready.
    pub async fn over(pods: &[MockPod], flags: &[&str]) -> Self {
        let list: Vec<_> = pods.iter().map(|pod| pod.address.to_string()).collect();
        Self::start([&["--secure-serving=false", "--endpoints", &list.join(",")], flags].concat()).await
    }

    /// `usher serve` with these flags, once it is ready.
    pub async fn start(flags: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        let picker = Self::launch(usher().arg("serve").args(flags.into_iter().map(Into::into))).await;
        picker.ready().await;
        picker
    }

    /// Adds the addresses to a command, runs it, and waits only for its ports to open.
    pub async fn launch(command: &mut Command) -> Self {
        let [grpc, health, metrics, debug] = [(); 4].map(|()| free_address());
        command.args([format!("--grpc-bind={}", grpc.ip()), format!("--grpc-port={}", grpc.port())]);
        command.args([format!("--grpc-health-port={}", health.port()), format!("--metrics-listen={metrics}")]);
        let mut process = Process::spawn("picker", command.arg(format!("--debug-listen={debug}")));
        process.listens_on(health).await;
        Self { grpc, health, metrics, debug, process }
    }

    pub async fn ready(&self) {
        until("the picker to be ready", async || get(self.metrics, "/readyz").await.status == 200).await;
    }

    /// The requests that are in flight on each endpoint.
    pub async fn bookings(&self) -> Vec<(SocketAddr, u64)> {
        let page = get(self.debug, "/debug/endpoints").await.json();
        let in_flight = |row: &Value| Some((row["address"].as_str()?.parse().ok()?, row["in_flight"].as_u64()?));
        page["endpoints"].as_array().unwrap().iter().filter_map(in_flight).filter(|(_, count)| *count > 0).collect()
    }

    pub async fn queued(&self) -> u64 {
        get(self.debug, "/debug/endpoints").await.json()["queue"]["requests"].as_u64().unwrap()
    }

    /// Waits until nothing is in flight or queued.
    pub async fn settled(&self) {
        until("every count to be zero", async || self.queued().await == 0 && self.bookings().await.is_empty()).await;
    }
}

/// How Envoy is set up. The default is like the Go picker's standalone chart, but without TLS or failing open.
#[derive(Clone)]
pub struct Host {
    /// The filter's `processing_mode`.
    pub mode: Value,
    /// A cluster of these with `override_host`, which follows the metadata. If empty, `ORIGINAL_DST` follows the header.
    pub members: Vec<SocketAddr>,
    /// Whether to call the picker over TLS.
    pub tls: bool,
    pub subsets: bool,
    /// Whether `override_host` tells the picker who served, which Envoy 1.36 cannot.
    pub reports_served: bool,
    pub retries: bool,
    pub buffer_bytes: u32,
    pub workers: u32,
    /// The format of a line for each request on Envoy's standard output.
    pub access_log: Option<&'static str>,
}

impl Default for Host {
    fn default() -> Self {
        Self::modes("FULL_DUPLEX_STREAMED", "FULL_DUPLEX_STREAMED")
    }
}

impl Host {
    /// With these modes for the bodies of requests and of replies.
    pub fn modes(request: &str, reply: &str) -> Self {
        let trailers = |mode| if mode == "FULL_DUPLEX_STREAMED" { "SEND" } else { "SKIP" };
        let mode = json!({
            "request_header_mode": "SEND", "request_body_mode": request, "request_trailer_mode": trailers(request),
            "response_header_mode": "SEND", "response_body_mode": reply, "response_trailer_mode": trailers(reply),
        });
        let buffer_bytes = if request == "BUFFERED" { 32 << 20 } else { 32 << 10 };
        Self {
            mode,
            members: Vec::new(),
            tls: false,
            subsets: false,
            reports_served: false,
            retries: false,
            buffer_bytes,
            workers: 1,
            access_log: None,
        }
    }

    pub fn overriding(self, pods: &[MockPod]) -> Self {
        Self { members: pods.iter().map(|pod| pod.address).collect(), retries: true, ..self }
    }

    /// Starts Envoy in front of the picker at this address.
    pub async fn start(self, picker: SocketAddr) -> Proxy {
        let (listen, config) = (free_address(), NamedTempFile::with_suffix(".json").unwrap());
        let resources = json!({"listeners": [self.listener(listen)], "clusters": [self.pool(), self.picker(picker)]});
        fs::write(&config, json!({"static_resources": resources}).to_string()).unwrap();
        let mut envoy = gateway::envoy(config.path(), self.workers);
        envoy.listens_on(listen).await;
        Proxy { listen, envoy }
    }

    fn listener(&self, listen: SocketAddr) -> Value {
        let subsets = json!({"default_source_code": {"inline_string": format!(
            "function envoy_on_request(handle)
               local text, list = handle:headers():get('{SUBSET_HEADER}'), {{}}
               if text == nil then return end
               for entry in text:gmatch('\"(.-)\"') do table.insert(list, entry) end
               handle:streamInfo():dynamicMetadata():set('envoy.lb.subset_hint', '{DESTINATION}-subset', list)
             end"
        )}});
        let ext_proc = json!({
            "grpc_service": {"envoy_grpc": {"cluster_name": "picker"}},
            "processing_mode": self.mode,
            "message_timeout": "1000s",
            "metadata_options": {
                "forwarding_namespaces": {"untyped": ["envoy.lb", "envoy.lb.subset_hint"]},
                "receiving_namespaces": {"untyped": ["envoy.lb"]},
            },
        });
        let mut filters = Vec::from_iter(self.subsets.then(|| extension("filters.http.lua.v3.Lua", subsets)));
        filters.push(extension("filters.http.ext_proc.v3.ExternalProcessor", ext_proc));
        filters.push(extension("filters.http.router.v3.Router", json!({})));

        let mut route = json!({"cluster": "pool", "timeout": "0s"});
        if self.retries {
            route["retry_policy"] = json!({"retry_on": "connect-failure", "num_retries": 3});
        }
        let host = json!({"name": "all", "domains": ["*"], "routes": [{"match": {"prefix": "/"}, "route": route}]});
        let log = |line| json!({"log_format": {"text_format_source": {"inline_string": line}}});
        let logs = Vec::from_iter(
            self.access_log.map(|line| extension("access_loggers.stream.v3.StdoutAccessLog", log(line))),
        );
        let http = json!({
            "access_log": logs,
            "stat_prefix": "http",
            "http_protocol_options": {"enable_trailers": true},
            "upgrade_configs": [{"upgrade_type": "websocket"}],
            "route_config": {"virtual_hosts": [host]},
            "http_filters": filters,
        });
        let http = extension("filters.network.http_connection_manager.v3.HttpConnectionManager", http);
        json!({
            "address": socket(listen),
            "per_connection_buffer_limit_bytes": self.buffer_bytes,
            "filter_chains": [{"filters": [http]}],
        })
    }

    fn pool(&self) -> Value {
        let mut pool = cluster("pool", &self.members, json!({"http_protocol_options": {"enable_trailers": true}}));
        if self.members.is_empty() {
            pool["load_assignment"].take();
            pool["type"] = "ORIGINAL_DST".into();
            pool["lb_policy"] = "CLUSTER_PROVIDED".into();
            pool["original_dst_lb_config"] = json!({"use_http_header": true, "http_header_name": DESTINATION});
        } else {
            let policy = |kind: &str, config| {
                let policy = extension(&format!("load_balancing_policies.{kind}"), config);
                json!({"policies": [{"typed_extension_config": policy}]})
            };
            let key = |name: &str| json!({"key": "envoy.lb", "path": [{"key": name}]});
            let mut config = json!({
                "override_host_sources": [{"metadata": key(DESTINATION)}],
                "fallback_policy": policy("round_robin.v3.RoundRobin", json!({})),
            });
            if self.reports_served {
                config["selected_host_key"] = key(&format!("{DESTINATION}-served"));
            }
            pool["load_balancing_policy"] = policy("override_host.v3.OverrideHost", config);
        }
        pool
    }

    fn picker(&self, address: SocketAddr) -> Value {
        let mut picker = cluster("picker", &[address], json!({"http2_protocol_options": {}}));
        if self.tls {
            picker["transport_socket"] = extension("transport_sockets.tls.v3.UpstreamTlsContext", json!({}));
        }
        picker
    }
}

fn cluster(name: &str, members: &[SocketAddr], protocol: Value) -> Value {
    let members: Vec<_> = members.iter().map(|&member| json!({"endpoint": {"address": socket(member)}})).collect();
    let http = extension("upstreams.http.v3.HttpProtocolOptions", json!({"explicit_http_config": protocol}));
    let limit = 40_000;
    json!({
        "name": name,
        "connect_timeout": "60s",
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": members}]},
        "typed_extension_protocol_options": {http["name"].as_str().unwrap(): http["typed_config"]},
        "circuit_breakers": {"thresholds": [
            {"max_connections": limit, "max_pending_requests": limit, "max_requests": limit, "max_retries": limit},
        ]},
    })
}

fn extension(kind: &str, mut config: Value) -> Value {
    config["@type"] = format!("type.googleapis.com/envoy.extensions.{kind}").into();
    json!({"name": format!("envoy.extensions.{kind}"), "typed_config": config})
}

fn socket(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip(), "port_value": address.port()}})
}

/// A running Envoy.
pub struct Proxy {
    pub listen: SocketAddr,
    pub envoy: Process,
}

impl Proxy {
    pub async fn send(&self, request: Request<Body>) -> Reply {
        client::send(self.listen, request).await
    }

    pub async fn post(&self, body: &Value) -> Reply {
        self.send(client::post(body, &[])).await
    }
}

//! The ports: TLS, health, the drain, and the Go picker's command line.

use std::{fs, net::SocketAddr, path::Path, sync::Arc};

use rustls::{
    CipherSuite, ClientConfig, RootCertStore, SupportedProtocolVersion,
    version::{TLS12, TLS13},
};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};
use usher_harness::{
    MockPod, Process, chat,
    client::{self, post},
    extproc::{Host, Picker},
    free_address, get,
    mock::{LAST_CHUNK, SCRIPT_HEADER},
    process::Signal,
    until, usher,
};

use crate::{Setup, complaints, protocol::channel};

const READINESS: [&str; 4] = ["readiness", "envoy.service.ext_proc.v3.ExternalProcessor", "", "inference-extension"];

pub async fn passes(address: SocketAddr, service: &str) -> bool {
    let reply = HealthClient::new(channel(address).await).check(HealthCheckRequest { service: service.into() }).await;
    reply.unwrap().into_inner().status() == ServingStatus::Serving
}

pub async fn assert_health(address: SocketAddr, ready: bool) {
    assert!(passes(address, "liveness").await);
    for service in READINESS {
        assert_eq!(passes(address, service).await, ready, "{service:?}");
    }
}

#[tokio::test]
async fn a_drain_fails_readiness_and_lets_open_streams_finish() {
    let mut stack = Setup::Standalone.start(1).await;
    assert_health(stack.picker.health, true).await;
    assert_health(stack.picker.grpc, true).await;
    let mut client = HealthClient::new(channel(stack.picker.health).await);
    let mut news = client.watch(HealthCheckRequest::default()).await.unwrap().into_inner();
    assert_eq!(news.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    let stream = client::open(stack.proxy.listen, post(&chat(["Hi"]), &[(SCRIPT_HEADER, "stream")])).await.unwrap();
    let connection = TcpStream::connect(stack.picker.grpc).await.unwrap();
    let (_sender, driver) = hyper::client::conn::http2::handshake::<_, _, client::Body>(
        hyper_util::rt::TokioExecutor::new(),
        hyper_util::rt::TokioIo::new(connection),
    )
    .await
    .unwrap();

    stack.picker.process.signal(Signal::TERM);
    assert_eq!(news.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    assert_health(stack.picker.health, false).await;
    driver.await.expect("an idle connection is sent away politely");
    assert_eq!(stack.proxy.post(&chat(["Late"])).await.status, 200);
    stack.pods[0].release();
    assert!(stream.finish().await.unwrap().text().ends_with(LAST_CHUNK));
    assert!(stack.picker.process.exit().await.success());
}

#[tokio::test]
async fn tls_is_on_by_default_and_a_plain_gateway_is_logged_once() {
    let pod = MockPod::start();
    let picker = Picker::start(["--endpoints", &pod.address.to_string()]).await;
    let secure = Host { tls: true, ..Host::default() }.start(picker.grpc).await;
    assert_eq!(secure.post(&chat(["Hi"])).await.pod(), pod.address);

    let plain = Host::default().start(picker.grpc).await;
    for _ in 0..3 {
        assert_eq!(plain.post(&chat(["Hi"])).await.status, 500);
    }
    picker.process.logs("--secure-serving=false").await;
    assert_eq!(picker.process.log().matches("TLS handshake failed").count(), 1);
}

/// Writes a new certificate, and gives the roots that trust only it.
fn issue(folder: &Path) -> RootCertStore {
    let made = rcgen::generate_simple_self_signed(["picker".into()]).unwrap();
    fs::write(folder.join("tls.crt"), made.cert.pem()).unwrap();
    fs::write(folder.join("tls.key"), made.signing_key.serialize_pem()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(made.cert.der().clone()).unwrap();
    roots
}

async fn handshake(
    to: &Picker,
    roots: &RootCertStore,
    version: &'static SupportedProtocolVersion,
) -> Option<CipherSuite> {
    #[allow(deprecated, reason = "it takes ring, the only provider that is compiled in")]
    let config = ClientConfig::builder_with_protocol_versions(&[version]);
    let connector = TlsConnector::from(Arc::new(config.with_root_certificates(roots.clone()).with_no_client_auth()));
    let stream = connector.connect("picker".try_into().unwrap(), TcpStream::connect(to.grpc).await.unwrap()).await;
    Some(stream.ok()?.get_ref().1.negotiated_cipher_suite()?.suite())
}

#[tokio::test]
async fn a_certificate_is_reloaded_and_versions_and_ciphers_are_enforced() {
    let (pod, folder) = (MockPod::start(), TempDir::new().unwrap());
    let common = [format!("--endpoints={}", pod.address), format!("--cert-path={}", folder.path().display())];
    let start = async |flag: &str| Picker::start(common.iter().map(String::as_str).chain([flag])).await;
    let old = issue(folder.path());

    let modern = start("--tls-min-version=VersionTLS13").await;
    assert!(handshake(&modern, &old, &TLS13).await.is_some() && handshake(&modern, &old, &TLS12).await.is_none());
    let picker =
        start("--tls-cipher-suites=TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,TLS_RSA_WITH_RC4_128_SHA").await;
    let only = CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256;
    assert_eq!(handshake(&picker, &old, &TLS12).await, Some(only));

    fs::write(folder.path().join("tls.key"), "half written").unwrap();
    picker.process.logs("tls.key holds no PEM private key").await;
    assert!(handshake(&picker, &old, &TLS13).await.is_some());
    let new = issue(folder.path());
    until("the new certificate", async || handshake(&picker, &new, &TLS13).await.is_some()).await;
}

#[tokio::test]
async fn settings_that_cannot_be_met_stop_the_start_and_name_the_flag() {
    let config = "{apiVersion: llm-d.ai/v1alpha1, kind: EndpointPickerConfig, plugins: [{type: made-up}]}";
    for (flag, cause) in [
        ("--cert-path=/nowhere".into(), "--cert-path"),
        ("--tls-cipher-suites=TLS_RSA_WITH_RC4_128_SHA".into(), "--tls-cipher-suites"),
        ("--metrics-client-ca-file=ca.crt".into(), "--metrics-client-ca-file"),
        ("--metrics-endpoint-auth".into(), "--metrics-endpoint-auth"),
        (format!("--config-text={config}"), "made-up"),
    ] {
        let [grpc, health, metrics, debug, pod] = [(); 5].map(|()| free_address());
        let mut command = usher();
        command.args([flag, format!("--endpoints={pod}"), format!("--grpc-bind={}", grpc.ip())]);
        command.args([format!("--grpc-port={}", grpc.port()), format!("--grpc-health-port={}", health.port())]);
        command.args([format!("--metrics-listen={metrics}"), format!("--debug-listen={debug}")]);
        let mut process = Process::spawn("picker", &mut command);
        assert!(!process.exit().await.success());
        assert!(process.log().contains(cause), "{}", process.log());
    }
}

#[tokio::test]
async fn with_only_the_image_swapped_it_serves_on_the_go_picker_s_ports() {
    let (pod, folder) = (MockPod::start(), TempDir::new().unwrap());
    let config = "\u{feff}apiVersion: inference.networking.x-k8s.io/v1alpha1\r\nkind: EndpointPickerConfig\r\n\
                  featureGates: [flowControl]\r\nplugins:\r\n- type: queue-scorer\r\n";
    fs::write(folder.path().join("plugins.yaml"), config).unwrap();
    let [metrics, debug] = [(); 2].map(|()| free_address());
    let mut command = usher();
    command.current_dir(&folder).args(["-v", "2", "--zap-encoder", "json", "-config-file", "plugins.yaml"]);
    command.args(["--tracing=false", "--refresh-metrics-interval=0.1s", "--endpoints", &pod.address.to_string()]);
    command.args([format!("--grpc-bind={}", debug.ip()), format!("--metrics-listen={metrics}")]);
    let mut process = Process::spawn("picker", command.arg(format!("--debug-listen={debug}")));
    let health = SocketAddr::new(debug.ip(), 9003);
    process.listens_on(health).await;
    until("readiness", async || passes(health, "readiness").await).await;

    let proxy = Host { tls: true, ..Host::default() }.start(SocketAddr::new(debug.ip(), 9002)).await;
    assert_eq!(proxy.post(&chat(["Hi"])).await.pod(), pod.address);
    for name in ["inference_objective_request_total", "llm_d_epp_request_total"] {
        until(name, async || get(metrics, "/metrics").await.metric(name) == Some(1.0)).await;
    }
    assert_eq!(get(debug, "/debug/config").await.json()["emptyPoolWait"], "1m");
    let log = process.log();
    for said in ["--tracing has no effect", "policy: queue-scorer", "--trust-headers"] {
        assert_eq!(log.matches(said).count(), 1, "{log}");
    }
    assert_eq!(complaints(&log), [""; 0]);
}

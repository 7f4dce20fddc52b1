//! The commands: how they start, what they say when they cannot, and how they stop.

use std::{fs, net::SocketAddr, os::unix::fs::PermissionsExt as _, path::Path, process::Command};

use rustix::process::{Pid, kill_process};
use serde_json::json;
use tokio::net::TcpStream;
use usher_harness::{
    Gateway, MockPod, Process, chat, client, eventually, free_address, get,
    mock::{FIRST_CHUNK, LAST_CHUNK, SCRIPT_HEADER},
    process::Signal,
    tool, until, usher,
};

use crate::{release, was_picked};

struct Ports {
    listen: SocketAddr,
    metrics: SocketAddr,
}

/// `gateway` or `demo` on ports of its own, given as variables.
fn foreground(name: &str) -> (Command, Ports) {
    let (mut command, ports) = (usher(), Ports { listen: free_address(), metrics: free_address() });
    let addresses = [
        ("LISTEN", ports.listen),
        ("METRICS_LISTEN", ports.metrics),
        ("DEBUG_LISTEN", free_address()),
        ("ENVOY_ADMIN", free_address()),
    ];
    command.arg(name).envs(addresses.map(|(name, address)| (format!("USHER_{name}"), address.to_string())));
    command.env("ENVOY_BIN", tool("envoy")).env("USHER_PICK_TIMEOUT", "60s").current_dir("/");
    (command, ports)
}

async fn gateway_over(pod: &MockPod) -> (Process, Ports) {
    let (mut command, ports) = foreground("gateway");
    let mut process = Process::spawn("gateway", command.arg(format!("--endpoints={}", pod.address)));
    process.listens_on(ports.metrics).await;
    until("readiness", async || get(ports.metrics, "/readyz").await.status == 200).await;
    (process, ports)
}

fn is_gone(pid: Pid) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).map_or(true, |stat| stat.contains(") Z "))
}

/// Runs a command that must fail, with one message that has these words.
#[track_caller]
fn refuses(command: &mut Command, words: &[&str]) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {}: {said}", output.status);
    assert!(words.iter().all(|word| said.contains(word)), "{command:?} said: {said}");
    assert_eq!(said.to_lowercase().lines().filter(|line| line.contains("error")).count(), 1, "{said}");
}

#[test]
fn each_mistake_gets_one_clear_message() {
    let dir = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        let path = dir.path().join(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path
    };
    let gateway = || {
        let mut command = foreground("gateway").0;
        command.arg(format!("--endpoints={}", free_address()));
        command
    };
    refuses(gateway().arg("--policy=fastest"), &["--policy", "fastest", "round-robin"]);
    refuses(gateway().arg("--refresh-prometheus-metrics-interval=5"), &["--refresh-prometheus-metrics-interval", "5s"]);
    refuses(gateway().env("USHER_LISTEN", "8080"), &["--listen", "IP:PORT"]);
    refuses(&mut foreground("gateway").0, &["--endpoints", "--pool-name"]);
    refuses(gateway().arg("--config").arg(file("a.yaml", "objectives: {gold: high}")), &["a.yaml", "objectives.gold"]);
    refuses(gateway().arg("--config").arg(file("b.yaml", "objective: {}")), &["b.yaml", "unknown field", "objectives"]);
    refuses(gateway().arg("--config=/no/such.yaml"), &["/no/such.yaml", "No such file"]);
    refuses(gateway().arg("--dir").arg(dir.path().join("d".repeat(100))), &["--dir is too long"]);

    let taken = std::net::TcpListener::bind(free_address()).unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for flag in ["--listen", "--envoy-admin", "--metrics-listen", "--debug-listen"] {
        refuses(gateway().args([flag, &address]), &[&address, "already in use", flag]);
    }

    refuses(gateway().env("ENVOY_BIN", "/no/envoy"), &["/no/envoy", "ENVOY_BIN"]);
    // Written by another process: a file that this one has had open for writing may still be busy in a fork.
    let old = dir.path().join("envoy");
    let script = file("script", "#!/bin/sh\necho 'envoy  version: abc/1.33.2/Clean/RELEASE/BoringSSL'\n");
    assert!(Command::new("cp").arg(script).arg(&old).status().unwrap().success());
    refuses(gateway().env("ENVOY_BIN", old), &["1.33", "too old", "1.36"]);
}

#[tokio::test]
async fn a_second_sidecar_cannot_take_the_folder() {
    let pods = MockPod::pool(1);
    let gateway = Gateway::over(&pods).await;
    let mode = fs::metadata(gateway.dir.path().join("usher.sock")).unwrap().permissions().mode();
    assert_eq!(mode & 0o666, 0o666, "an Envoy that runs as another user can connect");
    let flags = ["--endpoints", "--metrics-listen", "--debug-listen"].map(|flag| format!("{flag}={}", free_address()));
    refuses(usher().arg("serve").arg("--dir").arg(gateway.dir.path()).args(flags), &["another `usher serve`"]);

    // Nor does `init` empty the list that Envoy is serving from. It has the filter loaded afresh.
    assert!(usher().arg("init").arg("--dir").arg(gateway.dir.path()).output().unwrap().status.success());
    assert!(fs::read_to_string(gateway.dir.path().join("filter.yaml")).unwrap().contains("usher-generation-1"));
    let endpoints = fs::read_to_string(gateway.dir.path().join("endpoints.json")).unwrap();
    assert!(endpoints.contains(&pods[0].address.to_string()));
    gateway.post(&chat(["a"])).await.pod();
}

#[tokio::test]
async fn no_process_is_left_behind() {
    let pod = MockPod::start();
    for signal in [Signal::INT, Signal::KILL] {
        let (mut process, ports) = gateway_over(&pod).await;
        client::send(ports.listen, client::post(&chat(["a"]), &[])).await.pod();
        assert!(pod.state().requests.iter().all(was_picked));
        let [envoy] = process.children()[..] else { panic!("Envoy is not the only child") };
        process.signal(signal);
        assert_eq!(process.exit().await.success(), signal == Signal::INT);
        until("Envoy to be gone", async || is_gone(envoy)).await;
    }
}

#[tokio::test]
async fn sighup_does_not_end_the_gateway() {
    let pod = MockPod::start();
    let (mut process, ports) = gateway_over(&pod).await;
    process.signal(Signal::HUP);
    client::send(ports.listen, client::post(&chat(["a"]), &[])).await.pod();
    process.signal(Signal::INT);
    assert!(process.exit().await.success());
}

#[tokio::test]
async fn sigterm_lets_open_streams_finish() {
    let pods = MockPod::pool(1);
    let (mut process, ports) = gateway_over(&pods[0]).await;
    let stream = client::open(ports.listen, client::post(&chat(["a"]), &[(SCRIPT_HEADER, "stream")])).await.unwrap();
    process.signal(Signal::TERM);
    until("readiness to fall", async || get(ports.metrics, "/readyz").await.status == 503).await;
    until("the port to close", async || TcpStream::connect(ports.listen).await.is_err()).await;
    release(&pods);
    assert_eq!(stream.finish().await.unwrap().text(), [FIRST_CHUNK, LAST_CHUNK].concat());
    assert!(process.exit().await.success());
}

#[tokio::test]
async fn the_sidecar_goes_on_picking_after_sigterm_while_requests_are_open() {
    let pods = MockPod::pool(1);
    let mut gateway = Gateway::builder().pods(&pods).serve(["--drain-timeout=10m"]).start().await;
    let stream = gateway.stream(&chat(["a"])).await;
    gateway.sidecar.signal(Signal::TERM);
    until("readiness to fall", async || get(gateway.metrics, "/readyz").await.status == 503).await;
    gateway.post(&chat(["b"])).await.pod();
    assert!(pods[0].state().requests.iter().all(was_picked));
    drop(stream);
    assert!(gateway.sidecar.exit().await.success());
}

#[tokio::test]
async fn a_supervised_sidecar_comes_back_after_a_crash() {
    let pods = MockPod::pool(1);
    let mut gateway = Gateway::builder().pods(&pods).serve(["--supervise"]).start().await;
    let first = gateway.sidecar.children()[0];
    kill_process(first, Signal::KILL).unwrap();
    let second =
        eventually("a new sidecar", async || gateway.sidecar.children().into_iter().find(|&pid| pid != first)).await;
    gateway.sidecar.listens_on(gateway.metrics).await;
    gateway.ready().await;

    gateway.sidecar.signal(Signal::TERM);
    assert!(gateway.sidecar.exit().await.success() && is_gone(second));
}

#[tokio::test]
async fn the_demo_shows_its_routing_and_serves_a_client() {
    let (mut command, ports) = foreground("demo");
    let scratch = tempfile::tempdir().unwrap();
    let mut demo = Process::spawn("demo", command.arg("--users=1").env("TMPDIR", scratch.path()));
    demo.logs("Ctrl-C").await;
    let log = demo.log();
    assert!(
        log.contains("cached") && log.contains(&format!("curl http://{}/v1/chat/completions", ports.listen)),
        "{log}"
    );

    let body = json!({"model": "sim", "messages": [{"role": "user", "content": "Hello"}]});
    let reply = client::send(ports.listen, client::post(&body, &[])).await;
    assert!(reply.json()["choices"][0]["message"]["content"].is_string(), "{reply:?}");
    demo.signal(Signal::INT);
    assert!(demo.exit().await.success());
    assert!(is_empty(scratch.path()));
}

fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).unwrap().next().is_none()
}

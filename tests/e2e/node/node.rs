//! Gets a test onto the node, with its images, and acts on that node.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::{Pid, kill_process};
use serde_json::Value;
use usher_harness::{process::Signal, root, tool, until};

/// As the guide names it.
pub const IMAGE: &str = "registry.example.com/usher";
pub const GATEWAYS: &str = "app.kubernetes.io/name=usher";
pub const STORE: &str = "app.kubernetes.io/name=usher-state";
/// The commit of the last release.
const RELEASE: &str = "3f131d3";

/// Runs a command, whose words are apart by spaces, at the top of the checkout. The error is what it said.
pub fn try_run(command: &str) -> Result<String, String> {
    let words: Vec<_> = command.split(' ').collect();
    let output = Command::new(words[0]).args(&words[1..]).current_dir(root()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap().trim().to_owned();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

pub fn run(command: &str) -> String {
    try_run(command).unwrap_or_else(|error| panic!("`{command}` failed: {error}"))
}

/// On the node, this builds the images and returns the last release's checkout. Elsewhere it runs the calling test on a
/// node, where nothing can be downloaded.
pub fn enter() -> Option<PathBuf> {
    let released = Path::new(env!("CARGO_TARGET_TMPDIR")).join(RELEASE);
    if env::var_os("NODE_STATE").is_some() {
        build_images(&released);
        return Some(released);
    }
    ["envoy", "valkey-server", "curl", "jq"].into_iter().for_each(|name| drop(tool(name)));
    if !released.join("usher").exists() {
        let folder = released.display();
        run(&format!("git archive --prefix={RELEASE}/ --output={folder}.tar {RELEASE}"));
        run(&format!("tar --extract --file={folder}.tar --directory={}", env!("CARGO_TARGET_TMPDIR")));
        fs::copy(run(&format!("env -u USHER_WASM {folder}/deploy/build-static.sh")), released.join("usher")).unwrap();
    }
    let mut again = Command::new(root().join("tests/e2e/node/node.sh"));
    again.arg(env::current_exe().unwrap()).args([std::thread::current().name().unwrap(), "--ignored", "--nocapture"]);
    assert!(again.env("USHER_TEST_PATIENCE", "240").status().unwrap().success());
    None
}

/// usher's is built by its Dockerfile, unless `$USHER_IMAGE_BIN` names a static binary to use in its place.
fn build_images(released: &Path) {
    let image = |name: &str, how: &str| run(&format!("tests/e2e/node/image.sh {name} {how}"));
    let ours = format!("{IMAGE}:{}", env!("CARGO_PKG_VERSION"));
    image(&ours, &env::var("USHER_IMAGE_BIN").map_or("checkout .".into(), |path| format!("program {path} usher")));
    image(&format!("{IMAGE}:released"), &format!("program {}/usher usher", released.display()));
    image("localhost/pause:1", "program /usr/bin/sleep sleep infinity");
    let manifests = run(&format!("helm template deploy/chart --set image.repository={IMAGE},pool.selector=a"));
    for (repository, program) in [("/envoy:", "envoy"), ("/valkey:", "valkey-server")] {
        let name = manifests.split(['"', ' ', '\n']).find(|word| word.contains(repository)).unwrap();
        image(name, &format!("program {} {program}", tool(program).display()));
    }
}

/// Waits until every Deployment has just the pods that it wants, and all are ready.
pub async fn settled() {
    until("the pods to settle", async || {
        let all: Value = serde_json::from_str(&run("kubectl get deployments,pods -o json")).unwrap();
        let (pods, deployments): (Vec<_>, Vec<_>) =
            all["items"].as_array().unwrap().iter().partition(|it| it["kind"] == "Pod");
        let is_rolled_out = |it: &&Value| {
            it["status"]["observedGeneration"] == it["metadata"]["generation"]
                && ["updatedReplicas", "readyReplicas"]
                    .iter()
                    .all(|count| it["status"][count] == it["spec"]["replicas"])
        };
        let wanted: u64 = deployments.iter().filter_map(|it| it["spec"]["replicas"].as_u64()).sum();
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        deployments.iter().all(is_rolled_out) && pods.len() as u64 == wanted
    })
    .await;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Envoy,
    Sidecar,
    /// Its first process, which restarts the sidecar.
    SidecarContainer,
}

/// Signals that part of so many gateways. Only the node's own processes can be seen from here.
pub fn signal(part: Part, count: usize, signal: Signal) {
    let is_part = |pid: &Pid| {
        let has = |file, word| fs::read_to_string(format!("/proc/{pid}/{file}")).is_ok_and(|text| text.contains(word));
        match part {
            Part::Envoy => has("cmdline", "/run/usher/envoy.yaml"),
            _ => has("cmdline", "--supervise") && has("environ", "USHER_IS_SUPERVISED") == (part == Part::Sidecar),
        }
    };
    let all = fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?));
    let found: Vec<_> = all.filter(is_part).take(count).collect();
    assert_eq!(found.len(), count, "{part:?}");
    found.into_iter().for_each(|pid| kill_process(pid, signal).unwrap());
}

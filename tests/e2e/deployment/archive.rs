//! The release archive.

use std::{fs, process::Command};

use tempfile::TempDir;
use usher::Client;
use usher_harness::{
    Process, free_address,
    process::{Signal, usher_path},
    root, tool, until,
};

use crate::chart::output;

#[tokio::test]
async fn unpacked_elsewhere_it_runs_the_demo() {
    let folder = TempDir::new().unwrap();
    let mut script = Command::new(root().join("deploy/release.sh"));
    script.arg("--binary").arg(usher_path()).arg("--output").arg(folder.path());
    let archive = output(&mut script).unwrap().trim().to_owned();
    let run = |program, args: &[&str]| output(Command::new(program).current_dir(&folder).args(args)).unwrap();
    run("sha256sum", &["--check", &format!("{archive}.sha256")]);
    run("tar", &["--extract", "--strip-components=1", "--file", &archive]);
    let checked = run("sha256sum", &["--check", "SHA256SUMS"]);
    assert!(["./usher: OK", "./usher.wasm: OK", "./deploy/chart/Chart.yaml: OK"].iter().all(|it| checked.contains(it)));
    assert!(fs::read(folder.path().join("usher.wasm")).unwrap().starts_with(b"\0asm"));

    let (listen, mut command) = (free_address(), Command::new(folder.path().join("usher")));
    command
        .current_dir(&folder)
        .env_clear()
        .env("ENVOY_BIN", tool("envoy"))
        .args(["demo", &format!("--listen={listen}")]);
    command.args(["envoy-admin", "metrics-listen", "debug-listen"].map(|flag| format!("--{flag}={}", free_address())));
    let mut demo = Process::spawn("demo", &mut command);
    let models = format!("http://{listen}/v1/models");
    until("the demo to serve", async || {
        assert!(demo.is_running());
        Client::plain().get(&models).await.is_ok()
    })
    .await;
    demo.signal(Signal::INT);
    assert!(demo.exit().await.success());
}

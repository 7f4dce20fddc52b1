//! What a company's front door needs: authentication, usage by team, time limits, traces, TLS, and change without a restart.

#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod authentication;
mod clients;
mod reload;
mod retries;
mod tenants;
mod timeouts;
mod tls;
mod traces;

use serde_json::Value;
use usher_harness::{chat, usher};

fn streamed(prompt: &str) -> Value {
    let mut body = chat([prompt]);
    body["stream"] = true.into();
    body
}

/// Why `usher init` refuses these flags. `FILE` stands for a file with this content.
fn refusal(flags: &[&str], content: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("FILE"), content).unwrap();
    let output = usher().current_dir(&dir).args(["init", "--dir=out"]).args(flags).output().unwrap();
    assert!(!output.status.success(), "{flags:?} was accepted");
    String::from_utf8(output.stderr).unwrap()
}

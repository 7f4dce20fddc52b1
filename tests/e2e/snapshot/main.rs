//! `usher snapshot`, run as a user would against servers that the tests start.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod cluster;
mod gateway;
mod targets;

use std::path::Path;

use serde_json::Value;

/// How a run ended.
struct Snapshot {
    succeeded: bool,
    stdout: String,
    stderr: String,
}

impl Snapshot {
    /// `flags` are split at blanks. They must name what to take, or the default is whatever gateway runs on this machine.
    async fn take(flags: &str) -> Self {
        Self::take_with(Path::new("/dev/null"), flags).await
    }

    async fn take_with(kubeconfig: &Path, flags: &str) -> Self {
        let mut command = tokio::process::Command::from(usher_harness::usher());
        command.env("KUBECONFIG", kubeconfig).arg("snapshot").args(flags.split_whitespace());
        if !flags.contains("--timeout") {
            command.arg("--timeout=90s");
        }
        let output = command.kill_on_drop(true).output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { succeeded: output.status.success(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no snapshot was written: {}", self.stderr))
    }

    /// The file of a run that must have gone well.
    fn whole(&self) -> Value {
        assert!(self.succeeded, "{}", self.stderr);
        self.json()
    }
}

fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap_or_else(|| panic!("{object} is not an object")).keys().map(String::as_str).collect()
}

#[track_caller]
fn assert_failed(component: &Value, cause: &str) {
    assert!(component["error"].as_str().is_some_and(|error| error.contains(cause)), "{}", component["error"]);
    assert!(component["metrics"].is_null());
}

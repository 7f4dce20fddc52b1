//! The routes of Envoy's health listener. Being a file, the answer to `/ready` outlives the sidecar.

use std::fs;

use serde_json::json;

use super::{Dir, dir::replace};

const READY: &str = "ready";

/// Has `/ready` pass.
pub fn pass(dir: &Dir) -> anyhow::Result<()> {
    write(dir, 200, READY)
}

/// Has `/ready` fail and say why, unless it has passed. A gateway that serves is not taken out of its Service.
pub fn hold_back(dir: &Dir, reason: &str) -> anyhow::Result<()> {
    let has_passed = fs::read_to_string(&dir.health).is_ok_and(|file| file.contains(&format!("\"{READY}\\n\"")));
    if has_passed { Ok(()) } else { write(dir, 503, reason) }
}

fn write(dir: &Dir, status: u16, text: &str) -> anyhow::Result<()> {
    let text = format!("{text}\n");
    let file = json!({"resources": [{
        "@type": "type.googleapis.com/envoy.config.route.v3.RouteConfiguration",
        "name": "health",
        "virtual_hosts": [{"name": "health", "domains": ["*"], "routes": [
            {"match": {"path": "/ready"}, "direct_response": {"status": status, "body": {"inline_string": text}}},
            {"match": {"path": "/stats/prometheus"}, "route": {"cluster": "envoy_admin"}},
        ]}],
    }]});
    replace(&dir.health, format!("{file:#}\n"))
}

//! The routes of Envoy's health listener. Being a file, the answer to `/ready` outlives the sidecar.

use serde_json::json;

use super::{Dir, dir::replace};

pub fn write(dir: &Dir, ready: bool) -> anyhow::Result<()> {
    let (status, text) = if ready { (200, "ready\n") } else { (503, "waiting for the first list of endpoints\n") };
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

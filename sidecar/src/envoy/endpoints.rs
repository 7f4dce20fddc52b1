//! The endpoints file: the pool as Envoy knows it, and the sidecar's memory of it across a restart.

use std::{fs, net::SocketAddr};

use serde::Deserialize as _;
use serde_json::{Value, json};
use usher_api::host_of;
use usher_picker::{Endpoint, Role};

use super::{Dir, dir::replace};

/// The endpoints that only prefill have the lower priority, so that a header reaches them and least request does not.
/// Envoy would turn to them if there were no others, so then they are left out.
pub fn write(dir: &Dir, endpoints: &[Endpoint]) -> anyhow::Result<()> {
    let entry = |Endpoint { name, address, incarnation, role, revision }: &Endpoint| {
        let socket = json!({"address": address.ip(), "port_value": address.port()});
        let ours = json!({"name": name, "incarnation": incarnation.to_string(), "role": role, "revision": revision});
        json!({
            "endpoint": {"address": {"socket_address": socket}, "hostname": host_of(name).unwrap_or_default()},
            "metadata": {"filter_metadata": {"usher": ours}},
        })
    };
    let [decoders, prefillers] = [true, false]
        .map(|decodes| Vec::from_iter(endpoints.iter().filter(|it| it.role.decodes() == decodes).map(entry)));
    let mut groups = vec![json!({"lb_endpoints": decoders})];
    if !decoders.is_empty() && !prefillers.is_empty() {
        groups.push(json!({"priority": 1, "lb_endpoints": prefillers}));
    }
    let file = json!({"resources": [{
        "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
        "cluster_name": "usher_pool",
        "endpoints": groups,
    }]});
    replace(&dir.endpoints, format!("{file}\n"))
}

/// What an earlier sidecar wrote, which is what Envoy is serving from. `None` if there is no such file.
pub fn read(dir: &Dir) -> Option<Vec<Endpoint>> {
    let entry = |entry: &Value| {
        let socket = entry.pointer("/endpoint/address/socket_address")?;
        let ours = entry.pointer("/metadata/filter_metadata/usher")?;
        let port = socket["port_value"].as_u64()?.try_into().ok()?;
        Some(Endpoint {
            name: ours["name"].as_str()?.into(),
            address: SocketAddr::new(socket["address"].as_str()?.parse().ok()?, port),
            incarnation: ours["incarnation"].as_str()?.parse().ok()?,
            role: Role::deserialize(&ours["role"]).unwrap_or_default(),
            revision: ours["revision"].as_str().map(Into::into),
        })
    };
    let file: Value = serde_json::from_slice(&fs::read(&dir.endpoints).ok()?).ok()?;
    let groups = file.pointer("/resources/0/endpoints")?.as_array()?.iter();
    Some(groups.filter_map(|group| group["lb_endpoints"].as_array()).flatten().filter_map(entry).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_written_is_read_back() {
        let folder = tempfile::tempdir().unwrap();
        let dir = Dir::open(folder.path()).unwrap();
        assert_eq!(read(&dir), None);
        let endpoint = |address: &str, role| Endpoint {
            name: "a/\"b".into(),
            address: address.parse().unwrap(),
            incarnation: u64::MAX,
            role,
            revision: Some("r1".into()),
        };
        let endpoints = vec![endpoint("127.0.0.1:80", Role::Decode), endpoint("[::1]:8000", Role::Prefill)];
        write(&dir, &endpoints).unwrap();
        assert_eq!(read(&dir), Some(endpoints));
    }
}

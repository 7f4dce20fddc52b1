//! The endpoints file: the pool as Envoy knows it, and the sidecar's memory of it across a restart.

use std::{fs, net::SocketAddr};

use serde_json::{Value, json};
use usher_picker::Endpoint;

use super::{Dir, dir::replace};

pub fn write(dir: &Dir, endpoints: &[Endpoint]) -> anyhow::Result<()> {
    let entry = |Endpoint { name, address, incarnation }: &Endpoint| {
        json!({
            "endpoint": {"address": {"socket_address": {"address": address.ip(), "port_value": address.port()}}},
            "metadata": {"filter_metadata": {"usher": {"name": name, "incarnation": incarnation.to_string()}}},
        })
    };
    let file = json!({"resources": [{
        "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
        "cluster_name": "usher_pool",
        "endpoints": [{"lb_endpoints": endpoints.iter().map(entry).collect::<Vec<_>>()}],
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
        })
    };
    let file: Value = serde_json::from_slice(&fs::read(&dir.endpoints).ok()?).ok()?;
    Some(file.pointer("/resources/0/endpoints/0/lb_endpoints")?.as_array()?.iter().filter_map(entry).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_written_is_read_back() {
        let folder = tempfile::tempdir().unwrap();
        let dir = Dir::open(folder.path()).unwrap();
        assert_eq!(read(&dir), None);
        let endpoint =
            |address: &str| Endpoint { name: "a/\"b".into(), address: address.parse().unwrap(), incarnation: u64::MAX };
        let endpoints = vec![endpoint("127.0.0.1:80"), endpoint("[::1]:8000")];
        write(&dir, &endpoints).unwrap();
        assert_eq!(read(&dir), Some(endpoints));
    }
}

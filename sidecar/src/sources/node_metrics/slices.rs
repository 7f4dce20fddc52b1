//! Finds exporters in EndpointSlices.

use std::collections::{HashMap, HashSet};

use http::Uri;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};

use super::Source;

/// A ready exporter.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    url: Uri,
    node: String,
    pod: Option<String>,
}

pub fn places(slice: EndpointSlice, source: &Source) -> Option<Vec<Place>> {
    let mut ports = slice.ports?.into_iter();
    let port = ports.find(|port| source.port_name.is_none() || port.name == source.port_name)?.port?;
    let place = |endpoint: Endpoint| {
        let address = endpoint.addresses.first()?;
        let host = if address.contains(':') { format!("[{address}]") } else { address.clone() };
        let url = format!("http://{host}:{port}{}", source.path).parse().ok()?;
        Some(Place { url, node: endpoint.node_name?, pod: endpoint.target_ref.and_then(|target| target.name) })
    };
    Some(slice.endpoints.into_iter().filter(is_ready).filter_map(place).collect())
}

/// A condition that is not set means that all is well.
fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.conditions.as_ref().is_none_or(|conditions| {
        conditions.ready != Some(false) && conditions.serving != Some(false) && conditions.terminating != Some(true)
    })
}

/// The node of each URL to scrape. An exporter counts once, though it may be in two slices, or have two IP families.
pub fn on_nodes<'a>(places: impl Iterator<Item = &'a Place>, nodes: &HashSet<&str>) -> HashMap<&'a Uri, &'a str> {
    let mut places: Vec<_> = places.filter(|place| nodes.contains(&*place.node)).collect();
    places.sort_by_key(|place| place.url.host().is_some_and(|host| host.starts_with('[')));
    let mut pods = HashSet::new();
    let first_of_each = places.into_iter().filter(|place| place.pod.as_ref().is_none_or(|pod| pods.insert(pod)));
    first_of_each.map(|place| (&place.url, &*place.node)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn urls(port_name: Option<&str>, endpoints: &[Value]) -> Vec<String> {
        let rule = json!({"name": "n", "prometheusMetricName": "m", "aggregateType": "Sum"});
        let source = json!({"namespace": "n", "endpointSelector": "a", "portName": port_name, "metrics": [rule]});
        let ports = json!([{"name": "first", "port": 1}, {"name": "second", "port": 2}, {"name": "all"}]);
        let slice = json!({"addressType": "IPv4", "ports": ports, "endpoints": endpoints});
        let places = places(serde_json::from_value(slice).unwrap(), &serde_json::from_value(source).unwrap());
        on_nodes(places.iter().flatten(), &["a"].into()).into_keys().map(Uri::to_string).collect()
    }

    #[test]
    fn an_exporter_with_two_addresses_is_scraped_once() {
        let at = |address| json!({"addresses": [address], "nodeName": "a", "targetRef": {"name": "dcgm-0"}});
        assert_eq!(urls(None, &[at("fd00::1"), at("10.0.0.1"), at("10.0.0.1")]), ["http://10.0.0.1:1/metrics"]);
        assert_eq!(urls(Some("second"), &[at("fd00::1")]), ["http://[fd00::1]:2/metrics"]);
        assert!(urls(Some("all"), &[at("10.0.0.1")]).is_empty());
    }

    #[test]
    fn only_a_ready_exporter_on_a_wanted_node_is_scraped() {
        let with = |conditions| json!({"addresses": ["10.0.0.1"], "nodeName": "a", "conditions": conditions});
        let endpoints = [
            with(json!({"ready": false})),
            with(json!({"serving": false})),
            with(json!({"ready": true, "terminating": true})),
            json!({"addresses": ["10.0.0.1"], "nodeName": "b"}),
            json!({"addresses": ["10.0.0.1"]}),
            json!({"addresses": [], "nodeName": "a"}),
        ];
        assert!(urls(None, &endpoints).is_empty());
        assert_eq!(urls(None, &[with(json!({}))]).len(), 1);
    }
}

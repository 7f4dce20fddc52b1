//! Where a server publishes its KV events, by its own account. Only the ports are taken from that, never a host.

use serde_json::Value;
use usher_picker::cache::Tagging;

const MAX_RANKS: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Vllm,
    Sglang,
}

/// The sockets of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub engine: Engine,
    pub port: u16,
    pub replay_port: Option<u16>,
    /// None if a tag would mean something to the engine.
    pub tagging: Option<Tagging>,
}

impl Engine {
    /// By the `owned_by` of its models.
    pub fn named(owner: &str) -> Option<Self> {
        match owner {
            "vllm" => Some(Self::Vllm),
            "sglang" => Some(Self::Sglang),
            _ => None,
        }
    }

    pub fn route(self) -> &'static str {
        match self {
            Self::Vllm => "/kv_event_sources",
            Self::Sglang => "/server_info",
        }
    }

    /// One for each rank, in order. None at all if the server publishes no events.
    pub fn sources(self, page: &[u8]) -> Vec<Source> {
        let page: Value = serde_json::from_slice(page).unwrap_or_default();
        match self {
            Self::Vllm => vllm(&page),
            Self::Sglang => sglang(&page),
        }
        .unwrap_or_default()
    }

    /// For a server that is too old to say.
    pub fn at(self, port: u16, ranks: u16, page: &[u8]) -> Vec<Source> {
        let tagging = match self {
            Self::Vllm => Some(Tagging::Header),
            Self::Sglang => sglang_tagging(&serde_json::from_slice(page).unwrap_or_default()),
        };
        (port..port.saturating_add(ranks))
            .map(|port| Source { engine: self, port, replay_port: None, tagging })
            .collect()
    }
}

fn vllm(page: &Value) -> Option<Vec<Source>> {
    let port = |endpoint: &Value| endpoint.as_str()?.strip_prefix("tcp://")?.rsplit_once(':')?.1.parse().ok();
    let mut ranks: Vec<(u32, _)> =
        page.as_object()?.iter().map(|(rank, it)| Some((rank.parse().ok()?, it))).collect::<Option<_>>()?;
    ranks.sort_by_key(|&(rank, _)| rank);
    let source = |(_, it): (_, &Value)| {
        let port_of =
            |field| port(&it[field]).filter(|_| it["enable_kv_cache_events"] == true && it["publisher"] == "zmq");
        let tagging = Some(Tagging::Header);
        Some(Source {
            engine: Engine::Vllm,
            port: port_of("endpoint")?,
            replay_port: port_of("replay_endpoint"),
            tagging,
        })
    };
    ranks.into_iter().take(MAX_RANKS as usize).map(source).collect()
}

fn sglang(page: &Value) -> Option<Vec<Source>> {
    let events = &page["kv_events"];
    let tagging = sglang_tagging(page);
    let source = |rank: u64| {
        let port = |field: &str| events[field].as_u64()?.checked_add(rank)?.try_into().ok();
        let replay_port = port("replay_endpoint_port_base");
        Some(Source { engine: Engine::Sglang, port: port("endpoint_port_base")?, replay_port, tagging })
    };
    (0..events["dp_size"].as_u64().unwrap_or(1).min(MAX_RANKS)).map(source).collect()
}

fn sglang_tagging(page: &Value) -> Option<Tagging> {
    (page["enable_session_radix_cache"] != true).then_some(Tagging::Body)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn ports(engine: Engine, page: &Value) -> Vec<(u16, Option<u16>, Option<Tagging>)> {
        engine.sources(page.to_string().as_bytes()).iter().map(|it| (it.port, it.replay_port, it.tagging)).collect()
    }

    #[test]
    fn each_engine_names_its_ports_by_rank() {
        let rank = |endpoint| json!({"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": endpoint, "replay_endpoint": null});
        let page = json!({"10": rank("tcp://*:5567"), "9": rank("tcp://elsewhere.test:5566")});
        assert_eq!(ports(Engine::Vllm, &page), [5566, 5567].map(|port| (port, None, Some(Tagging::Header))));
        assert_eq!(ports(Engine::Vllm, &json!({"0": rank("ipc:///tmp/a:1")})), []);

        let mut page =
            json!({"kv_events": {"endpoint_port_base": 5557, "replay_endpoint_port_base": 6000, "dp_size": 2}});
        assert_eq!(ports(Engine::Sglang, &page)[1], (5558, Some(6001), Some(Tagging::Body)));
        page["enable_session_radix_cache"] = true.into();
        assert_eq!(ports(Engine::Sglang, &page)[0], (5557, Some(6000), None));
        assert_eq!(ports(Engine::Sglang, &json!({"kv_events": null})), []);
    }
}

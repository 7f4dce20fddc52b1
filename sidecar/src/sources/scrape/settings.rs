//! What a server says of its own settings. Only ports are taken from that, never a host.

use serde_json::Value;
use usher_api::engines::{Engine, SettingsPage};
use usher_picker::{Abilities, PriorityOrder, cache::Tagging};

const MAX_RANKS: u64 = 256;
/// SGLang's page of metrics has only the ranks of its own node, and this has all.
const LOADS: &str = "/v1/loads?include=core&format=prometheus";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub abilities: Abilities,
    pub prefix_caching: Option<bool>,
    /// The page to read in place of the usual one.
    pub metrics_path: Option<&'static str>,
    /// The KV events of the ranks on its own node, in order. Empty if it publishes none.
    pub feeds: Vec<Feed>,
    /// How many ranks follow those, on other nodes.
    pub remote_ranks: u16,
    /// None if a tag would mean something to the engine.
    pub tagging: Option<Tagging>,
}

/// The sockets of one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Feed {
    pub port: u16,
    pub replay_port: Option<u16>,
}

impl Settings {
    /// What a `page` lacks is as the engine has it by default.
    pub fn read(engine: &Engine, page: &[u8]) -> Self {
        let page: Value = serde_json::from_slice(page).unwrap_or_default();
        let mut settings = match engine.settings {
            Some(SettingsPage::EventSources) => Self {
                feeds: event_sources(&page).unwrap_or_default(),
                tagging: Some(Tagging::Header),
                ..Self::default()
            },
            Some(SettingsPage::ServerInfo) => server_info(&page),
            None => Self { tagging: Some(Tagging::Header), ..Self::default() },
        };
        settings.abilities.rank_member = engine.rank_member;
        settings.abilities.checks_model = engine.checks_model;
        settings
    }
}

fn event_sources(page: &Value) -> Option<Vec<Feed>> {
    let port = |endpoint: &Value| endpoint.as_str()?.strip_prefix("tcp://")?.rsplit_once(':')?.1.parse().ok();
    let mut ranks: Vec<(u32, _)> =
        page.as_object()?.iter().map(|(rank, it)| Some((rank.parse().ok()?, it))).collect::<Option<_>>()?;
    ranks.sort_by_key(|&(rank, _)| rank);
    let feed = |(_, it): (_, &Value)| {
        let port_of =
            |field| port(&it[field]).filter(|_| it["enable_kv_cache_events"] == true && it["publisher"] == "zmq");
        Some(Feed { port: port_of("endpoint")?, replay_port: port_of("replay_endpoint") })
    };
    ranks.into_iter().take(MAX_RANKS as usize).map(feed).collect()
}

fn server_info(page: &Value) -> Settings {
    let events = &page["kv_events"];
    let count = |value: &Value| value.as_u64().unwrap_or(1).clamp(1, MAX_RANKS);
    let ranks = count(&page["dp_size"]).max(count(&page["attn_dp_size"])).max(count(&events["dp_size"]));
    let local_ranks = ranks.div_ceil(count(&page["nnodes"]));
    let feed = |rank: u64| {
        let port = |field: &str| events[field].as_u64()?.checked_add(rank)?.try_into().ok();
        Some(Feed { port: port("endpoint_port_base")?, replay_port: port("replay_endpoint_port_base") })
    };
    let is_low_first = page["schedule_low_priority_values_first"] == true;
    let order = if is_low_first { PriorityOrder::LowFirst } else { PriorityOrder::HighFirst };
    Settings {
        abilities: Abilities {
            // Otherwise it may refuse a request that has a priority.
            priority_order: (page["enable_priority_scheduling"] == true).then_some(order),
            bootstrap_port: page["disaggregation_bootstrap_port"].as_u64().and_then(|port| port.try_into().ok()),
            ..Abilities::default()
        },
        prefix_caching: page["disable_radix_cache"].as_bool().map(|is_off| !is_off),
        metrics_path: (local_ranks < ranks).then_some(LOADS),
        feeds: (0..local_ranks).map(feed).collect::<Option<_>>().unwrap_or_default(),
        remote_ranks: (ranks - local_ranks) as u16,
        tagging: (page["enable_session_radix_cache"] != true).then_some(Tagging::Body),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use usher_api::engines::{SGLANG, VLLM};

    use super::*;

    fn read(engine: &Engine, page: &Value) -> Settings {
        Settings::read(engine, page.to_string().as_bytes())
    }

    #[test]
    fn each_engine_names_its_ports_by_rank() {
        let rank = |endpoint| json!({"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": endpoint, "replay_endpoint": null});
        let page = json!({"10": rank("tcp://*:5567"), "9": rank("tcp://elsewhere.test:5566")});
        assert_eq!(read(&VLLM, &page).feeds, [5566, 5567].map(|port| Feed { port, replay_port: None }));
        assert_eq!(read(&VLLM, &json!({"0": rank("ipc:///tmp/a:1")})).feeds, []);

        let page = json!({"kv_events": {"endpoint_port_base": 5557, "replay_endpoint_port_base": 6000, "dp_size": 2}});
        assert_eq!(read(&SGLANG, &page).feeds[1], Feed { port: 5558, replay_port: Some(6001) });
        assert_eq!(read(&SGLANG, &json!({"kv_events": null})).feeds, []);
    }

    #[test]
    fn a_server_that_gives_sessions_a_meaning_takes_no_tag() {
        let tagging = |is_on| read(&SGLANG, &json!({"enable_session_radix_cache": is_on})).tagging;
        assert_eq!([false, true].map(tagging), [Some(Tagging::Body), None]);
    }

    #[test]
    fn only_the_ranks_on_a_servers_own_node_have_feeds() {
        let page = json!({"dp_size": 1, "attn_dp_size": 4, "nnodes": 2, "kv_events": {"endpoint_port_base": 5557}});
        let settings = read(&SGLANG, &page);
        assert_eq!((settings.feeds.len(), settings.remote_ranks, settings.metrics_path), (2, 2, Some(LOADS)));
        assert_eq!(read(&SGLANG, &json!({"dp_size": 1, "nnodes": 2})).metrics_path, None);
    }
}

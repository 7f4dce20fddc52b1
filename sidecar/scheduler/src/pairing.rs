//! Tells a front end how to give a request to its prefiller and its decoder.

use std::{collections::BTreeMap, net::SocketAddr};

use serde::Serialize;
use serde_json::json;
use usher_api::{
    Api, PREFILLER_HEADER, RANK_HEADER, SESSION_HEADER,
    pairing::{Handover, LONGEST_PREFILL_MS, Prefill},
};
use usher_picker::{
    Prefiller, Prompt,
    cache::{Tag, Tagging},
};
use usher_wire::Route;

/// A call to a prefiller times out after so many times what it should need.
const TIMEOUT_FACTOR: u32 = 5;
const MIN_TIMEOUT_MS: u32 = 30_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    /// Name the prefiller to llm-d's routing sidecar
    LlmD,
    /// Call the prefiller, and then the decoder
    Vllm,
    /// Call both at once
    Sglang,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Connector {
    Nixl,
    Mooncake,
    SharedStorage,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pairing {
    pub protocol: Protocol,
    pub connector: Connector,
    pub bootstrap_port: u16,
    /// With Mooncake: the id of each prefiller's engines, by rank.
    pub engine_ids: BTreeMap<SocketAddr, BTreeMap<u16, String>>,
}

impl Protocol {
    pub fn handover(self) -> usher_picker::Handover {
        match self {
            Self::LlmD => usher_picker::Handover::Delegated,
            Self::Vllm => usher_picker::Handover::InTurn,
            Self::Sglang => usher_picker::Handover::AtOnce,
        }
    }
}

impl Pairing {
    /// None if the prefiller cannot be used yet.
    pub(crate) fn add(&self, prefiller: &Prefiller, api: Api, prompt: &Prompt, route: &mut Route) -> Option<()> {
        let address = prefiller.candidate.address;
        let directions = prefiller.directions;
        let mut prefill = match self.protocol {
            Protocol::LlmD => {
                route.set_header(PREFILLER_HEADER, address);
                return Some(());
            }
            Protocol::Vllm => self.in_turn(prefiller, api)?,
            Protocol::Sglang => {
                // The room chooses the prefiller's rank.
                let ranks = u64::from(prefiller.ranks);
                let room = fastrand::u64(..1 << 62) / ranks * ranks + u64::from(directions.rank.unwrap_or(0));
                Prefill::at_once(api, address.to_string(), self.bootstrap_port, room)
            }
        };
        prefill.headers.extend(directions.rank.map(|rank| (RANK_HEADER.into(), rank.to_string())));
        match directions.tagging.and_then(|tagging| Some((tagging, Tag::of(prompt)?))) {
            Some((Tagging::Header, tag)) => prefill.headers.push((SESSION_HEADER.into(), tag.to_string())),
            Some((Tagging::Body, tag)) => prefill.members += &format!(r#","session_id":"{tag}""#),
            None => {}
        }
        route.prefill = Some(prefill);
        Some(())
    }

    fn in_turn(&self, prefiller: &Prefiller, api: Api) -> Option<Prefill> {
        let address = prefiller.candidate.address;
        let mut prefill = Prefill::default();
        let mut parameters = json!({"do_remote_decode": true, "do_remote_prefill": false});
        if self.connector == Connector::Mooncake {
            let transfer_id = format!("xfer-{:032x}", fastrand::u128(..));
            let for_decoder = json!({
                "do_remote_decode": false,
                "do_remote_prefill": true,
                "transfer_id": transfer_id,
                "remote_bootstrap_addr": format!("http://{}", SocketAddr::new(address.ip(), self.bootstrap_port)),
                "remote_engine_id": self.engine_ids.get(&address)?.get(&prefiller.directions.rank.unwrap_or(0))?,
            });
            parameters["transfer_id"] = transfer_id.into();
            prefill.handover = Handover::Afterwards(format!(r#""kv_transfer_params":{for_decoder}"#));
        }
        let expected_ms = u32::try_from(prefiller.expected.as_millis()).unwrap_or(u32::MAX);
        prefill.timeout_ms = expected_ms.saturating_mul(TIMEOUT_FACTOR).clamp(MIN_TIMEOUT_MS, LONGEST_PREFILL_MS);
        prefill.members = format!(r#"{},{},"kv_transfer_params":{parameters}"#, api.one_token()?, api.prefill_only());
        prefill.endpoint = address.to_string();
        Some(prefill)
    }
}

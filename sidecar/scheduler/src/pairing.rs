//! Tells a front end how to give a request to its prefiller and its decoder.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use serde::Serialize;
use serde_json::json;
use usher_api::{
    PREFILLER_HEADER, SESSION_HEADER,
    pairing::{Handover, LONGEST_PREFILL_MS, Prefill, Prefiller as Target},
    request::Plan,
};
use usher_picker::{
    Abilities, Candidate, Directions, Prefiller, Prompt,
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
    pub(crate) fn add(&self, prefiller: &Prefiller, plan: &Plan, prompt: &Prompt, route: &mut Route) -> Option<()> {
        let Prefiller { candidate: Candidate { ref name, address, .. }, directions, ranks, expected } = *prefiller;
        let target = self.target(name, address, directions.abilities, ranks);
        let mut prefill = match self.protocol {
            Protocol::LlmD => {
                route.set_header(PREFILLER_HEADER, address);
                return Some(());
            }
            Protocol::Vllm => self.in_turn(&target, directions, expected, plan)?,
            Protocol::Sglang => Prefill::at_once(plan.api, &target, directions.rank.unwrap_or(0), fastrand::u64(..)),
        };
        match directions.tagging.and_then(|tagging| Some((tagging, Tag::of(prompt)?))) {
            Some((Tagging::Header, tag)) => prefill.headers.push((SESSION_HEADER.into(), tag.to_string())),
            Some((Tagging::Body, tag)) => prefill.members += &format!(r#","session_id":"{tag}""#),
            None => {}
        }
        route.prefill = Some(prefill);
        Some(())
    }

    /// A server's own word on its port beats the operator's.
    pub(crate) fn target(&self, name: &str, address: SocketAddr, abilities: Abilities, ranks: u16) -> Target {
        Target {
            name: name.into(),
            address,
            bootstrap_port: abilities.bootstrap_port.unwrap_or(self.bootstrap_port),
            ranks,
        }
    }

    fn in_turn(&self, target: &Target, directions: Directions, expected: Duration, plan: &Plan) -> Option<Prefill> {
        let address = target.address;
        let mut prefill = Prefill::to(target, directions.rank_number());
        let mut parameters = json!({"do_remote_decode": true, "do_remote_prefill": false});
        if self.connector == Connector::Mooncake {
            let transfer_id = format!("xfer-{:032x}", fastrand::u128(..));
            let for_decoder = json!({
                "do_remote_decode": false,
                "do_remote_prefill": true,
                "transfer_id": transfer_id,
                "remote_bootstrap_addr": format!("http://{}", SocketAddr::new(address.ip(), self.bootstrap_port)),
                "remote_engine_id": self.engine_ids.get(&address)?.get(&directions.rank.unwrap_or(0))?,
            });
            parameters["transfer_id"] = transfer_id.into();
            prefill.handover = Handover::Afterwards(format!(r#""kv_transfer_params":{for_decoder}"#));
        }
        let expected_ms = u32::try_from(expected.as_millis()).unwrap_or(u32::MAX);
        prefill.timeout_ms = expected_ms.saturating_mul(TIMEOUT_FACTOR).clamp(MIN_TIMEOUT_MS, LONGEST_PREFILL_MS);
        prefill.members =
            format!(r#"{},{},"kv_transfer_params":{parameters}"#, plan.one_token()?, plan.api.prefill_only());
        Some(prefill)
    }
}

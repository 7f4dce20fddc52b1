//! How a request is given to a prefiller and a decoder, in the words of each engine.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{Api, RANK_HEADER, host_of};

/// SGLang's pods wait this long for each other.
pub const LONGEST_PREFILL_MS: u32 = 300_000;

/// The call that the filter makes to a prefiller, with the request's own body.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prefill {
    pub endpoint: String,
    /// They replace those that would be copied from the request.
    pub headers: Vec<(String, String)>,
    /// JSON members to append to the body.
    pub members: String,
    pub timeout_ms: u32,
    pub handover: Handover,
}

/// What the decoder is given, and when.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Handover {
    /// The `kv_transfer_params` of the prefiller's response, if it has any.
    #[default]
    FromResponse,
    /// These members, once the prefiller has answered well.
    Afterwards(String),
    /// These members, at once. The request fails if its prefiller does.
    AtOnce(String),
}

/// A server that prefills for others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prefiller {
    pub name: String,
    pub address: SocketAddr,
    /// Where decoders meet it.
    pub bootstrap_port: u16,
    pub ranks: u16,
}

impl Prefill {
    /// A call that has no members yet. `rank` is the number that its header gives.
    pub fn to(prefiller: &Prefiller, rank: Option<u16>) -> Self {
        let host = host_of(&prefiller.name).map(|host| (":authority".into(), host.into()));
        let headers = host.into_iter().chain(rank.map(|rank| (RANK_HEADER.into(), rank.to_string()))).collect();
        Self { endpoint: prefiller.address.to_string(), headers, timeout_ms: LONGEST_PREFILL_MS, ..Self::default() }
    }

    /// For SGLang, whose two pods find each other by a room that no other open request has, which is made from a
    /// `random` number.
    pub fn at_once(api: Api, prefiller: &Prefiller, rank: u16, random: u64) -> Self {
        let Prefiller { address, bootstrap_port, ranks, .. } = *prefiller;
        // An old version takes the rank from the room alone.
        let room = (random >> 2).next_multiple_of(ranks.max(1).into()) + u64::from(rank);
        let host = if address.is_ipv6() { format!("[{}]", address.ip()) } else { address.ip().to_string() };
        let mut both =
            format!(r#""bootstrap_host":"{host}","bootstrap_port":{bootstrap_port},"bootstrap_room":{room}"#);
        let rank = (ranks > 1).then_some(rank);
        both.extend(rank.map(|rank| format!(r#","disagg_prefill_dp_rank":{rank}"#)));
        // The body may have the decoder's rank.
        let members = format!(r#"{both},"routed_dp_rank":{},{}"#, serde_json::json!(rank), api.prefill_only());
        Self { members, handover: Handover::AtOnce(both), ..Self::to(prefiller, rank) }
    }
}

//! `--engine-from`: models of the pods that a running gateway has measured.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context as _, ensure};
use usher_sim::{Server, engine::Hardware};

use super::{notes::say, numbers::KV_TOKENS};
use crate::{
    cli::base_url::BaseUrl,
    observe::telemetry::{Endpoint, Pool, State},
};

/// The speeds that the picker can learn.
const SPEEDS: std::ops::RangeInclusive<f64> = 1e-4..=1e3;

/// One for each ready pod, or for each that serves `model`.
pub async fn servers(url: &BaseUrl, model: Option<&str>) -> anyhow::Result<Vec<Server>> {
    let (pool, _): (Pool, _) = url.get(&url.client()?, "/debug/endpoints", "--engine-from").await?;
    let serves =
        |pod: &&Endpoint| model.zip(pod.models.as_ref()).is_none_or(|(model, own)| own.contains(&model.into()));
    let pods: Vec<_> = pool.endpoints.iter().filter(|pod| pod.state == State::Ready).filter(serves).collect();
    ensure!(
        !pods.is_empty(),
        "the gateway has no ready pod{} (--engine-from)",
        model.map_or("", |_| " for that model")
    );
    let models: BTreeSet<_> = pool.models.iter().map(|model| &*model.name).collect();
    ensure!(model.is_some() || models.len() <= 1, "the gateway serves the models {models:?}: choose one with --model");

    let servers: Vec<_> = pods.iter().map(|pod| server(pod)).collect::<Result<_, _>>()?;
    let list = |figure: fn(&Hardware) -> String| {
        let mut figures: Vec<_> = servers.iter().map(|server| figure(&server.hardware)).collect();
        figures.truncate(if figures.iter().all(|figure| *figure == figures[0]) { 1 } else { usize::MAX });
        figures.join(",")
    };
    say(format_args!(
        "The gateway's {} pods are like --prefill-speed {} --decode-speed {} --kv-tokens {}",
        servers.len(),
        list(|hardware| format!("{:.3}", hardware.prefill_speed)),
        list(|hardware| format!("{:.3}", hardware.decode_speed)),
        list(|hardware| hardware.kv_tokens.to_string()),
    ));
    Ok(servers)
}

fn server(pod: &Endpoint) -> anyhow::Result<Server> {
    let unknown = |what: &str, remedy: &str| format!("the gateway does not know {what} of {:?}: {remedy}", pod.name);
    let engine = pod.engine.as_ref().with_context(|| unknown("the engine", "upgrade it to this release"))?;
    let speed = |speed: Option<f64>, what| {
        let remedy = "let it serve some streamed requests with prompts of a few thousand tokens";
        speed.filter(|speed| SPEEDS.contains(speed)).with_context(|| unknown(what, remedy))
    };
    let kv_tokens = engine.kv_tokens.filter(|tokens| KV_TOKENS.contains(tokens));
    let mut server = Server::from(Hardware {
        prefill_speed: speed(engine.prefill_speed, "the prefill speed")?,
        decode_speed: speed(engine.decode_speed, "the decode speed")?,
        kv_tokens: kv_tokens.with_context(|| unknown("the cache size", "its metrics do not give it"))?,
        ..Hardware::default()
    });
    server.ranks = pod.ranks.len().max(1) as u32;
    server.delay = Duration::from_millis(engine.delay_ms.into());
    server.limits.slots = engine.slots.filter(|&slots| slots > 0).unwrap_or(server.limits.slots);
    Ok(server)
}

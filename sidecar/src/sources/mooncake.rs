//! Asks each prefiller for the ids of its engines, which a decoder needs to fetch a cache through Mooncake.

use std::{collections::BTreeMap, convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context as _;
use futures::future::join_all;
use serde::Deserialize;

use crate::{
    base::{client::Client, fault::Fault},
    scheduler::Scheduler,
};

/// An engine has a new id each time that it starts.
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Engine {
    engine_id: String,
}

pub async fn follow_engine_ids(scheduler: Arc<Scheduler>, port: u16) -> Infallible {
    let client = Client::plain().with_deadline(2 * PERIOD).with_limit_mib(1);
    let mut fault = Fault::new("asking prefillers for their Mooncake engines", format!("port {port}"));
    loop {
        let prefillers: Vec<_> = scheduler.pool().prefillers().map(|prefiller| prefiller.address).collect();
        let answers =
            join_all(prefillers.iter().map(|address| ask(&client, SocketAddr::new(address.ip(), port)))).await;
        fault.observe(
            answers.iter().find_map(|answer| answer.as_ref().err()).map_or(Ok(()), |error| Err(format!("{error:#}"))),
        );
        let known =
            prefillers.into_iter().zip(answers).filter_map(|(address, ids)| Some((address, ids.ok()?))).collect();
        scheduler.edit_rules(|rules| {
            if let Some(pairing) = &mut rules.pairing {
                Arc::make_mut(pairing).engine_ids = known;
            }
        });
        tokio::time::sleep(PERIOD).await;
    }
}

async fn ask(client: &Client, bootstrap: SocketAddr) -> anyhow::Result<BTreeMap<u16, String>> {
    let page = client.get(&format!("http://{bootstrap}/query")).await?;
    let engines: BTreeMap<u16, Engine> =
        serde_json::from_slice(&page).with_context(|| format!("{bootstrap} lists no engines"))?;
    Ok(engines.into_iter().map(|(rank, engine)| (rank, engine.engine_id)).collect())
}

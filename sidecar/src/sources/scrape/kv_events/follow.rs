//! Keeps a subscriber on each rank of one server.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures::future::select_all;
use http::StatusCode;
use tokio::time::{Instant, sleep};
use usher_picker::cache::News;

use super::{
    sources::{Engine, Source},
    subscriber::Subscriber,
};
use crate::base::client::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
pub const NO_EVENTS: &str = "its engine publishes no KV events";
const OTHER_RANKS: &str = "its metrics and its KV events show different numbers of ranks";
const SESSIONS_HAVE_MEANING: &str = "its engine gives session ids a meaning, so requests cannot be tagged";

/// What is needed of a server.
pub trait Server {
    fn address(&self) -> SocketAddr;
    /// The port that the operator has named, for a server that does not say.
    fn usual_port(&self) -> Option<u16>;
    /// Waits until the server is known to be one of these, and the picker knows its ranks.
    async fn engine(&self) -> (Engine, u16);
    /// Waits until it may have been started with other settings.
    async fn restart(&self);
    async fn get(&self, path: &str) -> Result<Bytes, Error>;
    fn tell(&self, rank: u16, news: News);
    /// Why its events cannot be followed, or that they can.
    fn report(&self, fault: Option<&str>);
}

pub async fn follow(server: &impl Server) -> Infallible {
    let mut subscribers = Vec::new();
    let mut pause = FIRST_PAUSE;
    loop {
        let (engine, ranks) = server.engine().await;
        let began = Instant::now();
        let pause_all = |reason: &str| (0..ranks).for_each(|rank| server.tell(rank, News::Paused(reason.into())));
        match discover(server, engine, ranks).await {
            Ok(sources) if sources.len() == usize::from(ranks) && sources.iter().all(|it| it.tagging.is_some()) => {
                subscribers.resize_with(sources.len(), Subscriber::default);
                let fault = subscribe(server, &sources, &mut subscribers).await;
                server.report(Some(&fault));
                pause_all(&fault);
            }
            Ok(sources) => {
                server.report(None);
                pause_all(match &sources[..] {
                    [] => NO_EVENTS,
                    [first, ..] if first.tagging.is_none() => SESSIONS_HAVE_MEANING,
                    _ => OTHER_RANKS,
                });
                server.restart().await;
            }
            Err(error) => pause_all(&format!("{} failed: {error}", engine.route())),
        }
        pause = if began.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { (pause * 2).min(LONGEST_PAUSE) };
        tokio::select! {
            () = sleep(pause) => {}
            () = server.restart() => pause = FIRST_PAUSE,
        }
    }
}

async fn discover(server: &impl Server, engine: Engine, ranks: u16) -> Result<Vec<Source>, Error> {
    let is_absent = |status: StatusCode| status == StatusCode::NOT_FOUND || status == StatusCode::METHOD_NOT_ALLOWED;
    let page = match server.get(engine.route()).await {
        Ok(page) => page,
        Err(Error::Status(status))
            if is_absent(status) || (status.is_client_error() && server.usual_port().is_some()) =>
        {
            Bytes::new()
        }
        Err(error) => return Err(error),
    };
    let sources = engine.sources(&page);
    Ok(server.usual_port().filter(|_| sources.is_empty()).map_or(sources, |port| engine.at(port, ranks, &page)))
}

/// Runs until one rank fails, since the ports of all may then have changed. Returns why it did.
async fn subscribe(server: &impl Server, sources: &[Source], subscribers: &mut [Subscriber]) -> String {
    let follow = async |((subscriber, &source), rank): ((&mut Subscriber, &Source), u16)| {
        let tell = |news| {
            if matches!(news, News::Following(_)) && usize::from(rank) + 1 == sources.len() {
                server.report(None);
            }
            server.tell(rank, news);
        };
        let Some(tagging) = source.tagging else { return SESSIONS_HAVE_MEANING.into() };
        let Err(error) = subscriber.follow(server.address().ip(), source, tagging, &tell).await;
        let is_refused =
            error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == std::io::ErrorKind::ConnectionRefused);
        let fix = if is_refused { "; the engine listens only if its endpoint is tcp://*:PORT" } else { "" };
        format!("its KV events on port {} failed: {error:#}{fix}", source.port)
    };
    select_all(subscribers.iter_mut().zip(sources).zip(0..).map(|rank| Box::pin(follow(rank)))).await.0
}

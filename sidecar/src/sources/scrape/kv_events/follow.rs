//! Keeps a subscriber on each rank of one server.

use std::io;

use futures::future::select_all;
use usher_api::engines::Engine;
use usher_picker::cache::{News, Tagging};

use super::subscriber::{Source, Subscriber};
use crate::sources::scrape::{
    server::Server,
    settings::{Feed, Settings},
};

pub const NO_EVENTS: &str = "its engine publishes no KV events";
const OTHER_RANKS: &str = "its metrics and its KV events show different numbers of ranks";
const OTHER_NODE: &str = "some of its ranks publish their KV events on other nodes";
const SESSIONS_HAVE_MEANING: &str = "its engine gives session ids a meaning, so requests cannot be tagged";

/// It outlasts the connections, so that a new one goes on where the last stopped.
pub struct Follower<'a> {
    server: &'a Server,
    subscribers: Vec<Subscriber>,
}

impl<'a> Follower<'a> {
    pub fn new(server: &'a Server) -> Self {
        Self { server, subscribers: Vec::new() }
    }

    /// Returns when a feed fails, since the ports of all may then have changed, or at once with `false` if these settings
    /// leave nothing to follow.
    pub async fn follow(&mut self, engine: &Engine, settings: &Settings, ranks: u16) -> bool {
        let local_ranks = ranks.saturating_sub(settings.remote_ranks);
        // An old server does not name its ports.
        let feeds = match self.server.access.events_port.filter(|_| settings.feeds.is_empty()) {
            Some(first) => {
                (first..=u16::MAX).take(local_ranks.into()).map(|port| Feed { port, replay_port: None }).collect()
            }
            None => settings.feeds.clone(),
        };
        let reason = match settings.tagging {
            _ if feeds.is_empty() => NO_EVENTS,
            None => SESSIONS_HAVE_MEANING,
            Some(_) if feeds.len() != usize::from(local_ranks) => OTHER_RANKS,
            Some(tagging) => {
                self.pause(local_ranks..ranks, OTHER_NODE);
                let fault = self.subscribe(engine, &feeds, tagging).await;
                self.server.report_events(Some(&fault));
                self.pause(0..local_ranks, &fault);
                return true;
            }
        };
        self.server.report_events(None);
        self.pause(0..ranks, reason);
        false
    }

    pub fn pause(&self, ranks: std::ops::Range<u16>, reason: &str) {
        ranks.for_each(|rank| self.server.tell_cache(rank, News::Paused(reason.into())));
    }

    /// Returns why the first feed to fail did so.
    async fn subscribe(&mut self, engine: &Engine, feeds: &[Feed], tagging: Tagging) -> String {
        let server = self.server;
        let follow = async |((subscriber, &feed), rank): ((&mut Subscriber, &Feed), u16)| {
            let tell = |news| {
                if matches!(news, News::Following(_)) && usize::from(rank) + 1 == feeds.len() {
                    server.report_events(None);
                }
                server.tell_cache(rank, news);
            };
            let ip = server.endpoint.address.ip();
            let source = Source { ip, feed, tagging, clears_all_tiers: engine.clears_all_tiers };
            let Err(error) = subscriber.follow(source, &tell).await;
            let is_refused =
                error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::ConnectionRefused);
            let fix = if is_refused { "; the engine listens only if its endpoint is tcp://*:PORT" } else { "" };
            format!("its KV events on port {} failed: {error:#}{fix}", feed.port)
        };
        self.subscribers.resize_with(feeds.len(), Subscriber::default);
        select_all(self.subscribers.iter_mut().zip(feeds).zip(0..).map(|rank| Box::pin(follow(rank)))).await.0
    }
}

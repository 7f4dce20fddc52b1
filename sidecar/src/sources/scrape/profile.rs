//! Asks a server for its settings whenever it may have been started with others, and follows the KV events that they name.

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use tokio::time::{Instant, timeout};
use usher_api::engines::VLLM;

use super::{
    kv_events::Follower,
    server::{Profile, Server},
    settings::Settings,
};
use crate::base::client::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How often a server that publishes no events is asked again, if nothing shows a restart.
const SETTINGS_PERIOD: Duration = Duration::from_secs(600);

pub async fn follow(server: &Server) -> Infallible {
    let mut profile = server.profile.subscribe();
    let mut follower = server.access.follows_events.then(|| Follower::new(server));
    let mut pause = FIRST_PAUSE;
    loop {
        let Profile { was_asked, engine, ranks, refusing, .. } = *profile.borrow_and_update();
        let engine = engine.or(server.access.events_port.filter(|_| was_asked).and(Some(&VLLM)));
        let Some((engine, page)) = engine.and_then(|it| Some((it, it.settings?))).filter(|_| ranks > 0 && !refusing)
        else {
            let _ = profile.changed().await;
            continue;
        };
        let began = Instant::now();
        let text = ask(server, page.path()).await;
        let settings = Settings::read(engine, text.as_deref().unwrap_or_default());
        server.note_settings(&settings, text.is_ok());
        let has_failed = match (&mut follower, text) {
            (Some(follower), Ok(_)) => follower.follow(engine, &settings, ranks).await,
            (Some(follower), Err(error)) => {
                follower.pause(0..ranks, &format!("{} failed: {error}", page.path()));
                true
            }
            (None, text) => text.is_err(),
        };
        pause = if began.elapsed() > LONGEST_PAUSE { FIRST_PAUSE } else { (pause * 2).min(LONGEST_PAUSE) };
        if timeout(if has_failed { pause } else { SETTINGS_PERIOD }, profile.changed()).await.is_ok() {
            pause = FIRST_PAUSE;
        }
    }
}

/// A server that is too old to have the page gives an empty one.
async fn ask(server: &Server, path: &str) -> Result<Bytes, Error> {
    match server.get(path).await {
        Err(Error::Status(StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED)) => Ok(Bytes::new()),
        Err(Error::Status(status)) if status.is_client_error() && server.access.events_port.is_some() => {
            Ok(Bytes::new())
        }
        other => other,
    }
}

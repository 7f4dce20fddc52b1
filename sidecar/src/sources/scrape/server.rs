//! The loops that watch one model server. Each has one request outstanding at most.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    StatusCode, Uri,
    header::{AUTHORIZATION, HOST},
};
use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use usher_api::{
    engines::{Engine, OLLAMA, OLLAMA_LIST},
    host_of,
};
use usher_picker::{Endpoint, Event, MODEL_REFRESH_GAP, cache::News};

use super::{
    models::ModelList,
    settings::Settings,
    shared::{Access, Shared},
};
use crate::base::{
    client::{Client, Error},
    token::Token,
};

const MODELS_PERIOD: Duration = Duration::from_secs(5);
/// How often a serving port that refuses connections is tried, if no scrape does that.
const PROBE_PERIOD: Duration = Duration::from_secs(1);
const PAGE_MIB: usize = 4;
const MODELS_MIB: usize = 2;
const UNRECOGNISED: &str =
    "no known metric is on the page: check --model-server-metrics-path, or name the metrics in modelServerMetrics";

pub struct Server {
    pub endpoint: Endpoint,
    pub access: Arc<Access>,
    shared: Arc<Shared>,
    state: Mutex<State>,
    /// The port has opened again, perhaps for another model.
    reopened: Notify,
    pub profile: watch::Sender<Profile>,
}

/// What a server's other pages show of it. A change in this is a reason to read its settings again.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Profile {
    /// Whether it has been asked for its models, which name its engine.
    pub was_asked: bool,
    pub engine: Option<&'static Engine>,
    /// 0 until a scrape has been tried.
    pub ranks: u16,
    pub started: Option<f64>,
    pub refusing: bool,
}

#[derive(Default)]
struct State {
    list: Option<Arc<ModelList>>,
    refusing: bool,
    settings: Option<Settings>,
    prefix_caching: Option<bool>,
    /// Aborting a task does not stop it at once, and a late report would be taken for the next server at this address.
    retired: bool,
}

impl Server {
    pub fn new(endpoint: Endpoint, access: Arc<Access>, shared: Arc<Shared>) -> Self {
        Self {
            endpoint,
            access,
            shared,
            state: Mutex::default(),
            reopened: Notify::new(),
            profile: watch::Sender::default(),
        }
    }

    pub fn model_list(&self) -> Option<Arc<ModelList>> {
        self.state.lock().list.clone()
    }

    pub fn prefix_caching(&self) -> Option<bool> {
        self.state.lock().prefix_caching
    }

    pub fn retire(&self) {
        self.state.lock().retired = true;
        self.shared.lists_changed.notify_one();
        self.shared.scrapes.lock().forget(&self.endpoint.address);
        self.shared.feeds.lock().forget(&self.endpoint.address);
        self.shared.keys.lock().forget(&self.endpoint.address);
    }

    pub async fn run(&self) {
        let location = &self.access.location;
        let address = self.endpoint.address;
        match (location.metrics_url(address), self.serving_url("/v1/models")) {
            (Ok(metrics), Ok(models)) => {
                tokio::join!(self.follow_metrics(&metrics), self.follow_models(&models));
            }
            (Err(error), _) | (_, Err(error)) => self.shared.scrapes.lock().fail(&address, &self.endpoint.name, error),
        }
    }

    fn serving_url(&self, path: &str) -> http::Result<Uri> {
        self.access.location.serving_url(self.endpoint.address, self.access.serving_client.is_some(), path)
    }

    /// Gets a page from the serving port, with the servers' API key.
    pub async fn get(&self, path: &str) -> Result<Bytes, Error> {
        let url = self.serving_url(path).map_err(|error| Error::Transport(error.to_string()))?;
        let client = self.access.serving_client.as_ref().unwrap_or(&self.access.client).clone();
        self.fetch(&client.with_limit_mib(MODELS_MIB), &url, self.access.api_key.as_ref()).await
    }

    async fn fetch(&self, client: &Client, url: &Uri, token: Option<&Token>) -> Result<Bytes, Error> {
        let host = host_of(&self.endpoint.name).and_then(|host| Some((HOST, host.parse().ok()?)));
        client.fetch(url, host.into_iter().chain(token.map(|token| (AUTHORIZATION, token.header())))).await
    }

    async fn follow_metrics(&self, url: &Uri) -> Infallible {
        let shared = &*self.shared;
        let access = &*self.access;
        let address = self.endpoint.address;
        let client = access.client.clone().with_limit_mib(PAGE_MIB);
        let mut token = access.token.as_ref();
        loop {
            let other_path = self.state.lock().settings.as_ref().and_then(|settings| settings.metrics_path);
            let page = match other_path {
                Some(path) => self.get(path).await,
                None => self.fetch(&client, url, token).await,
            };
            // llama.cpp guards its page with its API key.
            let key = access.api_key.as_ref().filter(|_| access.location.is_on_serving_port(address));
            if matches!(page, Err(Error::Status(StatusCode::UNAUTHORIZED))) && token.is_none() && key.is_some() {
                token = key;
                continue;
            }
            if access.location.is_on_serving_port(address) && self.note_port(&page).await {
                self.reopened.notify_one();
            }
            if matches!(page, Err(Error::Status(StatusCode::NOT_FOUND))) && self.has_no_page().await {
                shared.scrapes.lock().clear(&address);
                sleep(jittered(MODELS_PERIOD)).await;
                continue;
            }
            let parser = shared.parser.read().clone();
            let metrics = page.map_err(explain).and_then(|page| parser.parse_ranks(&page).ok_or(UNRECOGNISED.into()));
            let seen = metrics.as_ref().ok().map(|pages| (pages.len() as u16, pages[0].started));
            let is_idle = metrics
                .as_ref()
                .is_ok_and(|pages| pages.iter().all(|it| (it.running, it.waiting) == (Some(0), Some(0))));
            let event = self.unless_retired(|state| match metrics {
                Ok(mut pages) => {
                    let told = state.settings.as_ref().and_then(|settings| settings.prefix_caching);
                    pages.iter_mut().for_each(|page| page.prefix_caching = page.prefix_caching.or(told));
                    state.prefix_caching = pages[0].prefix_caching;
                    tracing::trace!(pod = &*self.endpoint.name, ?pages, "scraped");
                    shared.scrapes.lock().clear(&address);
                    Some(Event::Scraped { address, pages })
                }
                Err(cause) => {
                    let url = other_path.map_or_else(|| url.to_string(), String::from);
                    shared.scrapes.lock().fail(&address, &self.endpoint.name, format_args!("{url}: {cause}"));
                    (shared.count_failure)();
                    None
                }
            });
            self.tell(event.flatten());
            self.note_profile(|it| (it.ranks, it.started) = seen.unwrap_or((it.ranks.max(1), it.started)));
            sleep(jittered(access.interval)).await;
            if is_idle {
                shared.scheduler.rest_while_idle(address, access.interval).await;
            }
        }
    }

    /// Whether its engine is one that has no metrics to turn on.
    async fn has_no_page(&self) -> bool {
        let mut profile = self.profile.subscribe();
        let engine = profile.wait_for(|profile| profile.was_asked).await.ok().and_then(|profile| profile.engine);
        engine.is_some_and(|engine| engine.gauges.is_empty())
    }

    async fn follow_models(&self, url: &Uri) -> Infallible {
        let shared = &*self.shared;
        let access = &*self.access;
        let mut asked = shared.scheduler.model_refreshes();
        loop {
            asked.mark_unchanged();
            let response = self.get("/v1/models").await;
            self.note_port(&response).await;
            // Where the metrics page is on another port, nothing else would notice that the serving port has opened.
            let is_probe =
                matches!(response, Err(Error::Refused)) && !access.location.is_on_serving_port(self.endpoint.address);
            let mut response = response.map(|body| ModelList::parse(&body));
            if let Ok(Some(list)) = &mut response
                && list.engine == Some(&OLLAMA)
            {
                list.add_tags(&self.get(OLLAMA_LIST).await.unwrap_or_default());
            }
            self.note_models(url, response);
            tokio::select! {
                () = next_reading(if is_probe { PROBE_PERIOD } else { MODELS_PERIOD }, &mut asked) => {}
                () = self.reopened.notified() => {}
            }
        }
    }

    fn note_models(&self, url: &Uri, response: Result<Option<ModelList>, Error>) {
        let address = self.endpoint.address;
        let event = self.unless_retired(|state| {
            let mut keys = self.shared.keys.lock();
            let before = state.list.clone();
            state.list = match response {
                Err(Error::Status(status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN))) => {
                    let cause = format_args!("{url}: {status}; to route by model, check --model-server-api-key-file");
                    keys.fail(&address, &self.endpoint.name, cause);
                    None
                }
                Err(Error::Status(StatusCode::NOT_FOUND)) => None,
                // A busy server still has the models that it had.
                Err(_) => state.list.take(),
                Ok(list) => {
                    keys.clear(&address);
                    list.map(Arc::new)
                }
            };
            let models = state.list.as_deref().map(ModelList::models);
            if models != before.as_deref().map(ModelList::models) {
                self.shared.lists_changed.notify_one();
            }
            Event::Models { address, models: models.map(Vec::from) }
        });
        self.tell(event);
        let engine = self.model_list().and_then(|list| list.engine);
        self.note_profile(|profile| *profile = Profile { was_asked: true, engine, ..*profile });
    }

    /// Settings that the server has not `given` itself are only its engine's defaults, and replace none that it has.
    pub fn note_settings(&self, settings: &Settings, given: bool) {
        let is_news = self.unless_retired(|state| {
            (given || state.settings.is_none()) && state.settings.replace(settings.clone()).as_ref() != Some(settings)
        });
        if is_news == Some(true) {
            let event = Event::Described { address: self.endpoint.address, abilities: settings.abilities };
            self.tell(Some(event));
        }
    }

    pub fn tell_cache(&self, rank: u16, news: News) {
        let event = self.unless_retired(|_| Event::Cache { address: self.endpoint.address, rank, news });
        self.tell(event);
    }

    /// Why its events cannot be followed, or that they can.
    pub fn report_events(&self, fault: Option<&str>) {
        let Endpoint { address, name, .. } = &self.endpoint;
        self.unless_retired(|_| match fault {
            Some(cause) => self.shared.feeds.lock().fail(address, name, cause),
            None => self.shared.feeds.lock().clear(address),
        });
    }

    fn note_profile(&self, update: impl FnOnce(&mut Profile)) {
        self.profile.send_if_modified(|profile| {
            let before = *profile;
            update(profile);
            *profile != before
        });
    }

    /// Reports a change in whether the serving port refuses connections, and says if it has just ceased to. Only a
    /// refusal counts: a server that is slow to answer is busy, not dead.
    async fn note_port<T>(&self, result: &Result<T, Error>) -> bool {
        let was_refusing = self.state.lock().refusing;
        let refusing = match result {
            Err(Error::Refused) => true,
            // A host that has vanished refuses nothing either.
            Err(Error::Deadline(_) | Error::Transport(_)) => was_refusing && !accepts(self.endpoint.address).await,
            _ => false,
        };
        let changed = self.unless_retired(|state| std::mem::replace(&mut state.refusing, refusing)) == Some(!refusing);
        if changed {
            self.tell(Some(Event::Refusing { address: self.endpoint.address, refusing }));
        }
        if refusing {
            // The next process may have others.
            self.state.lock().settings = None;
        }
        self.note_profile(|profile| profile.refusing = refusing);
        changed && !refusing
    }

    fn tell(&self, event: Option<Event>) {
        event.into_iter().for_each(|event| self.shared.scheduler.tell(event));
    }

    /// The scheduler is never told anything from inside this, since the pool is set under its lock.
    fn unless_retired<T>(&self, update: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.state.lock();
        (!state.retired).then(|| update(&mut state))
    }
}

async fn accepts(address: SocketAddr) -> bool {
    matches!(timeout(PROBE_PERIOD, TcpStream::connect(address)).await, Ok(Ok(_)))
}

/// Waits until a server's list is due, or is asked for.
async fn next_reading(period: Duration, asked: &mut watch::Receiver<()>) {
    sleep(MODEL_REFRESH_GAP).await;
    let _ = timeout(jittered(period - MODEL_REFRESH_GAP), asked.changed()).await;
}

/// Adds the likely fix.
pub fn explain(error: Error) -> String {
    let fix = match &error {
        Error::Status(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => "check --model-server-metrics-token-file",
        Error::Status(StatusCode::NOT_FOUND | StatusCode::NOT_IMPLEMENTED) => {
            "turn the server's metrics on, or check --model-server-metrics-path"
        }
        Error::Transport(cause) if cause.contains("certificate") => {
            "check --model-server-metrics-ca-file and --model-server-metrics-tls-server-name"
        }
        _ => return error.to_string(),
    };
    format!("{error}; {fix}")
}

/// Within a fifth of `period`, so that servers that were found together drift apart.
pub fn jittered(period: Duration) -> Duration {
    period.mul_f64(0.8 + 0.4 * fastrand::f64())
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;
    use usher_picker::MODEL_WAIT;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_list_that_was_just_read_is_read_again_while_the_request_that_needs_it_still_waits() {
        let (refresh, mut asked) = watch::channel(());
        let start = Instant::now();
        refresh.send_replace(());
        next_reading(MODELS_PERIOD, &mut asked).await;
        assert!(start.elapsed() <= MODEL_WAIT / 2, "the response needs time too");

        next_reading(MODELS_PERIOD, &mut asked).await;
        assert!(start.elapsed() > MODELS_PERIOD * 4 / 5, "nobody asked a second time");
    }
}

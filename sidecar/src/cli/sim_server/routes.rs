//! The server's HTTP interface: the part of vLLM's that clients and routers use.

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
};

use bytes::{Buf, BufMut as _};
use futures::{Stream, StreamExt as _};
use http::{HeaderMap, Method, StatusCode, header};
use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use tokio::sync::Semaphore;
use usher_api::{RANK_HEADER, SESSION_HEADER};
use usher_picker::cache::Session;
use usher_sim::engine::Job;
use warp::{
    Filter as _,
    filters::{BoxedFilter, path::FullPath},
    reply::{Reply as _, Response},
};

use super::{
    Options,
    faults::Fault,
    machine::{Machine, Refusal},
    metrics::{self, History},
    options::PageMode,
    request::{Api, Request},
    response::{Completion, Failure, unix_time},
};

const MAX_BODY_MIB: usize = 64;
/// Only a few bodies beyond this size are read at once, so that a burst of them takes little memory.
const LARGE_BODY_BYTES: usize = 1 << 20;
static LARGE_BODIES: Semaphore = Semaphore::const_new(2);
const MAX_ADAPTERS: usize = 1000;
const MAX_ADAPTER_NAME_BYTES: usize = 256;

#[derive(Debug)]
pub struct Server {
    options: Options,
    ranks: Arc<[Machine]>,
    history: Mutex<History>,
    adapters: Mutex<BTreeSet<String>>,
}

#[derive(Deserialize)]
struct Adapter {
    lora_name: String,
}

impl Server {
    pub fn new(options: Options, ranks: Arc<[Machine]>) -> Self {
        let adapters = Mutex::new(options.adapters.iter().cloned().collect());
        Self { adapters, options, ranks, history: Mutex::default() }
    }

    pub fn routes(self) -> BoxedFilter<(Response,)> {
        let server = Arc::new(self);
        let request = warp::method().and(warp::path::full()).and(warp::header::headers_cloned());
        let answer = move |method, path: FullPath, headers, body| {
            let server = server.clone();
            async move { server.answer(method, path.as_str(), headers, body).await.into_response() }
        };
        request.and(warp::body::stream()).then(answer).boxed()
    }

    async fn answer(
        &self,
        method: Method,
        path: &str,
        headers: HeaderMap,
        body: impl Stream<Item = Result<impl Buf, warp::Error>>,
    ) -> Result<Response, Failure> {
        if path.starts_with("/v1/") && !self.admits(&headers) {
            return Err(Failure(StatusCode::UNAUTHORIZED, "The API key is missing or wrong.".into()));
        }
        match (method, path) {
            (Method::GET, "/health") => Ok(Response::default()),
            (Method::GET, "/metrics") if self.options.quirks.page != PageMode::Absent => self.metrics(),
            (Method::GET, "/kv_event_sources") => {
                let sources = self
                    .ranks
                    .iter()
                    .enumerate()
                    .filter_map(|(rank, it)| Some((rank, it.publisher.as_ref()?.source())));
                Ok(warp::reply::json(&sources.collect::<BTreeMap<_, _>>()).into_response())
            }
            (Method::GET, "/v1/models") => Ok(self.models()),
            (Method::POST, "/v1/chat/completions") => self.generate(Api::Chat, &headers, read(body).await?).await,
            (Method::POST, "/v1/completions") => self.generate(Api::Completions, &headers, read(body).await?).await,
            (Method::POST, "/v1/load_lora_adapter") => self.load(read(body).await?),
            (Method::POST, "/v1/unload_lora_adapter") => self.unload(&read(body).await?),
            _ => Err(Failure(StatusCode::NOT_FOUND, "There is no such route.".into())),
        }
    }

    fn admits(&self, headers: &HeaderMap) -> bool {
        let offered = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        self.options.api_key.as_ref().is_none_or(|key| offered == Some(key.as_bytes()))
    }

    fn metrics(&self) -> Result<Response, Failure> {
        let has_adapters = !self.adapters.lock().is_empty();
        let shown = self.history.lock().shown(self.ranks.iter().map(Machine::readings).collect(), &self.options);
        let page = metrics::render(&shown, &self.options, has_adapters)
            .map_err(|error| Failure(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
        Ok(warp::reply::with_header(page, header::CONTENT_TYPE, prometheus::TEXT_FORMAT).into_response())
    }

    fn models(&self) -> Response {
        // Some routers choose how to talk to a server by its `owned_by`.
        let entry = |id: &str, parent: Option<&str>| json!({"id": id, "object": "model", "created": unix_time(), "owned_by": "vllm", "parent": parent});
        let mut data = vec![entry(&self.options.model, None)];
        data.extend(self.adapters.lock().iter().map(|name| entry(name, Some(&self.options.model))));
        warp::reply::json(&json!({"object": "list", "data": data})).into_response()
    }

    async fn generate(&self, api: Api, headers: &HeaderMap, request: Request) -> Result<Response, Failure> {
        let model = request.model.clone().unwrap_or_else(|| self.options.model.clone());
        let adapter = (model != self.options.model).then(|| model.clone());
        if adapter.is_some() && !self.adapters.lock().contains(&model) {
            return Err(Failure::no_such_model(&model));
        }

        let serial = fastrand::u64(..);
        let prompt = request.content(api, &model, serial).map_err(Failure::bad_request)?;
        let transfer = request.kv_transfer_params.unwrap_or_default();
        let response = Completion {
            api,
            serial,
            model,
            hands_over: transfer.do_remote_decode,
            prompt_tokens: prompt.tokens(),
            output_tokens: request.output_tokens(),
        };
        let streamed = request.streamed();
        let counts = request.counts();
        drop(request);

        let job = Job { id: serial, prompt, output_tokens: response.output_tokens };
        let fault = self.options.faults.draw();
        match fault {
            Some(Fault::Status(status)) => return Err(Failure(status, "A simulated fault.".into())),
            Some(Fault::ErrorEvent) => return Ok(Failure::in_a_200(streamed)),
            _ => {}
        }
        if let Some(delay) = self.options.quirks.delay {
            tokio::time::sleep(delay).await;
        }
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let rank = match header(RANK_HEADER).and_then(|rank| rank.parse::<usize>().ok()) {
            Some(rank) => {
                self.ranks.get(rank).ok_or_else(|| Failure::bad_request(format!("There is no rank {rank}.")))?
            }
            None => self.least_loaded_rank(),
        };
        let output = rank
            .submit(job, adapter, header(SESSION_HEADER).map(Session::of), streamed, transfer.do_remote_prefill)
            .map_err(|refusal| match refusal {
                Refusal::TooLong { .. } => Failure::bad_request(refusal),
                Refusal::Full => Failure(StatusCode::SERVICE_UNAVAILABLE, refusal.to_string()),
            })?;
        Ok(match fault {
            Some(Fault::Reset) => response.broken(output),
            _ if streamed => response.stream(output, counts, self.options.quirks.opens_early),
            _ => response.whole(output).await,
        })
    }

    fn least_loaded_rank(&self) -> &Machine {
        let [only] = &*self.ranks else {
            let loads = self.ranks.iter().map(Machine::readings).map(|rank| (rank.waiting, rank.running));
            return &self.ranks[usher_sim::Server::least_loaded_rank(loads)];
        };
        only
    }

    fn load(&self, Adapter { lora_name: name }: Adapter) -> Result<Response, Failure> {
        let mut adapters = self.adapters.lock();
        if name.is_empty() || name.len() > MAX_ADAPTER_NAME_BYTES {
            Err(Failure::bad_request(format!("An adapter's name has 1 to {MAX_ADAPTER_NAME_BYTES} bytes.")))
        } else if adapters.len() >= MAX_ADAPTERS {
            Err(Failure::bad_request(format!("The server holds {MAX_ADAPTERS} adapters already.")))
        } else if name == self.options.model || !adapters.insert(name.clone()) {
            Err(Failure::bad_request(format!("`{name}` is loaded already.")))
        } else {
            Ok(format!("Loaded `{name}`.").into_response())
        }
    }

    fn unload(&self, Adapter { lora_name: name }: &Adapter) -> Result<Response, Failure> {
        let was_loaded = self.adapters.lock().remove(name);
        was_loaded.then(|| format!("Unloaded `{name}`.").into_response()).ok_or_else(|| Failure::no_such_model(name))
    }
}

async fn read<T: DeserializeOwned>(body: impl Stream<Item = Result<impl Buf, warp::Error>>) -> Result<T, Failure> {
    let mut body = pin!(body);
    let mut bytes = Vec::new();
    let mut turn = None;
    while let Some(piece) = body.next().await {
        bytes.put(piece.map_err(Failure::bad_request)?);
        if bytes.len() > LARGE_BODY_BYTES && turn.is_none() {
            turn = LARGE_BODIES.acquire().await.ok();
        }
        if bytes.len() > MAX_BODY_MIB << 20 {
            return Err(Failure(StatusCode::PAYLOAD_TOO_LARGE, format!("The body is over {MAX_BODY_MIB} MiB.")));
        }
    }
    // By way of a value, so that the last of two equal names wins, as in vLLM.
    serde_json::from_slice(&bytes)
        .and_then(serde_json::from_value)
        .map_err(|error| Failure::bad_request(format!("The body is not valid: {error}.")))
}

//! The only file that knows proxy-wasm.
//!
//! The SDK panics on a header that is not UTF-8 and on any status that it does not expect, so only its `_bytes` getters
//! are used, and only where [`Host`] says that Envoy has what they ask for.

use std::{
    cell::RefCell,
    ops::Range,
    rc::Rc,
    time::{Duration, UNIX_EPOCH},
};

use proxy_wasm::{
    hostcalls as envoy,
    traits::{Context, HttpContext, RootContext},
    types::{Action, BufferType, ContextType, LogLevel, MapType, MetricType},
};
use usher_api::Reply;
use usher_wire::STREAM_METHOD;

use crate::{Config, ContextId, Counter, Flow, Gate, Host, Level, Sum, Worker};

proxy_wasm::main! {{
    proxy_wasm::set_root_context(|id| Box::new(Callbacks { id, vm: None, is_gate: false }));
}}

struct Vm {
    worker: Worker,
    counters: [u32; 4],
}

/// The context of the VM itself, or of one request.
struct Callbacks {
    id: u32,
    vm: Option<Rc<RefCell<Vm>>>,
    is_gate: bool,
}

/// The context of one attempt, in a VM that is only a gate.
struct Attempt(Gate, Envoy);

impl Callbacks {
    fn with<T>(&self, step: impl FnOnce(&mut Worker, &mut Envoy) -> T) -> Option<T> {
        let mut vm = self.vm.as_ref()?.try_borrow_mut().ok()?;
        let mut host = Envoy::new(self.id, vm.counters);
        Some(step(&mut vm.worker, &mut host))
    }

    fn act(&self, step: impl FnOnce(&mut Worker, &mut Envoy) -> Flow) -> Action {
        self.with(step).map_or(Action::Continue, action)
    }
}

fn action(flow: Flow) -> Action {
    if flow == Flow::Hold { Action::Pause } else { Action::Continue }
}

impl Context for Callbacks {
    fn on_http_call_response(&mut self, token: u32, headers: usize, size: usize, _: usize) {
        let frame = if size == 0 { Vec::new() } else { buffer(BufferType::HttpCallResponseBody, 0..size) };
        self.with(|worker, host| {
            host.has_call_headers = headers > 0;
            worker.answered(host, token, &frame)
        });
    }

    fn on_grpc_stream_message(&mut self, _: u32, size: usize) {
        let frame = buffer(BufferType::GrpcReceiveBuffer, 0..size);
        self.with(|worker, host| worker.stream_message(host, &frame));
    }

    fn on_grpc_stream_close(&mut self, stream: u32, _: u32) {
        self.with(|worker, host| worker.stream_closed(host, stream));
    }
}

impl RootContext for Callbacks {
    fn on_configure(&mut self, _: usize) -> bool {
        let names =
            ["usher_fail_open_total", "usher_fail_closed_total", "usher_uninspected_total", "usher_invalid_key_total"];
        let counters = names.map(|name| envoy::define_metric(MetricType::Counter, name).unwrap_or(0));
        let mut host = Envoy::new(self.id, counters);
        match Config::parse(&self.get_plugin_configuration().unwrap_or_default()) {
            Ok(config) if config.gate => self.is_gate = true,
            Ok(config) => {
                self.vm = Some(Rc::new(RefCell::new(Vm { worker: Worker::new(&mut host, config), counters })))
            }
            Err(error) => drop(envoy::log(LogLevel::Error, &format!("usher: bad filter configuration: {error}"))),
        }
        self.vm.is_some() || self.is_gate
    }

    fn on_tick(&mut self) {
        self.with(|worker, host| worker.tick(host));
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        if self.is_gate {
            return Some(Box::new(Attempt(Gate::default(), Envoy::new(id, [0; 4]))));
        }
        Some(Box::new(Self { id, vm: self.vm.clone(), is_gate: false }))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}

impl HttpContext for Callbacks {
    fn on_http_request_headers(&mut self, _: usize, end: bool) -> Action {
        #[cfg(feature = "trap")]
        if self.get_http_request_header_bytes("x-usher-trap").is_some() {
            std::process::abort();
        }
        self.act(|worker, host| worker.request_headers(host, self.id, end))
    }

    fn on_http_request_body(&mut self, size: usize, end: bool) -> Action {
        self.act(|worker, host| worker.request_body(host, self.id, size, end))
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Action {
        self.act(|worker, host| worker.request_trailers(host, self.id))
    }

    fn on_http_response_headers(&mut self, _: usize, end: bool) -> Action {
        self.act(|worker, host| worker.response_headers(host, self.id, end))
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        self.act(|worker, host| worker.response_body(host, self.id, size, end))
    }

    fn on_http_response_trailers(&mut self, _: usize) -> Action {
        self.with(|worker, _| worker.response_trailers(self.id));
        Action::Continue
    }

    fn on_log(&mut self) {
        self.with(|worker, host| worker.finished(host, self.id));
    }
}

impl Context for Attempt {}

impl HttpContext for Attempt {
    fn on_http_response_headers(&mut self, _: usize, end: bool) -> Action {
        let id = self.1.effective;
        action(self.0.response_headers(&mut self.1, id, end))
    }

    fn on_http_response_body(&mut self, size: usize, end: bool) -> Action {
        let id = self.1.effective;
        action(self.0.response_body(&mut self.1, id, size, end))
    }
}

struct Envoy {
    /// The context that host calls act on.
    effective: u32,
    counters: [u32; 4],
    has_call_headers: bool,
}

impl Envoy {
    fn new(effective: u32, counters: [u32; 4]) -> Self {
        Self { effective, counters, has_call_headers: false }
    }

    /// Makes a host call on behalf of `context`, if Envoy still has it.
    fn on<T, E>(&mut self, context: ContextId, call: impl FnOnce() -> Result<T, E>) -> Option<T> {
        if self.effective != context {
            envoy::set_effective_context(context).ok()?;
            self.effective = context;
        }
        call().ok()
    }

    fn header(&mut self, context: ContextId, map: MapType, name: &str) -> Option<String> {
        self.on(context, || envoy::get_map_value_bytes(map, name))?.map(text)
    }

    fn buffer(&mut self, context: ContextId, kind: BufferType, range: Range<usize>) -> Vec<u8> {
        self.on(context, || Ok::<_, ()>(buffer(kind, range))).unwrap_or_default()
    }

    fn property(&mut self, context: ContextId, path: [&str; 2]) -> Option<Vec<u8>> {
        self.on(context, || envoy::get_property(path.into()))?
    }
}

fn buffer(kind: BufferType, range: Range<usize>) -> Vec<u8> {
    envoy::get_buffer(kind, range.start, range.len()).ok().flatten().unwrap_or_default()
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into())
}

impl Host for Envoy {
    fn now_us(&self) -> u64 {
        let since_epoch = envoy::get_current_time().ok().and_then(|now| now.duration_since(UNIX_EPOCH).ok());
        since_epoch.map_or(0, |time| time.as_micros() as u64)
    }

    fn tick_every(&mut self, period: Duration) {
        let _ = envoy::set_tick_period(period);
    }

    fn log(&mut self, level: Level, message: &str) {
        let _ = envoy::log(if level == Level::Warn { LogLevel::Warn } else { LogLevel::Info }, message);
    }

    fn count(&mut self, counter: Counter) {
        let _ = self.counters.get(counter as usize).map(|&id| envoy::increment_metric(id, 1));
    }

    fn add_to(&mut self, sum: Sum, more: u64) -> u64 {
        let key = if sum == Sum::Vms { "usher.vms" } else { "usher.body_bytes" };
        loop {
            let (value, version) = envoy::get_shared_data(key).unwrap_or_default();
            let sum = value.and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_le_bytes).wrapping_add(more);
            // Without a version the write would be unconditional. A made-up one fails if another VM made the key first.
            if more == 0 || envoy::set_shared_data(key, Some(&sum.to_le_bytes()), version.or(Some(u32::MAX))).is_ok() {
                return sum;
            }
        }
    }

    fn call(&mut self, cluster: &str, frame: &[u8], timeout: Duration) -> Option<u32> {
        let headers = vec![(":method", "POST"), (":path", "/"), (":authority", "usher")];
        envoy::dispatch_http_call(cluster, headers, Some(frame), Vec::new(), timeout).ok()
    }

    fn call_with(
        &mut self,
        cluster: &str,
        headers: &[(String, String)],
        body: &[u8],
        timeout: Duration,
    ) -> Option<u32> {
        let headers = headers.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        envoy::dispatch_http_call(cluster, headers, Some(body), Vec::new(), timeout).ok()
    }

    fn call_status(&mut self) -> u16 {
        let status = || envoy::get_map_value_bytes(MapType::HttpCallResponseHeaders, ":status").ok()?;
        self.has_call_headers.then(status).flatten().and_then(|status| text(status).parse().ok()).unwrap_or(0)
    }

    /// A gRPC stream is the only kind that a filter can keep open. Envoy runs it over HTTP/1.1 if the cluster says so.
    fn open_stream(&mut self, cluster: &str) -> Option<u32> {
        envoy::open_grpc_stream(cluster, "usher", STREAM_METHOD, Vec::new()).ok()
    }

    fn send(&mut self, stream: u32, frame: &[u8]) -> bool {
        envoy::send_grpc_stream_message(stream, Some(frame), false).is_ok()
    }

    fn close_stream(&mut self, stream: u32) {
        let _ = envoy::cancel_grpc_stream(stream);
    }

    fn request_headers(&mut self, context: ContextId) -> Vec<(String, Vec<u8>)> {
        self.on(context, || envoy::get_map_bytes(MapType::HttpRequestHeaders)).unwrap_or_default()
    }

    fn request_header(&mut self, context: ContextId, name: &str) -> Option<String> {
        self.header(context, MapType::HttpRequestHeaders, name)
    }

    fn set_request_header(&mut self, context: ContextId, name: &str, value: Option<&str>) {
        self.on(context, || envoy::set_map_value(MapType::HttpRequestHeaders, name, value));
    }

    fn request_body(&mut self, context: ContextId, range: Range<usize>) -> Vec<u8> {
        self.buffer(context, BufferType::HttpRequestBody, range)
    }

    fn replace_request_start(&mut self, context: ContextId, length: usize, with: &[u8]) {
        self.on(context, || envoy::set_buffer(BufferType::HttpRequestBody, 0, length, with));
    }

    fn resume(&mut self, context: ContextId) {
        self.on(context, envoy::resume_http_request);
    }

    fn refuse(&mut self, context: ContextId, Reply { status, headers, body }: &Reply) {
        let headers = headers.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        self.on(context, || envoy::send_http_response((*status).into(), headers, Some(body.as_bytes())));
    }

    fn status(&mut self, context: ContextId) -> u16 {
        let status = self.header(context, MapType::HttpResponseHeaders, ":status");
        status.and_then(|status| status.parse().ok()).unwrap_or(0)
    }

    fn response_header(&mut self, context: ContextId, name: &str) -> Option<String> {
        self.header(context, MapType::HttpResponseHeaders, name)
    }

    fn set_response_header(&mut self, context: ContextId, name: &str, value: Option<&str>) {
        self.on(context, || envoy::set_map_value(MapType::HttpResponseHeaders, name, value));
    }

    fn response_chunk(&mut self, context: ContextId, range: Range<usize>) -> Vec<u8> {
        self.buffer(context, BufferType::HttpResponseBody, range)
    }

    fn replace_response_chunk(&mut self, context: ContextId, length: usize, with: &[u8]) {
        self.on(context, || envoy::set_buffer(BufferType::HttpResponseBody, 0, length, with));
    }

    fn resume_response(&mut self, context: ContextId) {
        self.on(context, envoy::resume_http_response);
    }

    fn cut_response(&mut self, context: ContextId) {
        self.on(context, envoy::reset_http_response);
    }

    fn upstream(&mut self, context: ContextId) -> Option<String> {
        self.property(context, ["upstream", "address"]).map(text)
    }

    fn response_flags(&mut self, context: ContextId) -> u64 {
        let flags = self.property(context, ["response", "flags"]);
        flags.and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_le_bytes)
    }

    fn annotate(&mut self, context: ContextId, key: &str, value: &str) {
        self.on(context, || envoy::set_property(vec![key], Some(value.as_bytes())));
    }
}

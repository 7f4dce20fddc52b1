//! A host that, like the real one, traps on any touch of a request that is not held.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use usher_api::Reply;
use usher_wire::Call;

use crate::{ContextId, Counter, Host, Level, Sum};

#[derive(Debug, Default)]
pub struct Envoy {
    pub now_us: u64,
    pub tick: Duration,
    pub log: Vec<String>,
    pub counted: Vec<Counter>,
    /// A call's token is its index.
    pub calls: Vec<(Call, Vec<u8>)>,
    pub refuses_calls: bool,
    /// Whether a stream can be opened, the number of the one that is open, and the calls that were sent on any.
    pub has_streams: bool,
    pub stream: Option<u32>,
    pub sent: Vec<Call>,
    pub sums: [u64; 2],
    pub requests: BTreeMap<ContextId, Exchange>,
}

#[derive(Debug, Default)]
pub struct Exchange {
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    pub held: bool,
    pub refused: Option<u16>,
    pub status: u16,
    pub chunk: Vec<u8>,
}

impl Envoy {
    pub fn exchange(&mut self, context: ContextId) -> &mut Exchange {
        self.requests.get_mut(&context).unwrap()
    }

    fn held(&mut self, context: ContextId) -> &mut Exchange {
        Some(self.exchange(context)).filter(|exchange| exchange.held).expect("trap: the request is not held")
    }
}

impl Host for Envoy {
    fn now_us(&self) -> u64 {
        self.now_us
    }

    fn tick_every(&mut self, period: Duration) {
        self.tick = period;
    }

    fn log(&mut self, _: Level, message: &str) {
        self.log.push(message.into());
    }

    fn count(&mut self, counter: Counter) {
        self.counted.push(counter);
    }

    fn add_to(&mut self, sum: Sum, more: u64) -> u64 {
        self.sums[sum as usize] = self.sums[sum as usize].wrapping_add(more);
        self.sums[sum as usize]
    }

    fn call(&mut self, _: &str, frame: &[u8], _: Duration) -> Option<u32> {
        let (call, body) = Call::decode(frame).ok().filter(|_| !self.refuses_calls)?;
        self.calls.push((call, body.into()));
        Some(self.calls.len() as u32 - 1)
    }

    fn open_stream(&mut self, _: &str) -> Option<u32> {
        assert_eq!(self.stream, None, "a stream is leaked");
        self.stream = self.has_streams.then_some(self.calls.len() as u32);
        self.stream
    }

    fn send(&mut self, stream: u32, frame: &[u8]) -> bool {
        assert_eq!(self.stream, Some(stream), "the stream is gone");
        self.sent.push(Call::decode(frame).unwrap().0);
        true
    }

    fn close_stream(&mut self, stream: u32) {
        self.stream.take_if(|open| *open == stream);
    }

    fn request_headers(&mut self, context: ContextId) -> Vec<(String, Vec<u8>)> {
        self.held(context).headers.iter().map(|(name, value)| (name.clone(), value.clone().into())).collect()
    }

    fn request_header(&mut self, context: ContextId, name: &str) -> Option<String> {
        self.held(context).headers.get(name).cloned()
    }

    fn set_request_header(&mut self, context: ContextId, name: &str, value: Option<&str>) {
        let headers = &mut self.held(context).headers;
        headers.remove(name);
        headers.extend(value.map(|value| (name.into(), value.into())));
    }

    fn request_body(&mut self, context: ContextId, range: Range<usize>) -> Vec<u8> {
        self.held(context).body[range].into()
    }

    fn replace_request_start(&mut self, context: ContextId, length: usize, with: &[u8]) {
        self.held(context).body.splice(..length, with.iter().copied());
    }

    fn resume(&mut self, context: ContextId) {
        self.held(context).held = false;
    }

    fn refuse(&mut self, context: ContextId, reply: &Reply) {
        self.resume(context);
        self.exchange(context).refused = Some(reply.status);
    }

    fn status(&mut self, context: ContextId) -> u16 {
        self.exchange(context).status
    }

    fn set_response_header(&mut self, _: ContextId, _: &str, _: Option<&str>) {}

    fn response_chunk(&mut self, context: ContextId, range: Range<usize>) -> Vec<u8> {
        self.exchange(context).chunk[range].into()
    }

    fn replace_response_chunk(&mut self, context: ContextId, _: usize, with: &[u8]) {
        self.exchange(context).chunk = with.into();
    }

    fn upstream(&mut self, _: ContextId) -> Option<String> {
        None
    }

    fn response_flags(&mut self, _: ContextId) -> u64 {
        0
    }

    fn annotate(&mut self, _: ContextId, _: &str, _: &str) {}
}

//! A host that, like the real one, traps on any touch of a request that is not held.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use usher_wire::{Call, Refusal};

use crate::{Counter, Host, Level, Stream};

#[derive(Debug, Default)]
pub struct Envoy {
    pub now_us: u64,
    pub tick: Duration,
    pub log: Vec<String>,
    pub counted: Vec<Counter>,
    /// A call's token is its index.
    pub calls: Vec<(Call, Vec<u8>)>,
    pub refuses_calls: bool,
    /// Whether a line can be opened, the number of the one that is open, and the calls that were sent on any.
    pub has_lines: bool,
    pub line: Option<u32>,
    pub sent: Vec<Call>,
    pub requests: BTreeMap<Stream, Exchange>,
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
    pub fn exchange(&mut self, stream: Stream) -> &mut Exchange {
        self.requests.get_mut(&stream).unwrap()
    }

    fn held(&mut self, stream: Stream) -> &mut Exchange {
        Some(self.exchange(stream)).filter(|exchange| exchange.held).expect("trap: the request is not held")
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

    fn add_vms(&mut self, _: u32) -> u32 {
        1
    }

    fn call(&mut self, _: &str, frame: &[u8], _: Duration) -> Option<u32> {
        let (call, body) = Call::decode(frame).ok().filter(|_| !self.refuses_calls)?;
        self.calls.push((call, body.into()));
        Some(self.calls.len() as u32 - 1)
    }

    fn open_line(&mut self, _: &str) -> Option<u32> {
        assert_eq!(self.line, None, "a line is leaked");
        self.line = self.has_lines.then_some(self.calls.len() as u32);
        self.line
    }

    fn send(&mut self, line: u32, frame: &[u8]) -> bool {
        assert_eq!(self.line, Some(line), "the stream is gone");
        self.sent.push(Call::decode(frame).unwrap().0);
        true
    }

    fn close_line(&mut self, line: u32) {
        self.line.take_if(|open| *open == line);
    }

    fn request_header(&mut self, stream: Stream, name: &str) -> Option<String> {
        self.held(stream).headers.get(name).cloned()
    }

    fn set_request_header(&mut self, stream: Stream, name: &str, value: Option<&str>) {
        let headers = &mut self.held(stream).headers;
        headers.remove(name);
        headers.extend(value.map(|value| (name.into(), value.into())));
    }

    fn request_body(&mut self, stream: Stream, length: usize) -> Vec<u8> {
        self.held(stream).body[..length].into()
    }

    fn replace_request_start(&mut self, stream: Stream, length: usize, with: &[u8]) {
        self.held(stream).body.splice(..length, with.iter().copied());
    }

    fn resume(&mut self, stream: Stream) {
        self.held(stream).held = false;
    }

    fn refuse(&mut self, stream: Stream, refusal: &Refusal) {
        self.resume(stream);
        self.exchange(stream).refused = Some(refusal.status);
    }

    fn status(&mut self, stream: Stream) -> u16 {
        self.exchange(stream).status
    }

    fn set_reply_header(&mut self, _: Stream, _: &str, _: Option<&str>) {}

    fn reply_chunk(&mut self, stream: Stream, range: Range<usize>) -> Vec<u8> {
        self.exchange(stream).chunk[range].into()
    }

    fn replace_reply_chunk(&mut self, stream: Stream, _: usize, with: &[u8]) {
        self.exchange(stream).chunk = with.into();
    }

    fn upstream(&mut self, _: Stream) -> Option<String> {
        None
    }

    fn response_flags(&mut self, _: Stream) -> u64 {
        0
    }

    fn annotate(&mut self, _: Stream, _: &str, _: &str) {}
}

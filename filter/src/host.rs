//! What the filter needs from Envoy.

use std::{ops::Range, time::Duration};

use usher_api::Reply;

/// Envoy's number for one request.
pub type ContextId = u32;

/// What Envoy should do with the part of a request or a response that it has just shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    Hold,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Info,
    Warn,
}

/// Kept in Envoy's stats, since the sidecar may be the thing that is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    FailOpen,
    FailClosed,
    Uninspected,
    InvalidKey,
}

/// Shared by the VMs of one loading of the filter, on all workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sum {
    Vms,
    BodyBytes,
}

/// Envoy takes a request's headers and body away once they have gone on, and asking for them then is a trap. So the
/// methods on them may be called only while the request is held, and those on a response only from its own callbacks or
/// after its last chunk was held.
pub trait Host {
    /// Microseconds on the wall clock, which may step.
    fn now_us(&self) -> u64;
    fn tick_every(&mut self, period: Duration);
    fn log(&mut self, level: Level, message: &str);
    fn count(&mut self, counter: Counter);

    /// Adds to a sum, which wraps around, and returns it.
    fn add_to(&mut self, sum: Sum, more: u64) -> u64;

    /// Posts a frame to the sidecar. The answer is given to the worker under the returned token, unless the call was
    /// made from the callback of a request that ends first.
    fn call(&mut self, cluster: &str, frame: &[u8], timeout: Duration) -> Option<u32>;

    /// Makes a call with these headers. Its response is given to the worker in the same way.
    fn call_with(
        &mut self,
        _cluster: &str,
        _headers: &[(String, String)],
        _body: &[u8],
        _timeout: Duration,
    ) -> Option<u32> {
        None
    }
    /// The status of the response that the worker is being given, or 0 if there was none.
    fn call_status(&mut self) -> u16 {
        0
    }

    /// Opens a stream to the sidecar, whose messages and end are given to the worker.
    fn open_stream(&mut self, cluster: &str) -> Option<u32>;
    fn send(&mut self, stream: u32, frame: &[u8]) -> bool;
    fn close_stream(&mut self, stream: u32);

    fn request_headers(&mut self, context: ContextId) -> Vec<(String, Vec<u8>)>;
    fn request_header(&mut self, context: ContextId, name: &str) -> Option<String>;
    fn set_request_header(&mut self, context: ContextId, name: &str, value: Option<&str>);
    fn request_body(&mut self, context: ContextId, range: Range<usize>) -> Vec<u8>;
    /// Replaces the first `length` bytes of the body. Envoy cannot replace a range in the middle.
    fn replace_request_start(&mut self, context: ContextId, length: usize, with: &[u8]);
    fn resume(&mut self, context: ContextId);
    fn refuse(&mut self, context: ContextId, reply: &Reply);

    fn status(&mut self, context: ContextId) -> u16;
    fn response_header(&mut self, _context: ContextId, _name: &str) -> Option<String> {
        None
    }
    fn set_response_header(&mut self, context: ContextId, name: &str, value: Option<&str>);
    fn response_chunk(&mut self, context: ContextId, range: Range<usize>) -> Vec<u8>;
    fn replace_response_chunk(&mut self, context: ContextId, length: usize, with: &[u8]);

    /// Lets go what is held of a response.
    fn resume_response(&mut self, _context: ContextId) {}
    /// Breaks off a response, and with it the request to the endpoint.
    fn cut_response(&mut self, _context: ContextId) {}

    /// The endpoint that Envoy has sent the request to, once it has.
    fn upstream(&mut self, context: ContextId) -> Option<String>;
    fn response_flags(&mut self, context: ContextId) -> u64;
    /// Stores a value for the access log.
    fn annotate(&mut self, context: ContextId, key: &str, value: &str);
}

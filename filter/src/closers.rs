//! llama.cpp closes its connection after each stream without saying so. Envoy may by then have sent the next request on
//! that connection, which then gets 503. Asked to close, the server says that it will, and Envoy does not reuse it.

use std::collections::BTreeSet;

use crate::{ContextId, Host};

const SERVER: &str = "llama.cpp";
/// Pods come and go, so past this many the list starts afresh.
const MAX_ENDPOINTS: usize = 1024;

/// The endpoints whose connections must not be reused.
#[derive(Debug, Default)]
pub struct SilentClosers(BTreeSet<String>);

impl SilentClosers {
    /// Call this with the headers of a response from `endpoint`.
    pub fn learn(&mut self, host: &mut impl Host, context: ContextId, endpoint: &str) {
        if !self.0.contains(endpoint) && host.response_header(context, "server").as_deref() == Some(SERVER) {
            if self.0.len() == MAX_ENDPOINTS {
                self.0.clear();
            }
            self.0.insert(endpoint.into());
        }
    }

    /// Call this as a request leaves for `endpoint`, or for any.
    pub fn ask_to_close(&self, host: &mut impl Host, context: ContextId, endpoint: Option<&str>) {
        let may_close = endpoint.map_or(!self.0.is_empty(), |endpoint| self.0.contains(endpoint));
        // An upgrade needs its own value.
        if may_close && host.request_header(context, "upgrade").is_none() {
            host.set_request_header(context, "connection", Some("close"));
        }
    }
}

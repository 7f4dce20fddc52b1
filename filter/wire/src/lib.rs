//! The messages between the filter and the sidecar.
//!
//! # The exchange
//!
//! The filter sends a [`Call`] and gets an [`Answer`] with the same `seq`. A call is an HTTP POST to the sidecar's Unix
//! socket, or a message on a stream that the VM keeps open (see [`STREAM_METHOD`]). Calls travel on several
//! connections, so they may be lost, repeated or reordered. Nothing in one depends on an earlier one having arrived.
//!
//! The filter promises:
//!
//! - `vm` names one VM for good, `seq` rises with each of its calls, and a request's `id` is never used again.
//! - A [`Report`] holds all that is known of its request, so the one with the highest `seq` is the truth.
//! - A [`Heartbeat`] comes every [`HEARTBEAT_PERIOD`] and lists every live request. The sidecar ends a request that two
//!   heartbeats in a row leave out, and all the requests of a VM that misses four.
//! - A request's final report is repeated until a call that carried it is answered.
//! - While a request waits, one [`CallKind::Poll`] is open.
//!
//! The sidecar promises:
//!
//! - An [`Ask`] gets a [`Verdict`] in its answer. After [`Verdict::Wait`], the real verdict is in the answer to every
//!   poll until the filter says that it has it.
//! - A waiting request that the sidecar does not know, as after a restart, gets [`Verdict::Unknown`].
//! - A final report counts once, however often it comes.
//! - [`Settings`] that differ from the caller's come with the answer to the next heartbeat, or sooner.
//! - A call that cannot be read gets an empty answer, which shows the sidecar's [`VERSION`].
//!
//! If a call fails, the filter lets the request go on without a verdict, and reports that.
//!
//! # The bytes
//!
//! A frame is the client's body if any, the message in [postcard](https://postcard.jamesmunns.com/wire-format), the
//! message's length in four little-endian bytes, `f5`, and the version. This is an ask with the body `{}`:
//!
//! ```
//! # use usher_api::Head;
//! # use usher_wire::*;
//! let head = Head { method: "POST".into(), path: "/p".into(), ..Head::default() };
//! let ask = CallKind::Ask(Ask { id: 7, head, body_bytes: 2, ..Ask::default() });
//! let frame = Call { vm: 300, seq: 5, settings_version: 0, reports: vec![], kind: ask }.encode(b"{}".to_vec());
//! assert_eq!(frame, [
//!     b'{', b'}',                      // the body
//!     0xac, 0x02, 5, 0, 0,             // vm, seq, the version of the settings, no reports
//!     1, 7,                            // an ask, and its id
//!     4, b'P', b'O', b'S', b'T',       // the method
//!     2, b'/', b'p', 0, 0, 0,          // the path, no model in the query, no request id, no headers
//!     0, 0, 2, 0, 0, 0,                // no keys, the size of the body, no omissions, no annotations
//!     24, 0, 0, 0, 0xf5, 6,            // the length of the message, the magic byte, the version
//! ]);
//! ```
//!
//! An answer has the filter's [`Settings`] in the place of the body. postcard writes no field names, so any change to a
//! message needs a new version. `tests/golden.rs` has a hash of every message, and fails until the version is raised.

mod answer;
mod call;
mod frame;
mod limits;

pub use answer::{Annotations, Answer, Pair, Route, Settings, Verdict};
pub use call::{Ask, Call, CallKind, Heartbeat, Phase, Report, Unpicked};
pub use frame::{EncodedSettings, FrameError, VERSION};
pub use limits::*;

/// The request header that lists the endpoints to try, in order.
pub const DESTINATION_HEADER: &str = "x-gateway-destination-endpoint";

/// How many times Envoy tries to reach an endpoint for one request.
pub const ATTEMPTS: usize = 4;

/// The end of the path on which a VM keeps a stream open, for small asks and reports. Each message has gRPC's prefix of
/// five bytes, and only asks and final reports are answered.
pub const STREAM_METHOD: &str = "stream";

/// How often each filter VM sends a [`Heartbeat`].
pub const HEARTBEAT_PERIOD: std::time::Duration = std::time::Duration::from_secs(1);

/// How long the sidecar holds a [`CallKind::Poll`] that it has no verdict for.
pub const POLL_PERIOD: std::time::Duration = std::time::Duration::from_millis(250);

/// The value of [`DESTINATION_HEADER`]. Past the end of the list Envoy would retry on any endpoint, even one that lacks
/// the model, so a short list is repeated until it covers every attempt.
pub fn destinations(ranked: impl Iterator<Item = impl std::fmt::Display> + Clone) -> String {
    use std::fmt::Write as _;
    let mut list = String::with_capacity(ATTEMPTS * 22);
    for endpoint in ranked.cycle().take(ATTEMPTS) {
        let comma = if list.is_empty() { "" } else { "," };
        // Writing to a string cannot fail.
        let _ = write!(list, "{comma}{endpoint}");
    }
    list
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_destination_list_covers_every_attempt() {
        assert_eq!(destinations(["a"].iter()), "a,a,a,a");
        assert_eq!(destinations(["a", "b", "c"].iter()), "a,b,c,a");
        assert_eq!(destinations(["a", "b", "c", "d", "e"].iter()), "a,b,c,d");
        assert_eq!(destinations([""; 0].iter()), "");
    }
}

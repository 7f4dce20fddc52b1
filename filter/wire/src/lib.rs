//! The messages between the filter and the sidecar.
//!
//! There is one exchange: the filter sends a [`Call`] and gets an [`Answer`]. Calls travel on several connections, so
//! they may be lost, repeated or reordered. Nothing in them depends on an earlier call having arrived.

mod answer;
mod call;
mod frame;
mod response;

pub use answer::{Annotations, Answer, Edit, FilterSettings, Refusal, Route, Verdict};
pub use call::{Ask, Call, CallKind, End, Fallback, Head, Heartbeat, Phase, Report};
pub use frame::{FrameError, VERSION};
pub use response::{Tail, Usage};

// The names that these items had in release 0.1.
#[doc(hidden)]
pub use self::{
    Annotations as Note, CallKind as Errand, FilterSettings as Directions, MAX_STREAM_FRAME_BYTES as MAX_LINE_BYTES,
    STREAM_METHOD as LINE_METHOD,
};

/// The request header that lists the endpoints to try, in order.
pub const DESTINATION_HEADER: &str = "x-gateway-destination-endpoint";

/// How many times Envoy tries to reach an endpoint for one request.
pub const ATTEMPTS: usize = 4;

/// The largest body that a call may carry.
pub const MAX_BODY_BYTES: u64 = 64 << 20;

/// The end of the path on which a VM keeps a stream open, for small asks and reports. Each message has gRPC's prefix of
/// five bytes, and only asks are answered.
pub const STREAM_METHOD: &str = "line";

/// The largest frame on that stream.
pub const MAX_STREAM_FRAME_BYTES: usize = 128 << 10;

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

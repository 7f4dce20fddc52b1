//! A stream to the sidecar that stays open. To Envoy an HTTP call costs as much as the client's own request, and a
//! message on an open stream a fraction of that. Whatever the stream cannot take goes as a call, so it may break at any
//! time.

use usher_wire::MAX_STREAM_FRAME_BYTES;

use crate::Host;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stream {
    #[default]
    Closed,
    Open(u32),
    /// Of no more use, but Envoy keeps a record of it until it is closed. That must wait until the stream's own
    /// callbacks are over: Envoy would go on using what it had freed.
    Broken(u32),
}

impl Stream {
    /// Must be called from the VM's own context: the messages of a stream that a request opened end with that request.
    pub fn open(&mut self, host: &mut impl Host, cluster: &str) {
        if let Self::Broken(old) = *self {
            host.close_stream(old);
            *self = Self::Closed;
        }
        if *self == Self::Closed {
            *self = host.open_stream(cluster).map_or(Self::Closed, Self::Open);
        }
    }

    /// Says whether the stream took the frame. A large frame would delay the small ones behind it.
    pub fn send(self, host: &mut impl Host, frame: &[u8]) -> bool {
        matches!(self, Self::Open(stream) if frame.len() <= MAX_STREAM_FRAME_BYTES && host.send(stream, frame))
    }

    /// Gives the stream up, with whatever Envoy still holds for it.
    pub fn close(&mut self, host: &mut impl Host) {
        if let Self::Open(stream) = *self {
            host.close_stream(stream);
            *self = Self::Closed;
        }
    }
}

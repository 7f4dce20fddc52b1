//! Bytes that keep their share of a limit on memory for as long as they live.

use bytes::Bytes;
use tokio::sync::OwnedSemaphorePermit;

/// An owner for [`Bytes::from_owner`].
#[derive(Debug)]
pub struct Counted {
    bytes: Bytes,
    _share: OwnedSemaphorePermit,
}

impl Counted {
    pub fn new(bytes: Bytes, share: OwnedSemaphorePermit) -> Self {
        Self { bytes, _share: share }
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

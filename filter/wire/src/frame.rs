//! The encoding of both messages: `payload, message, length of message (4 bytes), MAGIC, VERSION`.
//!
//! The payload of a call is the client's body. It comes first so that the filter can append to the buffer that Envoy gave it,
//! without copying the body again. The last two bytes keep their place in every version.

use std::fmt;

use postcard::ser_flavors::Size;
use serde::{Serialize, de::DeserializeOwned};
use xxhash_rust::xxh3::xxh3_64;

use crate::{Answer, Call, Settings};

/// Changes with any change to the messages.
pub const VERSION: u8 = 6;

/// Never a byte of UTF-8, so an error page cannot pass for a frame.
const MAGIC: u8 = 0xf5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("the other side speaks wire version {0} and this one {VERSION}; run `usher init` and restart Envoy")]
    Version(u8),
    #[error("not a message of usher's")]
    Malformed,
}

/// [`Settings`] that are encoded once, for every answer that will carry them.
#[derive(Clone, PartialEq, Eq)]
pub struct EncodedSettings {
    version: u64,
    needs_key: bool,
    bytes: Vec<u8>,
}

impl EncodedSettings {
    pub fn new(settings: &Settings) -> Self {
        let bytes = encode(settings, Vec::new());
        Self { version: xxh3_64(&bytes), needs_key: settings.rules.classifier.needs_key, bytes }
    }

    /// A hash of the settings.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn needs_key(&self) -> bool {
        self.needs_key
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// Without the bytes, which hold a secret.
impl fmt::Debug for EncodedSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EncodedSettings").field("version", &self.version).finish_non_exhaustive()
    }
}

impl Settings {
    /// The version of the settings in these [bytes](EncodedSettings::as_bytes), and the settings.
    pub fn decode(bytes: &[u8]) -> Result<(u64, Self), FrameError> {
        decode(bytes).map(|(settings, _)| (xxh3_64(bytes), settings))
    }
}

impl Call {
    pub fn encode(&self, body: Vec<u8>) -> Vec<u8> {
        encode(self, body)
    }

    /// The call, and the client's body.
    pub fn decode(frame: &[u8]) -> Result<(Self, &[u8]), FrameError> {
        decode(frame)
    }
}

impl Answer {
    pub fn encode(&self, settings: Option<&EncodedSettings>) -> Vec<u8> {
        encode(self, settings.map(|settings| settings.bytes.clone()).unwrap_or_default())
    }

    /// The answer, and the bytes of any settings.
    pub fn decode(frame: &[u8]) -> Result<(Self, &[u8]), FrameError> {
        decode(frame)
    }
}

fn encode(message: &impl Serialize, mut frame: Vec<u8>) -> Vec<u8> {
    // These types always serialise; if one did not, the peer would find the frame malformed.
    let length = postcard::serialize_with_flavor(message, Size::default()).unwrap_or_default();
    // Before anything else is allocated, so that a large body can grow where it lies.
    frame.reserve_exact(length + 6);
    frame = postcard::to_extend(message, frame).unwrap_or_default();
    frame.extend_from_slice(&(length as u32).to_le_bytes());
    frame.extend_from_slice(&[MAGIC, VERSION]);
    frame
}

fn decode<T: DeserializeOwned>(frame: &[u8]) -> Result<(T, &[u8]), FrameError> {
    let rest = match frame {
        [rest @ .., MAGIC, VERSION] => rest,
        [.., MAGIC, other] => return Err(FrameError::Version(*other)),
        _ => return Err(FrameError::Malformed),
    };
    let parts = rest.split_last_chunk().and_then(|(rest, length)| {
        let (payload, message) = rest.split_at(rest.len().checked_sub(u32::from_le_bytes(*length) as usize)?);
        Some((postcard::from_bytes(message).ok()?, payload))
    });
    parts.ok_or(FrameError::Malformed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Ask, CallKind, Report};

    fn call() -> Call {
        let reports = vec![Report { id: 7, endpoint: Some("[::1]:80".into()), ..Report::default() }];
        Call { vm: u64::MAX, seq: 3, settings_version: 0, reports, kind: CallKind::Ask(Ask::default()) }
    }

    #[test]
    fn another_version_is_told_from_an_error_page() {
        let mut frame = Answer::default().encode(None);
        *frame.last_mut().unwrap() = VERSION + 1;
        assert_eq!(Answer::decode(&frame), Err(FrameError::Version(VERSION + 1)));
        assert_eq!(Answer::decode(b"upstream request timeout"), Err(FrameError::Malformed));
    }

    #[test]
    fn a_frame_without_its_start_is_malformed() {
        let frame = call().encode(Vec::new());
        for cut in 1..=frame.len() {
            assert_eq!(Call::decode(&frame[cut..]), Err(FrameError::Malformed));
        }
    }

    proptest! {
        #[test]
        fn any_body_travels_unchanged(body: Vec<u8>) {
            let frame = call().encode(body.clone());
            prop_assert_eq!(Call::decode(&frame), Ok((call(), &body[..])));
        }
    }
}

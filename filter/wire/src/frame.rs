//! The encoding of both messages: `payload, message, length of message (4 bytes), MAGIC, VERSION`.
//!
//! The payload is the client's body. It comes first so that the filter can append to the buffer that Envoy gave it,
//! without copying the body again. The last two bytes keep their place in every version.

use postcard::ser_flavors::Size;
use serde::{Serialize, de::DeserializeOwned};

use crate::{Answer, Call, Extras, FilterSettings, Finding, Steps, pairing::Standby};

/// Changes with any change to the messages.
pub const VERSION: u8 = 1;

/// Never a byte of UTF-8, so an error page cannot pass for a frame.
const MAGIC: u8 = 0xf5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("the other side speaks wire version {0} and this one {VERSION}; run `usher init` and restart Envoy")]
    Version(u8),
    #[error("not a message of usher's")]
    Malformed,
}

/// [`FilterSettings`] that are encoded once, for every answer that will carry them.
#[derive(Clone, Debug)]
pub struct EncodedSettings {
    version: u64,
    bytes: Vec<u8>,
    standby: Option<Standby>,
}

impl EncodedSettings {
    pub fn new(settings: &FilterSettings) -> Self {
        Self {
            version: settings.version,
            bytes: postcard::to_extend(settings, Vec::new()).unwrap_or_default(),
            standby: None,
        }
    }

    pub fn with_standby(self, standby: Option<Standby>) -> Self {
        Self { standby, ..self }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }
}

/// Parts of a frame for some of its requests, each with the request's id.
pub type ById<T> = Vec<(u64, T)>;

impl Call {
    pub fn encode(&self, body: Vec<u8>) -> Vec<u8> {
        encode(self, body)
    }

    pub fn encode_in_full(&self, findings: &[(u64, Finding)], body: Vec<u8>) -> Vec<u8> {
        if findings.is_empty() { encode(self, body) } else { encode(&(self, findings), body) }
    }

    /// The call, and the client's body.
    pub fn decode(frame: &[u8]) -> Result<(Self, &[u8]), FrameError> {
        Self::decode_in_full(frame).map(|(call, _, body)| (call, body))
    }

    pub fn decode_in_full(frame: &[u8]) -> Result<(Self, ById<Finding>, &[u8]), FrameError> {
        decode(frame)
    }
}

impl Answer {
    pub fn encode(&self) -> Vec<u8> {
        encode(self, Vec::new())
    }

    /// The frame that [`Self::encode`] would give if the answer held these settings.
    pub fn encode_with(&self, settings: Option<&EncodedSettings>) -> Vec<u8> {
        self.encode_in_full(settings, &[])
    }

    pub fn encode_in_full(&self, settings: Option<&EncodedSettings>, steps: &[(u64, Steps)]) -> Vec<u8> {
        let mut frame = match settings {
            // The settings are the last field, and `Some` is written as `true` is.
            Some(_) => postcard::to_stdvec(&(self.seq, &self.verdicts, true)),
            None => postcard::to_stdvec(self),
        }
        .unwrap_or_default();
        frame.extend_from_slice(settings.map_or(&[], EncodedSettings::as_bytes));
        let standby = settings.and_then(|settings| settings.standby.as_ref());
        if !steps.is_empty() || standby.is_some() {
            frame = postcard::to_extend(&(steps, standby), frame).unwrap_or_default();
        }
        let length = frame.len();
        seal(frame, length)
    }

    pub fn decode(frame: &[u8]) -> Result<Self, FrameError> {
        Self::decode_in_full(frame).map(|(answer, _)| answer)
    }

    pub fn decode_in_full(frame: &[u8]) -> Result<(Self, Extras), FrameError> {
        decode(frame).map(|(answer, extras, _)| (answer, extras))
    }
}

fn encode(message: &impl Serialize, mut frame: Vec<u8>) -> Vec<u8> {
    // These types always serialise; if one did not, the peer would find the frame malformed.
    let length = postcard::serialize_with_flavor(message, Size::default()).unwrap_or_default();
    // Before anything else is allocated, so that a large body can grow where it lies.
    frame.reserve_exact(length + 6);
    seal(postcard::to_extend(message, frame).unwrap_or_default(), length)
}

/// Ends a frame whose message has this `length`.
fn seal(mut frame: Vec<u8>, length: usize) -> Vec<u8> {
    frame.extend_from_slice(&(length as u32).to_le_bytes());
    frame.extend_from_slice(&[MAGIC, VERSION]);
    frame
}

fn decode<T: DeserializeOwned, E: DeserializeOwned + Default>(frame: &[u8]) -> Result<(T, E, &[u8]), FrameError> {
    let rest = match frame {
        [rest @ .., MAGIC, VERSION] => rest,
        [.., MAGIC, other] => return Err(FrameError::Version(*other)),
        _ => return Err(FrameError::Malformed),
    };
    let parts = rest.split_last_chunk().and_then(|(rest, length)| {
        let (payload, message) = rest.split_at(rest.len().checked_sub(u32::from_le_bytes(*length) as usize)?);
        let (message, extras) = postcard::take_from_bytes(message).ok()?;
        Some((message, postcard::from_bytes(extras).unwrap_or_default(), payload))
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
        Call { vm: u64::MAX, seq: 3, directions: 0, reports, errand: CallKind::Ask(Ask::default()) }
    }

    #[test]
    fn another_version_is_told_from_an_error_page() {
        let mut frame = Answer::default().encode();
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

    #[test]
    fn extras_are_read_by_those_who_know_them_and_ignored_by_others() {
        let findings = vec![(7, Finding::ResponseId("resp_1".into()))];
        let frame = call().encode_in_full(&findings, b"{}".into());
        assert_eq!(Call::decode_in_full(&frame), Ok((call(), findings, &b"{}"[..])));
        assert_eq!(postcard::from_bytes(&frame[2..frame.len() - 6]), Ok(call()));

        let steps = vec![(7, Steps { reports_id: true, ..Steps::default() })];
        let frame = Answer::default().encode_in_full(Some(&EncodedSettings::new(&FilterSettings::default())), &steps);
        assert_eq!(Answer::decode_in_full(&frame).map(|(_, extras)| extras.steps), Ok(steps));
    }

    proptest! {
        #[test]
        fn any_body_travels_unchanged(body: Vec<u8>) {
            let frame = call().encode(body.clone());
            prop_assert_eq!(Call::decode(&frame), Ok((call(), &body[..])));
        }
    }
}

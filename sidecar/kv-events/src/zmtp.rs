//! As much of ZMTP 3.0, ZeroMQ's protocol, as a subscriber and a replay need.
//!
//! The `zeromq` crate reserves whatever length a peer announces, has no keepalive, and hides its reconnections, after which
//! events must be replayed. The others need libzmq, or change by the week.

use crate::error::Error;

/// A prefill of a million tokens makes a batch of a few megabytes.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;
pub const GREETING_BYTES: usize = 64;
const MAX_FRAMES: usize = 8;

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

/// What a socket of this type, such as `SUB`, sends first: its greeting, and then that it is ready.
pub fn opening(socket_type: &str) -> Vec<u8> {
    let mut out = b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL".to_vec();
    out.resize(GREETING_BYTES, 0);
    let ready = [b"\x05READY\x0bSocket-Type", &(socket_type.len() as u32).to_be_bytes()[..], socket_type.as_bytes()];
    frame(COMMAND, &ready.concat(), &mut out);
    out
}

pub fn check_greeting(greeting: &[u8; GREETING_BYTES]) -> Result<(), Error> {
    let is_known =
        greeting[0] == 0xff && greeting[9] == 0x7f && greeting[10] >= 3 && greeting[12..].starts_with(b"NULL\0");
    is_known.then_some(()).ok_or(Error::NotZmtp)
}

pub fn message(frames: &[&[u8]]) -> Vec<u8> {
    let mut out = Vec::new();
    for (body, left) in frames.iter().zip((0..frames.len()).rev()) {
        frame(if left > 0 { MORE } else { 0 }, body, &mut out);
    }
    out
}

/// To every topic.
pub fn subscription() -> Vec<u8> {
    message(&[&[1]])
}

fn frame(flags: u8, body: &[u8], out: &mut Vec<u8>) {
    match u8::try_from(body.len()) {
        Ok(length) => out.extend([flags, length]),
        Err(_) => out.extend([flags | LONG].into_iter().chain((body.len() as u64).to_be_bytes())),
    }
    out.extend_from_slice(body);
}

/// A message at the start of some bytes.
#[derive(Debug, PartialEq, Eq)]
pub struct Message<'a> {
    /// None for a command, such as the peer's word that it is ready.
    pub frames: Vec<&'a [u8]>,
    pub bytes: usize,
}

/// `None` until the whole of the first message is there.
pub fn parse(bytes: &[u8]) -> Result<Option<Message<'_>>, Error> {
    let mut frames = Vec::new();
    let mut rest = bytes;
    loop {
        let Some(&flags) = rest.split_off_first() else { return Ok(None) };
        let Some(length) = rest.split_off(..if flags & LONG == 0 { 1 } else { 8 }) else { return Ok(None) };
        let length = length.iter().fold(0, |length, &byte| length << 8 | u64::from(byte));
        if length.saturating_add((bytes.len() - rest.len()) as u64) > MAX_MESSAGE_BYTES as u64
            || frames.len() == MAX_FRAMES
        {
            return Err(Error::TooLarge);
        }
        let Some(body) = rest.split_off(..length as usize) else { return Ok(None) };
        frames.extend((flags & COMMAND == 0).then_some(body));
        if flags & MORE == 0 || flags & COMMAND != 0 {
            return Ok(Some(Message { frames, bytes: bytes.len() - rest.len() }));
        }
    }
}

impl<'a> Message<'a> {
    /// The number and the payload, which are the last two frames of a published batch and of a replayed one.
    pub fn batch(&self) -> Option<(u64, &'a [u8])> {
        let [.., number, payload] = self.frames[..] else { return None };
        Some((u64::from_be_bytes(number.try_into().ok()?), payload))
    }
}

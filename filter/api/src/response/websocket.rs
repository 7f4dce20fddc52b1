//! Reads the frames that a server sends on a WebSocket, for the counts in its messages and for its close.

use super::{document::Document, usage::Usage};

const IS_FINAL: u8 = 0x80;
const IS_CONTROL: u8 = 0x08;
const CLOSE: u8 = 0x88;

#[derive(Clone, Debug, Default)]
pub(super) struct WebSocket {
    /// The header of the frame that is being read, and how much of its payload is still to come.
    header: Vec<u8>,
    left: u64,
    message: Document,
    /// The sum over all messages.
    pub usage: Usage,
    pub is_closed: bool,
}

impl WebSocket {
    pub fn push(&mut self, mut chunk: &[u8]) {
        while let Some((&byte, rest)) = chunk.split_first() {
            if self.left == 0 {
                self.header.push(byte);
                chunk = rest;
                let Some(length) = payload_length(&self.header) else { continue };
                self.left = length;
            } else {
                let (payload, rest) = chunk.split_at(chunk.len().min(self.left.try_into().unwrap_or(usize::MAX)));
                if self.flags() & IS_CONTROL == 0 {
                    self.message.read(payload);
                }
                self.left -= payload.len() as u64;
                chunk = rest;
            }
            if self.left == 0 {
                self.end_frame();
            }
        }
    }

    fn flags(&self) -> u8 {
        self.header.first().copied().unwrap_or(0)
    }

    fn end_frame(&mut self) {
        self.is_closed |= self.flags() == CLOSE;
        if self.flags() & (IS_FINAL | IS_CONTROL) == IS_FINAL {
            self.usage = self.usage.plus(self.message.finish().usage());
        }
        self.header.clear();
    }
}

/// `None` until the header is whole. A server's frames have no mask.
fn payload_length(header: &[u8]) -> Option<u64> {
    let [_, first, longer @ ..] = header else { return None };
    match first & 0x7f {
        126 => Some(u16::from_be_bytes(longer.try_into().ok()?).into()),
        127 => Some(u64::from_be_bytes(longer.try_into().ok()?)),
        length => Some(length.into()),
    }
}

//! The stream that a VM keeps open: gRPC's framing, on one HTTP/1.1 exchange that flows both ways at once.

use std::{convert::Infallible, future::poll_fn, mem, pin::Pin, sync::Arc, task::Poll, time::Instant};

use bytes::{Buf as _, BufMut as _, Bytes, BytesMut};
use futures::stream;
use http_body_util::{BodyExt as _, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use usher_wire::MAX_STREAM_FRAME_BYTES;

use super::frontend::Frontend;

/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;
/// The answers to a dozen calls or so.
const MAX_BATCH_BYTES: usize = 2048;

/// The answers to the calls in `body`. They end when `body` ends or makes no sense.
pub fn serve(frontend: Arc<Frontend>, body: Incoming) -> impl Body<Data = Bytes, Error = Infallible> {
    StreamBody::new(stream::unfold(
        (frontend, body, Messages::default()),
        async |(frontend, mut body, mut messages)| {
            let mut answers = Vec::new();
            // Calls that came together are answered with one write.
            while answers.len() < MAX_BATCH_BYTES {
                let frame = if answers.is_empty() {
                    body.frame().await?
                } else {
                    let Some(frame) = frame_at_hand(&mut body).await else { break };
                    frame
                };
                let mut piece = frame.ok()?.into_data().ok()?;
                while let Some(message) = messages.next(&mut piece).ok()? {
                    let outgoing = frontend.answer(message, Instant::now).await;
                    if !outgoing.is_unwanted {
                        let frame = outgoing.encode().await;
                        answers.put_u8(0);
                        answers.put_u32(frame.len() as u32);
                        answers.extend(frame);
                    }
                }
            }
            Some((Ok(Frame::data(answers.into())), (frontend, body, messages)))
        },
    ))
}

/// The next frame, if it has been received. hyper decodes one each time that its task runs.
async fn frame_at_hand(body: &mut Incoming) -> Option<hyper::Result<Frame<Bytes>>> {
    let mut has_yielded = false;
    poll_fn(|context| match Pin::new(&mut *body).poll_frame(context) {
        Poll::Pending if mem::replace(&mut has_yielded, true) => Poll::Ready(None),
        Poll::Pending => {
            context.waker().wake_by_ref();
            Poll::Pending
        }
        ready => ready,
    })
    .await
}

/// Cuts the pieces of a body into messages. One that lies within a piece is not copied.
#[derive(Debug, Default)]
struct Messages {
    partial: BytesMut,
}

#[derive(Debug, PartialEq)]
struct TooLarge;

impl Messages {
    /// Takes bytes from `piece`, until a message is whole or none are left.
    fn next(&mut self, piece: &mut Bytes) -> Result<Option<Bytes>, TooLarge> {
        loop {
            let size = size(if self.partial.is_empty() { piece } else { &self.partial })?;
            let mut whole = match size {
                Some(size) if self.partial.is_empty() && piece.len() >= size => piece.split_to(size),
                Some(size) if self.partial.len() == size => self.partial.split().freeze(),
                _ if piece.is_empty() => return Ok(None),
                _ => {
                    let missing = size.unwrap_or(PREFIX_BYTES) - self.partial.len();
                    self.partial.reserve(missing);
                    self.partial.extend_from_slice(&piece.split_to(missing.min(piece.len())));
                    continue;
                }
            };
            whole.advance(PREFIX_BYTES);
            return Ok(Some(whole));
        }
    }
}

/// The size of the message that begins with these bytes, prefix included, if they are enough to tell.
fn size(start: &[u8]) -> Result<Option<usize>, TooLarge> {
    match start.first_chunk::<PREFIX_BYTES>().map(|[_, length @ ..]| u32::from_be_bytes(*length) as usize) {
        Some(length) if length > MAX_STREAM_FRAME_BYTES => Err(TooLarge),
        length => Ok(length.map(|length| PREFIX_BYTES + length)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_are_whole_however_the_stream_is_cut() {
        let stream = b"\0\0\0\0\x03one\0\0\0\0\0\0\0\0\0\x05three";
        for cut in 1..=stream.len() {
            let (mut messages, mut found) = (Messages::default(), Vec::new());
            for mut piece in stream.chunks(cut).map(Bytes::from_static) {
                found.extend(std::iter::from_fn(|| messages.next(&mut piece).unwrap()));
            }
            assert_eq!(found, ["one", "", "three"], "pieces of {cut}");
        }
    }

    #[test]
    fn a_length_past_the_limit_reserves_nothing() {
        assert_eq!(Messages::default().next(&mut Bytes::from_static(b"\0\xff\xff\xff\xff")), Err(TooLarge));
    }
}

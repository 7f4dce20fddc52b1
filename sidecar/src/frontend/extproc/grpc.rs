//! One gRPC stream of ext_proc messages.
//!
//! tonic's decoder takes in any number of large messages at once, and keeps a buffer as large as the largest for the
//! life of each stream. Here a message may be a whole upload and a stream lasts as long as its response, so this frames
//! them.

use std::{convert::Infallible, sync::Arc};

use bytes::{Buf as _, BufMut as _, Bytes};
use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, ProcessingResponse};
use futures::StreamExt as _;
use http::{HeaderMap, HeaderValue, header::CONTENT_TYPE};
use http_body_util::{BodyExt as _, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use prost::Message as _;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

/// A flag for compression, and the length.
const PREFIX_BYTES: usize = 5;
const MAX_MESSAGE_BYTES: usize = usher_wire::MAX_BODY_BYTES as usize;
const SMALL_MESSAGE_BYTES: usize = 128 << 10;

pub type Response = http::Response<tonic::body::Body>;

/// Why a stream cannot go on.
#[derive(Debug)]
pub enum Stop {
    /// The gateway has closed the stream, which is how every request ends.
    Closed,
    /// The gateway has sent something that cannot be answered.
    Garbled(Status),
}

/// Large messages take turns within [`MAX_MESSAGE_BYTES`] of memory. A gateway has all of a message before it sends
/// any, so a slow client cannot keep a turn.
#[derive(Clone, Debug)]
pub struct Turns(Arc<Semaphore>);

impl Default for Turns {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_MESSAGE_BYTES)))
    }
}

pub fn stream(body: Incoming, turns: Turns) -> (Inbox, Outbox, Response) {
    let (sender, receiver) = mpsc::channel(2);
    let frames = StreamBody::new(ReceiverStream::new(receiver).map(Ok::<_, Infallible>));
    let mut response = Response::new(tonic::body::Body::new(frames));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    (Inbox::new(body, turns), Outbox(sender), response)
}

#[derive(Debug)]
pub struct Inbox<B = Incoming> {
    body: B,
    unread: Bytes,
    /// The start of the next message, with its prefix.
    partial: Vec<u8>,
    turns: Turns,
    turn: Option<OwnedSemaphorePermit>,
}

impl<B: Body<Data = Bytes> + Unpin> Inbox<B> {
    fn new(body: B, turns: Turns) -> Self {
        Self { body, unread: Bytes::new(), partial: Vec::new(), turns, turn: None }
    }

    /// Loses nothing if it is cancelled.
    pub async fn next(&mut self) -> Result<ProcessingRequest, Stop> {
        self.fill(PREFIX_BYTES).await?;
        let mut prefix = self.partial.as_slice();
        let compressed = prefix.get_u8() != 0;
        let length = prefix.get_u32() as usize;
        if compressed {
            return Err(Stop::Garbled(Status::unimplemented("messages must not be compressed")));
        }
        if length > MAX_MESSAGE_BYTES {
            let cause = "a message is over 64 MiB: send large bodies in the FULL_DUPLEX_STREAMED mode";
            return Err(Stop::Garbled(Status::resource_exhausted(cause)));
        }
        if length > SMALL_MESSAGE_BYTES && self.turn.is_none() {
            self.turn = self.turns.0.clone().acquire_many_owned(length as u32).await.ok();
        }
        self.fill(PREFIX_BYTES + length).await?;
        self.turn = None;
        // As `Bytes`, a body is copied once and not twice.
        ProcessingRequest::decode(Bytes::from(std::mem::take(&mut self.partial)).slice(PREFIX_BYTES..))
            .map_err(|error| Stop::Garbled(Status::invalid_argument(error.to_string())))
    }

    async fn fill(&mut self, size: usize) -> Result<(), Stop> {
        self.partial.reserve_exact(size.saturating_sub(self.partial.len()));
        while self.partial.len() < size {
            if self.unread.is_empty() {
                let frame = self.body.frame().await.and_then(Result::ok);
                self.unread = frame.and_then(|frame| frame.into_data().ok()).ok_or(Stop::Closed)?;
            }
            self.partial.put((&mut self.unread).take(size - self.partial.len()));
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct Outbox(mpsc::Sender<Frame<Bytes>>);

impl Outbox {
    /// Waits while the gateway is not reading.
    pub async fn send(&self, message: ProcessingResponse) -> Result<(), Stop> {
        let room = self.0.reserve().await.map_err(|_| Stop::Closed)?;
        let length = message.encoded_len();
        let mut frame = Vec::with_capacity(PREFIX_BYTES + length);
        frame.put_u8(0);
        frame.put_u32(length as u32);
        // A vector has room for anything.
        let _ = message.encode(&mut frame);
        room.send(Frame::data(frame.into()));
        Ok(())
    }

    /// Waits for the gateway to reset the stream.
    pub async fn closed(&self) {
        self.0.closed().await;
    }

    pub async fn finish(self, status: Status) {
        let mut trailers = HeaderMap::new();
        if status.add_header(&mut trailers).is_ok() {
            let _ = self.0.send(Frame::trailers(trailers)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use envoy_types::pb::envoy::service::ext_proc::v3::{HttpBody, processing_request::Request};
    use futures::{FutureExt as _, stream};

    use super::*;

    fn message(size: usize) -> (ProcessingRequest, Vec<u8>) {
        let request = Some(Request::RequestBody(HttpBody { body: vec![7; size], ..HttpBody::default() }));
        let message = ProcessingRequest { request, ..ProcessingRequest::default() };
        let framed = [&[0][..], &(message.encoded_len() as u32).to_be_bytes(), &message.encode_to_vec()].concat();
        (message, framed)
    }

    /// A stream that stays open after `bytes`.
    fn inbox(bytes: &[u8], piece: usize, turns: &Turns) -> Inbox<impl Body<Data = Bytes> + Unpin + use<>> {
        let frames = bytes.chunks(piece).map(|piece| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(piece))));
        Inbox::new(StreamBody::new(stream::iter(frames.collect::<Vec<_>>()).chain(stream::pending())), turns.clone())
    }

    #[tokio::test]
    async fn messages_arrive_whole_however_they_are_cut_and_leave_no_buffer() {
        let (messages, framed): (Vec<_>, Vec<_>) = [0, 3, 200_000, 1].map(message).into_iter().unzip();
        for piece in [1, 4, 16_384, usize::MAX] {
            let mut inbox = inbox(&framed.concat(), piece, &Turns::default());
            for message in &messages {
                assert_eq!(&inbox.next().await.unwrap(), message);
                assert_eq!(inbox.partial.capacity(), 0);
            }
        }
    }

    #[test]
    fn a_large_message_waits_for_its_turn_and_a_small_one_does_not() {
        let turns = Turns::default();
        let mut hog = inbox(&[&[0][..], &(MAX_MESSAGE_BYTES as u32).to_be_bytes()].concat(), 5, &turns);
        let [mut large, mut small] = [200_000, 9].map(|size| inbox(&message(size).1, 999, &turns));
        assert!(hog.next().now_or_never().is_none() && large.next().now_or_never().is_none());
        assert!(small.next().now_or_never().is_some());
        drop(hog);
        assert_eq!(large.next().now_or_never().unwrap().unwrap(), message(200_000).0);
    }

    #[tokio::test]
    async fn what_cannot_be_read_is_refused_with_its_cause() {
        let cases: [(&[u8], _); 3] =
            [(&[1, 0, 0, 0, 0], "compressed"), (&[0, 255, 0, 0, 0], "64 MiB"), (&[0, 0, 0, 0, 1, 255], "decode")];
        for (bytes, cause) in cases {
            let stop = inbox(bytes, 9, &Turns::default()).next().await.unwrap_err();
            assert!(matches!(&stop, Stop::Garbled(status) if status.message().contains(cause)), "{stop:?}");
        }
    }
}

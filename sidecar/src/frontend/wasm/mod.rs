//! The front end for the wasm filter: HTTP on a Unix socket.

mod session;
mod sessions;
mod stream;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt as _,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use bytes::{Bytes, BytesMut};
use http::{Request, Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt as _, Full, combinators::UnsyncBoxBody};
use hyper::{
    body::{Body as _, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    net::UnixListener,
    sync::{OwnedSemaphorePermit, Semaphore},
};
use usher_wire::{Answer, Call, CallKind, MAX_BODY_BYTES, POLL_PERIOD, STREAM_METHOD};

use self::sessions::Sessions;
use crate::{
    base::{fault::Fault, listener},
    envoy::Dir,
    scheduler::Scheduler,
};

/// The largest body, and room for the reports that travel with it.
const MAX_CALL_BYTES: usize = MAX_BODY_BYTES as usize + (16 << 20);
/// Calls above this size take turns within [`MAX_CALL_BYTES`] of memory. Smaller ones never wait behind them.
const SMALL_CALL_BYTES: usize = 256 << 10;
const SWEEP_PERIOD: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Frontend {
    scheduler: Arc<Scheduler>,
    sessions: Mutex<Sessions>,
    memory: Arc<Semaphore>,
    garbled: Mutex<Fault>,
}

/// Takes over the socket from any sidecar that died. The caller has claimed `dir`.
pub fn bind(dir: &Dir) -> anyhow::Result<std::os::unix::net::UnixListener> {
    let bind = || {
        fs::remove_file(&dir.socket)
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        let socket = std::os::unix::net::UnixListener::bind(&dir.socket)?;
        // Envoy may be another user. Whoever may enter the folder may connect.
        fs::set_permissions(&dir.socket, Permissions::from_mode(0o666))?;
        socket.set_nonblocking(true).map(|()| socket)
    };
    bind().with_context(|| format!("cannot listen on {}", dir.socket.display()))
}

impl Frontend {
    pub fn new(scheduler: Arc<Scheduler>) -> Arc<Self> {
        let garbled = Mutex::new(Fault::new("reading the filter's calls", "filter"));
        Arc::new(Self { scheduler, sessions: Mutex::default(), memory: Semaphore::new(MAX_CALL_BYTES).into(), garbled })
    }

    pub async fn serve(self: Arc<Self>, socket: UnixListener) -> Infallible {
        let mut fault = Fault::new("accepting connections", "the filter's socket");
        loop {
            let (stream, _) = listener::accept(&mut fault, || socket.accept()).await;
            let frontend = self.clone();
            tokio::spawn(async move {
                let service = service_fn(|request| frontend.route(request));
                let mut http = http1::Builder::new();
                // Envoy closes the connection of a call that has timed out, and that is no news here.
                let _ = http.auto_date_header(false).serve_connection(TokioIo::new(stream), service).await;
            });
        }
    }

    /// Releases the requests of VMs that are gone, and has the filter loaded afresh when one of them traps.
    pub async fn watch_over(self: Arc<Self>, dir: Dir) -> Infallible {
        let mut fault = Fault::new("filter VM", dir.filter.display());
        loop {
            tokio::time::sleep(SWEEP_PERIOD).await;
            let casualty = self.sessions.lock().sweep(&mut self.scheduler.lock(), Instant::now());
            match casualty.map(|generation| dir.reload_filter(generation)) {
                None => fault.clear(),
                Some(Ok(true)) => fault.fail("it fell silent, so Envoy is loading the filter afresh"),
                Some(Ok(false)) => {}
                Some(Err(error)) => fault.fail(error),
            }
        }
    }

    /// An error closes the connection, which to the filter is a failed call like any other.
    async fn route(
        self: &Arc<Self>,
        request: Request<Incoming>,
    ) -> io::Result<Response<UnsyncBoxBody<Bytes, Infallible>>> {
        if request.uri().path().ends_with(STREAM_METHOD) {
            let answers = stream::serve(self.clone(), request.into_body()).boxed_unsync();
            return Response::builder()
                .header(CONTENT_TYPE, "application/grpc")
                .body(answers)
                .map_err(io::Error::other);
        }
        Ok(Response::new(Full::from(self.exchange(request.into_body()).await?.encode()).boxed_unsync()))
    }

    async fn exchange(&self, body: Incoming) -> io::Result<Answer> {
        let size = body.size_hint().exact().and_then(|size| usize::try_from(size).ok());
        let size = size.filter(|&size| size <= MAX_CALL_BYTES).ok_or(io::ErrorKind::InvalidInput)?;
        let turn =
            if size > SMALL_CALL_BYTES { self.memory.clone().acquire_many_owned(size as u32).await.ok() } else { None };
        let frame = read(body, size).await.map_err(io::Error::other)?;
        Ok(self.answer(Bytes::from_owner(Counted { frame, _turn: turn })).await)
    }

    /// Even an answer that says nothing carries this sidecar's version.
    async fn answer(&self, frame: Bytes) -> Answer {
        let Some((call, body)) = self.garbled.lock().observe(Call::decode(&frame)) else { return Answer::default() };
        let now = Instant::now();
        let mut answer = Answer { seq: call.seq, ..Answer::default() };
        let mailbox = {
            let (mut sessions, mut state) = (self.sessions.lock(), self.scheduler.lock());
            let session = sessions.of(call.vm, now);
            answer.verdicts = session.receive(&call, &mut state, now);
            answer.directions = Some(state.settings()).filter(|ours| ours.version != call.directions).cloned();
            session.mailbox.clone()
        };
        match call.errand {
            CallKind::Ask(ask) => {
                let body = frame.slice_ref(body);
                if let Some(arrival) = self.scheduler.read(ask.head, body, ask.body_bytes, ask.annotate).await {
                    let (now, mut sessions) = (Instant::now(), self.sessions.lock());
                    let verdict =
                        sessions.of(call.vm, now).ask(call.seq, ask.id, arrival, &mut self.scheduler.lock(), now);
                    answer.verdicts.push((ask.id, verdict));
                }
            }
            CallKind::Poll { .. } => answer.verdicts.extend(mailbox.collect(POLL_PERIOD).await),
            CallKind::Heartbeat(_) | CallKind::Report => {}
        }
        answer
    }
}

/// A frame keeps its share of the memory for as long as it lives, which on a helper thread may be longer than its call.
struct Counted {
    frame: Bytes,
    _turn: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.frame
    }
}

/// The whole body, which is not copied if it came in one piece.
async fn read(mut body: Incoming, size: usize) -> hyper::Result<Bytes> {
    let mut whole = BytesMut::new();
    while let Some(frame) = body.frame().await {
        let Ok(piece) = frame?.into_data() else { continue };
        if piece.len() == size {
            return Ok(piece);
        }
        whole.reserve(size - whole.len());
        whole.extend_from_slice(&piece);
    }
    Ok(whole.freeze())
}

//! The socket that filters call, and the HTTP on it.

use std::{
    convert::Infallible,
    fs::{self, Permissions},
    io,
    os::unix::fs::PermissionsExt as _,
    sync::Arc,
    time::Instant,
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
use tokio::{net::UnixListener, sync::Semaphore};
use usher_api::OVERFLOW_HEADER;
use usher_wire::{MAX_BODY_BYTES, STREAM_METHOD};

use super::{frontend::Frontend, stream};
use crate::{
    base::{counted::Counted, fault::Fault, listener},
    envoy::Dir,
};

/// The largest body, and room for the reports that travel with it.
const MAX_CALL_BYTES: usize = MAX_BODY_BYTES as usize + (16 << 20);
/// Calls above this size take turns within [`MAX_CALL_BYTES`] of memory. Smaller ones never wait behind them.
const SMALL_CALL_BYTES: usize = 256 << 10;

type Body = UnsyncBoxBody<Bytes, hyper::Error>;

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

pub async fn serve(frontend: Arc<Frontend>, socket: UnixListener) -> Infallible {
    let mut fault = Fault::new("accepting connections", "the filter's socket");
    let memory = Arc::new(Semaphore::new(MAX_CALL_BYTES));
    loop {
        let (stream, _) = listener::accept(&mut fault, || socket.accept()).await;
        let frontend = frontend.clone();
        let memory = memory.clone();
        tokio::spawn(async move {
            let service = service_fn(|request| route(&frontend, &memory, request));
            let mut http = http1::Builder::new();
            // Envoy closes the connection of a call that has timed out, and that is no news here.
            let _ = http.auto_date_header(false).serve_connection(TokioIo::new(stream), service).await;
        });
    }
}

/// An error closes the connection, which to the filter is a failed call like any other.
async fn route(
    frontend: &Arc<Frontend>,
    memory: &Arc<Semaphore>,
    request: Request<Incoming>,
) -> io::Result<Response<Body>> {
    if let Some(ticket) = request.headers().get(OVERFLOW_HEADER).cloned() {
        return overflow(frontend, ticket.to_str().unwrap_or_default(), request.into_body()).await;
    }
    if request.uri().path().ends_with(STREAM_METHOD) {
        let answers =
            stream::serve(frontend.clone(), request.into_body()).map_err(|never| match never {}).boxed_unsync();
        return Response::builder().header(CONTENT_TYPE, "application/grpc").body(answers).map_err(io::Error::other);
    }
    let size = request.size_hint().exact().and_then(|size| usize::try_from(size).ok());
    let size = size.filter(|&size| size <= MAX_CALL_BYTES).ok_or(io::ErrorKind::InvalidInput)?;
    let turn = if size > SMALL_CALL_BYTES { memory.clone().acquire_many_owned(size as u32).await.ok() } else { None };
    let frame = read(request.into_body(), size).await.map_err(io::Error::other)?;
    // On a helper thread the frame may live longer than its call.
    let frame = turn.into_iter().fold(frame, |frame, turn| Bytes::from_owner(Counted::new(frame, turn)));
    let answer = frontend.answer(frame, Instant::now).await;
    Ok(Response::new(Full::from(answer.encode().await).map_err(|never| match never {}).boxed_unsync()))
}

/// Envoy has sent a client's request here, to be given the response of its overflow.
async fn overflow(frontend: &Frontend, ticket: &str, mut body: Incoming) -> io::Result<Response<Body>> {
    let response = frontend.scheduler.overflows.fetch(ticket).ok_or(io::ErrorKind::NotFound)?;
    // An answer that came before the end of the request would make Envoy break the request off.
    while body.frame().await.transpose().map_err(io::Error::other)?.is_some() {}
    Ok(response.map(|body| body.boxed_unsync()))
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

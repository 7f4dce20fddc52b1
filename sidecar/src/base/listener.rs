//! Serves HTTP on a socket. warp's own loop panics on a failed bind, sets no `TCP_NODELAY` and logs every broken
//! connection, so its routes are served from this one.

use std::{convert::Infallible, io, net::SocketAddr, time::Duration};

use anyhow::anyhow;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use warp::{filters::BoxedFilter, reply::Response};

use crate::base::fault::Fault;

const BACKLOG: u32 = 4096;

/// Binds `address`. The error names `flag` as the way to choose another.
pub fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!("{address} is already in use: stop what listens there, or change {flag}"),
        _ => anyhow!("cannot listen on {address} ({flag}): {error}"),
    })
}

/// Waits for a connection. A failure, such as running out of descriptors, is reported to `fault` and tried again.
pub async fn accept<T, F>(fault: &mut Fault, mut accept: impl FnMut() -> F) -> T
where
    F: Future<Output = io::Result<T>>,
{
    loop {
        match fault.observe(accept().await) {
            Some(connection) => return connection,
            None => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

/// Hands each connection to `handle`, for ever.
pub async fn each(listener: TcpListener, mut handle: impl FnMut(TcpStream)) -> Infallible {
    let address = listener.local_addr().map(|address| address.to_string()).unwrap_or_default();
    let mut fault = Fault::new("accepting connections", address);
    loop {
        let (stream, _) = accept(&mut fault, || listener.accept()).await;
        // This call fails only if the peer has gone already.
        let _ = stream.set_nodelay(true);
        handle(stream);
    }
}

/// Serves `routes` over HTTP/1 and HTTP/2, for ever.
pub async fn serve(listener: TcpListener, routes: BoxedFilter<(Response,)>) -> Infallible {
    let service = TowerToHyperService::new(warp::service(routes));
    each(listener, |stream| {
        let service = service.clone();
        tokio::spawn(async move {
            let mut http = auto::Builder::new(TokioExecutor::new());
            http.http1().timer(TokioTimer::new());
            if let Err(error) = http.serve_connection(TokioIo::new(stream), service).await {
                tracing::trace!(%error, "connection ended");
            }
        });
    })
    .await
}

//! The gRPC ports, and the connections to them.

use std::{convert::Infallible, sync::Arc, time::Duration};

use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_server::SERVICE_NAME;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use super::{args::Args, exchange::Exchange, frontend::Frontend, grpc, health::Health, tls::Tls};
use crate::{
    base::{listener, readiness::Readiness},
    scheduler::Scheduler,
};

/// What a stream that is not being read can make this process hold.
const STREAM_WINDOW: u32 = 128 << 10;
const STREAMS: u32 = 4096;
/// Pings find a gateway that has vanished, whose requests would otherwise stay in flight.
const PING_PERIOD: Duration = Duration::from_secs(20);
/// How long a connection takes new requests during a drain.
const DRAINING_CONNECTION_AGE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
struct Server {
    frontend: Arc<Frontend>,
    health: Health,
}

/// Binds both ports, and gives the future that serves them. Call this on the runtime that is to run the future.
pub fn open(
    args: Args,
    port: u16,
    scheduler: Arc<Scheduler>,
    readiness: Readiness,
) -> anyhow::Result<impl Future<Output = Infallible> + Send> {
    let tls = Tls::new(&args)?;
    let socket = listener::bind((args.grpc_bind, port).into(), "--grpc-port")?;
    let health_socket = listener::bind((args.grpc_bind, args.grpc_health_port).into(), "--grpc-health-port")?;
    tracing::info!(address = %socket.local_addr()?, tls = tls.is_some(), "serving ext_proc");
    let server = Server { frontend: Frontend::new(scheduler, args), health: Health(readiness) };
    Ok(async move {
        let picks = listener::each(socket, |stream| drop(tokio::spawn(server.clone().greet(stream, tls.clone()))));
        let probes = listener::each(health_socket, |stream| drop(tokio::spawn(server.health.clone().serve(stream))));
        tokio::join!(picks, probes, async { Some(tls.as_ref()?.renew().await) }).0
    })
}

impl Server {
    async fn greet(self, stream: TcpStream, tls: Option<Arc<Tls>>) {
        let Some(tls) = tls else { return self.serve(stream).await };
        if let Some(stream) = tls.accept(stream).await {
            self.serve(stream).await;
        }
    }

    async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let readiness = self.health.0.clone();
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new()).keep_alive_interval(PING_PERIOD).keep_alive_timeout(PING_PERIOD);
        // The connection's window covers every stream's, so that a request which waits holds up no other.
        http.max_concurrent_streams(STREAMS).initial_connection_window_size(STREAMS * STREAM_WINDOW);
        http.initial_stream_window_size(STREAM_WINDOW).max_send_buf_size(STREAM_WINDOW as usize);
        // Every client that leaves is a reset. By default a burst of them closes the connection under all the others.
        http.max_pending_accept_reset_streams(STREAMS as usize).max_local_error_reset_streams(None);
        let service = service_fn(move |request| self.clone().call(request));
        let mut connection = http.auto_date_header(false).serve_connection(TokioIo::new(stream), service);

        // Behind a Service's address, a gateway moves to another replica only when it has to connect again.
        let drain = async {
            readiness.draining().await;
            tokio::time::sleep(DRAINING_CONNECTION_AGE).await;
        };
        tokio::select! {
            _ = &mut connection => return,
            () = drain => std::pin::Pin::new(&mut connection).graceful_shutdown(),
        }
        let _ = connection.await;
    }

    async fn call(self, request: http::Request<Incoming>) -> Result<grpc::Response, Infallible> {
        let method = request.uri().path().strip_prefix('/').and_then(|path| path.strip_prefix(SERVICE_NAME));
        if method != Some("/Process") {
            return self.health.call(request).await;
        }
        let (inbox, outbox, response) = grpc::stream(request.into_body(), self.frontend.turns.clone());
        tokio::spawn(Exchange::new(self.frontend, inbox, outbox).run());
        Ok(response)
    }
}

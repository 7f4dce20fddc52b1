//! The front end for a gateway that calls an endpoint picker: Envoy's ext_proc, by the Endpoint Picker protocol of the
//! Gateway API Inference Extension. It only translates; the scheduler decides.

mod args;
mod exchange;
mod grpc;
mod guard;
mod health;
mod messages;
mod tls;
mod upload;

use std::{
    convert::Infallible,
    sync::{Arc, Once, atomic::AtomicU64},
    time::Duration,
};

use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_server::SERVICE_NAME;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    sync::watch,
};

pub use self::args::Args;
use self::{exchange::Exchange, health::Health, tls::Tls};
use crate::{
    base::{fault::Fault, listener},
    scheduler::Scheduler,
    serve::Stage,
    sources::discovery::Listing,
};

/// What a stream that is not being read can make this process hold.
const STREAM_WINDOW: u32 = 128 << 10;
const STREAMS: u32 = 4096;
/// Pings find a gateway that has vanished, whose requests would otherwise stay in flight.
const PING_PERIOD: Duration = Duration::from_secs(20);
/// How long a connection takes new requests during a drain.
const DRAINING_CONNECTION_AGE: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Frontend {
    scheduler: Arc<Scheduler>,
    args: Args,
    health: Health,
    /// With a serial, it names a request among those of every replica.
    origin: u64,
    serials: AtomicU64,
    turns: grpc::Turns,
    budget: upload::Budget,
    garbled: Mutex<Fault>,
    said_blind: Once,
}

/// Binds both ports, and gives what serves them. Call it on the runtime that is to run that.
pub fn open(
    args: Args,
    port: u16,
    scheduler: Arc<Scheduler>,
    listing: watch::Receiver<Listing>,
    stage: watch::Receiver<Stage>,
) -> anyhow::Result<impl Future<Output = Infallible> + Send> {
    let tls = Tls::new(&args)?;
    let socket = listener::bind((args.grpc_bind, port).into(), "--grpc-port")?;
    let health_socket = listener::bind((args.grpc_bind, args.grpc_health_port).into(), "--grpc-health-port")?;
    tracing::info!(address = %socket.local_addr()?, tls = tls.is_some(), "serving ext_proc");
    let frontend = Arc::new(Frontend {
        scheduler,
        args,
        health: Health { listing, stage },
        origin: fastrand::u64(..),
        serials: AtomicU64::default(),
        turns: grpc::Turns::default(),
        budget: upload::Budget::default(),
        garbled: Mutex::new(Fault::new("reading the gateway's calls", "ext_proc")),
        said_blind: Once::new(),
    });
    Ok(async move {
        let picks = listener::each(socket, |stream| drop(tokio::spawn(frontend.clone().greet(stream, tls.clone()))));
        let probes = listener::each(health_socket, |stream| drop(tokio::spawn(frontend.health.clone().serve(stream))));
        tokio::join!(picks, probes, async { Some(tls.as_ref()?.renew().await) }).0
    })
}

impl Frontend {
    async fn greet(self: Arc<Self>, stream: TcpStream, tls: Option<Arc<Tls>>) {
        let Some(tls) = tls else { return self.serve(stream).await };
        if let Some(stream) = tls.accept(stream).await {
            self.serve(stream).await;
        }
    }

    async fn serve(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let mut stage = self.health.stage.clone();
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
            let _ = stage.wait_for(|stage| *stage == Stage::Draining).await;
            tokio::time::sleep(DRAINING_CONNECTION_AGE).await;
        };
        tokio::select! {
            _ = &mut connection => return,
            () = drain => std::pin::Pin::new(&mut connection).graceful_shutdown(),
        }
        let _ = connection.await;
    }

    async fn call(self: Arc<Self>, request: http::Request<Incoming>) -> Result<grpc::Response, Infallible> {
        let method = request.uri().path().strip_prefix('/').and_then(|path| path.strip_prefix(SERVICE_NAME));
        if method != Some("/Process") {
            return self.health.clone().call(request).await;
        }
        let (inbox, outbox, response) = grpc::stream(request.into_body(), self.turns.clone());
        tokio::spawn(Exchange::new(self, inbox, outbox).run());
        Ok(response)
    }
}

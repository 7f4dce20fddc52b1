//! `usher sim-server`: an OpenAI-compatible model server that runs the simulator's engine model in real time.

mod faults;
mod machine;
mod metrics;
mod options;
mod publisher;
mod request;
mod response;
mod routes;

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use tokio::net::TcpListener;

pub use self::options::Options;
use self::{machine::Machine, publisher::Publisher, routes::Server};
use crate::base::{flags, listener, signals::Signals};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", value_parser = flags::address)]
    listen: SocketAddr,
    #[command(flatten)]
    options: Options,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    // The first process of a container ignores every signal that it does not catch.
    let mut signals = Signals::catch()?;
    let listener = listener::bind(args.listen, "--listen")?;
    tracing::info!(address = %listener.local_addr()?, model = args.options.model, "serving a simulated model");
    tokio::select! {
        never = serve(listener, args.options) => match never {},
        _ = signals.next() => Ok(()),
    }
}

pub async fn serve(listener: TcpListener, options: Options) -> Infallible {
    let ip = listener.local_addr().ok().filter(|_| options.quirks.kv_events).map(|address| address.ip());
    let mut ranks = Vec::new();
    for rank in 0..options.quirks.ranks.unwrap_or(1) {
        let publisher = futures::future::OptionFuture::from(ip.map(Publisher::bind)).await.transpose();
        let publisher = publisher.inspect_err(|error| tracing::warn!(%error, "cannot publish KV events"));
        ranks.push(Machine::new(&options, rank, publisher.unwrap_or_default()));
    }
    let ranks: Arc<[_]> = ranks.into();
    let routes = Server::new(options, ranks.clone()).routes();
    tokio::select! {
        (never, ..) = futures::future::select_all(ranks.iter().map(|rank| Box::pin(rank.run()))) => never,
        never = listener::serve(listener, routes) => never,
    }
}

//! `usher sim-server`: an OpenAI-compatible model server that runs the simulator's engine model in real time.

mod faults;
mod machine;
mod metrics;
mod options;
mod request;
mod response;
mod routes;

use std::{convert::Infallible, net::SocketAddr, sync::Arc};

use tokio::net::TcpListener;

pub use self::options::Options;
use self::{machine::Machine, routes::Server};
use crate::base::{flags, listener};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The address to serve on
    #[arg(long, value_name = "ADDR", value_parser = flags::address)]
    listen: SocketAddr,
    #[command(flatten)]
    options: Options,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let listener = listener::bind(args.listen, "--listen")?;
    tracing::info!(address = %listener.local_addr()?, model = args.options.model, "serving a simulated model");
    match serve(listener, args.options).await {}
}

pub async fn serve(listener: TcpListener, options: Options) -> Infallible {
    let ranks: Arc<[_]> = (0..options.quirks.ranks.unwrap_or(1)).map(|_| Machine::new(&options)).collect();
    let routes = Server::new(options, ranks.clone()).routes();
    tokio::select! {
        (never, ..) = futures::future::select_all(ranks.iter().map(|rank| Box::pin(rank.run()))) => never,
        never = listener::serve(listener, routes) => never,
    }
}

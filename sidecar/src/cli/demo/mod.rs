//! `usher demo`: a gateway on simulated model servers, with traffic.

mod chat;

use std::{
    io::{self, Write as _},
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::Context as _;
use tokio::task::JoinSet;

use self::chat::{Chat, Gate};
use crate::{
    base::{listener, log, signals::Signals},
    cli::{
        gateway::{self, Gateway},
        sim_server,
    },
    envoy::init::reachable,
    observe::telemetry::{Record, Search, Telemetry},
    scheduler::Scheduler,
    sources::discovery,
};

#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// How many model servers to simulate
    #[arg(long, value_name = "COUNT", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pods: u16,
    /// How many simulated users keep chatting
    #[arg(long, value_name = "COUNT", default_value_t = 12)]
    users: u16,
    #[command(flatten)]
    options: gateway::Options,
}

pub async fn run(args: Args, format: log::Format) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    let mut servers = JoinSet::new();
    let mut addresses = Vec::new();
    for _ in 0..args.pods {
        let socket = listener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), "--pods")?;
        addresses.push(socket.local_addr()?);
        servers.spawn(sim_server::serve(socket, sim_server::Options::default()));
    }
    let source = discovery::Args::fixed(&addresses);
    let mut gateway = tokio::select! {
        gateway = Gateway::start(&source, &args.options, format) => gateway?,
        _ = signals.next() => return Ok(()),
    };

    let scheduler = gateway.sidecar.scheduler.clone();
    let mut listing = gateway.sidecar.listing.clone();
    let telemetry = gateway.sidecar.telemetry.clone();
    let show = async {
        listing.wait_for(|listing| listing.members.is_some()).await?;
        let gate = Gate::new(reachable(args.options.envoy.listen));
        tour(&args, &gate, &scheduler, &telemetry).await?;
        let users: JoinSet<_> = (0..args.users).map(|_| chat::user(gate.clone())).collect();
        users.join_all().await;
        std::future::pending().await
    };
    let result = tokio::select! {
        result = show => result,
        error = gateway.failure() => Err(error),
        _ = signals.next() => Ok(()),
    };
    gateway.stop().await;
    result
}

/// Sends a few requests one by one, and says where each went and why.
async fn tour(args: &Args, gate: &Gate, scheduler: &Scheduler, telemetry: &Telemetry) -> anyhow::Result<()> {
    say(&format!("\nusher is in front of {} simulated model servers. A few requests:\n", args.pods));
    let mut chats = [("A", Chat::new(0)), ("B", Chat::new(1)), ("C", Chat::new(2))];
    for turn in 1..=2 {
        for (name, chat) in &mut chats {
            chat.next_turn(gate).await.context("a request of the demo failed")?;
            let newest = telemetry.picks(scheduler, &Search::default()).records.into_iter().next();
            say(&format!("  chat {name}, turn {turn}  {}", newest.as_deref().map_or("had no pick".into(), describe)));
        }
    }
    say(&format!(
        "\nTry it:\n\n  curl {} -H 'content-type: application/json' \\\n    -d '{}'\n\nWatch the pool at http://{}/ and stop \
         with Ctrl-C.\n",
        gate.url,
        r#"{"model": "sim", "messages": [{"role": "user", "content": "Hello"}]}"#,
        reachable(args.options.sidecar.debug_listen),
    ));
    Ok(())
}

fn describe(record: &Record) -> String {
    format!("-> {}  {}", record.server().map_or("any pod", |pod| &pod.name), record.why())
}

/// The demo goes on if nobody reads its output.
fn say(text: &str) {
    let _ = writeln!(io::stdout(), "{text}");
}

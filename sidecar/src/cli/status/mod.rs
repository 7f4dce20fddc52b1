//! `usher status`: the pool as a table.

mod table;

use std::{
    io::{self, IsTerminal as _},
    time::{Duration, SystemTime},
};

use super::{
    base_url::BaseUrl,
    debug_url::Overview,
    terminal::{harmless_json, show},
};
use crate::base::{client::Client, fault::Fault, signals::Signals};

const WATCH_PERIOD: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Show the pool of a running gateway as a table
#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The gateway's debug listener
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:9091")]
    debug_url: BaseUrl,
    /// Show it again every second, until Ctrl-C
    #[arg(long, short)]
    watch: bool,
    /// Print /debug/endpoints; with --watch, one line each time
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.debug_url.client()?;
    // A wrong address is an error at once. Only a gateway that has answered is waited for.
    if !show(&args.look(&client).await?)? || !args.watch {
        return Ok(());
    }
    let mut signals = Signals::catch()?;
    tokio::select! {
        result = watch(&args, &client) => result,
        _ = signals.next() => Ok(()),
    }
}

async fn watch(args: &Args, client: &Client) -> anyhow::Result<()> {
    let mut fault = Fault::new("reading the pool", "usher status");
    loop {
        tokio::time::sleep(WATCH_PERIOD).await;
        if let Some(text) = fault.observe(args.look(client).await.map_err(|error| format!("{error:#}")))
            && !show(&text)?
        {
            return Ok(());
        }
    }
}

impl Args {
    async fn look(&self, client: &Client) -> anyhow::Result<String> {
        let (overview, json): (Overview, _) = self.debug_url.get(client, "/debug/endpoints", "--debug-url").await?;
        Ok(match (self.json, self.watch) {
            (true, false) => harmless_json(&format!("{json:#}\n")),
            (true, true) => harmless_json(&format!("{json}\n")),
            (false, false) => table::render(&overview),
            (false, true) => {
                let start = if io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
                format!(
                    "{start}{}  {}\n",
                    humantime::format_rfc3339_seconds(SystemTime::now()),
                    table::render(&overview)
                )
            }
        })
    }
}

//! `usher key`: API keys for tenants.

use anyhow::anyhow;
use usher_api::tenants::KeyHash;

use super::terminal::show;

/// Make API keys for tenants
#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Make a key, and print it with its line for the config
    New,
}

pub fn run(Args { command: Command::New }: Args) -> anyhow::Result<()> {
    let mut secret = [0; 20];
    getrandom::fill(&mut secret).map_err(|error| anyhow!("the system gives no random numbers: {error}"))?;
    // With this prefix the key fits one block of SHA-256, and scanners for leaked secrets can know it.
    let key = format!("sk-usher-{}", hex::encode(secret));
    let hash = KeyHash::of(key.as_bytes());
    show(&format!("Give this key to the tenant. It is not shown again:\n{key}\n\nPut this line under the tenant in the config:\nkeys: [{hash}]\n"))
        .map(drop)
}

//! `usher profile`: times a model server on a grid of requests, and writes the profile that the simulator takes.

mod grid;
mod server;

use std::{fs, path::PathBuf};

use anyhow::{Context as _, ensure};
use clap::value_parser;
use serde::Serialize;
use usher_sim::engine::ProfileFile;

use self::server::Server;
use super::{
    base_url::BaseUrl,
    simulate::{notes::say, numbers::KV_TOKENS},
};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The model server, such as http://127.0.0.1:8000. It must have no other traffic
    #[arg(long, value_name = "URL")]
    url: BaseUrl,
    /// The file to write
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The server's API key
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The size of its KV cache [default: what its metrics say]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(KV_TOKENS))]
    kv_tokens: Option<u64>,
    /// The longest context to time. Less is quicker
    #[arg(long, value_name = "N", default_value_t = 131_072, value_parser = value_parser!(u32).range(1024..))]
    max_context: u32,
}

#[derive(Serialize)]
struct Described<'a> {
    model: &'a str,
    #[serde(flatten)]
    profile: ProfileFile,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let cannot_write = || format!("cannot write {} (--output)", args.output.display());
    let folder = std::path::absolute(&args.output).with_context(cannot_write)?.with_file_name("");
    ensure!(folder.is_dir() && !args.output.is_dir(), "{}: it is not a file in a folder that exists", cannot_write());

    let server = Server::open(&args.url, args.api_key.as_deref(), args.model).await?;
    let pages = server.pages().await;
    let requests: u32 = pages.iter().flat_map(|page| [page.running, page.waiting]).flatten().sum();
    ensure!(requests == 0, "the server is busy with {requests} other requests: take it out of its pool first");
    let kv_tokens = args.kv_tokens.or_else(|| pages.first()?.kv_tokens);
    let kv_tokens = kv_tokens.context("the server's metrics do not give the size of its KV cache: give --kv-tokens")?;

    let profile = grid::measure(&server, kv_tokens, args.max_context).await?;
    let text = serde_json::to_string_pretty(&Described { model: &server.model, profile })? + "\n";
    fs::write(&args.output, &text).inspect_err(|_| say(format_args!("{text}"))).with_context(cannot_write)?;
    say(format_args!("Try it with: usher simulate --engine {} --trace multi-turn --load 100", args.output.display()));
    Ok(())
}

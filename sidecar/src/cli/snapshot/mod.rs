//! `usher snapshot`: the metrics of many components at one moment, in one JSON file.

mod cluster;
mod gateway;
mod grab;
mod keep;
mod report;
mod url;

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context as _, bail, ensure};
use futures::future::{OptionFuture, join_all};
use grab::Grabber;
use http::Uri;
use keep::Keep;
use report::{Format, Report};

use crate::base::{
    client::{Client, Trust},
    flags,
    token::Token,
};

const DEBUG_URL: &str = "http://127.0.0.1:9091";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Take the sidecar, Envoy and model servers of the gateway with this debug listener
    /// [default: http://127.0.0.1:9091, if nothing else is asked for]
    #[arg(long, value_name = "URL", value_parser = url::parse)]
    debug_url: Option<Uri>,

    /// Take this page of metrics. May be repeated
    #[arg(long, value_name = "NAME=URL", value_parser = target)]
    target: Vec<(String, Uri)>,

    /// Keep only the families that match, where * stands for any text. May be repeated
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    keep: Vec<String>,

    /// The file to write, or a folder for a file named by the time [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,

    /// The layout of the file
    #[arg(long, default_value = "usher")]
    format: Format,

    /// How long to wait for all the components together
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = flags::period)]
    timeout: Duration,

    /// A file with a bearer token to send to every --target
    #[arg(long, value_name = "FILE")]
    target_token_file: Option<PathBuf>,

    /// A file with a bearer token to send to the gateway's model servers
    #[arg(long, value_name = "FILE")]
    model_server_metrics_token_file: Option<PathBuf>,

    /// A PEM file of the authorities to trust for the URLs on this command line
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,

    /// Accept any certificate at the URLs on this command line
    #[arg(long)]
    insecure_skip_verify: bool,

    #[command(flatten)]
    cluster: cluster::Args,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let taken_at = SystemTime::now();
    let output = args.output.as_deref().filter(|path| *path != "-").map(|path| file_at(path, args.format, taken_at));
    let output = output.transpose()?;
    let report = Report::new(taken_at, grab(&args).await?);
    match &output {
        Some(path) => File::create(path)
            .and_then(|file| write(&report, args.format, file))
            .with_context(|| format!("cannot write {}", path.display()))?,
        None => write(&report, args.format, io::stdout().lock()).context("cannot write the snapshot")?,
    }

    for pattern in report.unmatched() {
        tracing::warn!(pattern, "no metric matches");
    }
    for (component, cause) in report.errors() {
        tracing::warn!(component, cause, "a component failed");
    }
    let failed = report.errors().count();
    let all = report.components();
    ensure!(failed == 0, "{failed} of {all} components failed; the snapshot has the rest");
    Ok(())
}

async fn grab(args: &Args) -> anyhow::Result<Vec<grab::Component>> {
    for (place, (name, _)) in args.target.iter().enumerate() {
        ensure!(args.target[..place].iter().all(|(other, _)| other != name), "two targets are named {name:?}");
    }
    let token = |path: &Option<PathBuf>| anyhow::Ok(path.as_deref().map(Token::open).transpose()?.map(|t| t.header()));
    let target_token = token(&args.target_token_file)?;
    let server_token = token(&args.model_server_metrics_token_file)?;
    let trust = Trust { ca_file: args.ca_file.clone(), server_name: None, skip_verify: args.insecure_skip_verify };
    let client = Client::secure(&trust)?;
    let nothing_else = args.target.is_empty() && args.cluster.is_empty();
    let debug_url = args.debug_url.clone().or_else(|| nothing_else.then(|| Uri::from_static(DEBUG_URL)));

    let grabber = Grabber::new(args.timeout, Keep::new(&args.keep));
    let targets = args.target.iter().map(|(name, url)| grabber.url(name.clone(), &client, url, target_token.clone()));
    let gateway = debug_url.as_ref().map(|url| gateway::grab(&grabber, &client, url, server_token));
    let (targets, gateway, cluster) =
        tokio::join!(join_all(targets), OptionFuture::from(gateway), cluster::grab(&grabber, &args.cluster, &trust));
    Ok(targets.into_iter().chain(gateway.into_iter().flatten()).chain(cluster).collect())
}

/// Checked first, so that nobody waits for a snapshot that cannot be saved.
fn file_at(path: &Path, format: Format, time: SystemTime) -> anyhow::Result<PathBuf> {
    if path.is_dir() {
        return Ok(path.join(format!("{}_{}.json", format.file_prefix(), humantime::format_rfc3339_seconds(time))));
    }
    match path.parent().filter(|folder| *folder != "" && !folder.is_dir()) {
        Some(folder) => bail!("cannot write {}: there is no folder {}", path.display(), folder.display()),
        None => Ok(path.into()),
    }
}

fn write(report: &Report, format: Format, out: impl Write) -> io::Result<()> {
    let mut out = BufWriter::new(out);
    report.write(format, &mut out)?;
    writeln!(out)?;
    out.flush()
}

fn target(text: &str) -> anyhow::Result<(String, Uri)> {
    match text.split_once('=').filter(|(name, _)| !name.is_empty() && !name.contains("://")) {
        Some((name, address)) => Ok((name.into(), url::parse(address)?)),
        None => bail!("write NAME=URL, as in dcgm=http://10.0.0.7:9400/metrics"),
    }
}

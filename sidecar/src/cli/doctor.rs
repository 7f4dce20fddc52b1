//! `usher doctor`: what is costing a running gateway, and the fix for each thing.

use std::process::ExitCode;

use anyhow::Context as _;

use super::{
    base_url::BaseUrl,
    debug_url::Overview,
    terminal::{harmless, harmless_json, show},
};
use crate::observe::findings::{Finding, Severity};

/// 1 is a gateway that could not be asked, and 2 a wrong flag.
const FOUND_SOMETHING: u8 = 3;

/// Say what is costing a running gateway, and how to fix it. Exits with 3 if anything is
#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The gateway's debug listener
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:9091")]
    debug_url: BaseUrl,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let client = args.debug_url.client()?;
    let (overview, json): (Overview, _) = args.debug_url.get(&client, "/debug/endpoints", "--debug-url").await?;
    let findings = overview.findings.as_ref().context("that gateway is of a release without findings: upgrade it")?;
    if args.json {
        show(&harmless_json(&format!("{:#}\n", json["findings"])))?;
    } else {
        show(&(findings.iter().map(describe).collect::<String>() + &summary(&overview, findings.len())))?;
    }
    Ok(if findings.is_empty() { ExitCode::SUCCESS } else { FOUND_SOMETHING.into() })
}

fn describe(Finding { severity, problem, fix, .. }: &Finding) -> String {
    let label = if *severity == Severity::Error { "Error" } else { "Warning" };
    format!("{label}: {}\n  Fix: {}\n\n", harmless(problem), harmless(fix))
}

/// Says what was seen, since a gateway without traffic has little to show.
fn summary(Overview { pool, recent, .. }: &Overview, findings: usize) -> String {
    let verdict = match findings {
        0 => "Nothing found".into(),
        1 => "1 finding".into(),
        _ => format!("{findings} findings"),
    };
    let with_events = pool.serving().filter(|pod| pod.cache.as_ref().is_some_and(|cache| cache.known)).count();
    format!(
        "{verdict}. Ready pods: {} of {}. Caches known from KV events: {with_events}. Requests in the last {:.0} s: {}.\n",
        pool.ready.unwrap_or(0),
        pool.total.unwrap_or(0),
        recent.seconds,
        recent.sums.requests,
    )
}

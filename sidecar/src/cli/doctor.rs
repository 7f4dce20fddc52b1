//! `usher doctor`: what is costing a running gateway, and the fix for each thing.

use std::process::ExitCode;

use anyhow::Context as _;

use super::{
    base_url::BaseUrl,
    debug_url::Overview,
    terminal::{harmless, harmless_json, show},
};
use crate::observe::{
    findings::{Finding, Severity},
    telemetry::{Outcomes, Times, spoken},
};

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
        show(
            &(findings.iter().map(describe).collect::<String>()
                + &summary(&overview, findings.len())
                + &times(&overview)),
        )?;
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

/// Where the time of the slowest requests went, for each model and tenant that has any.
fn times(Overview { pool, outcomes, tenants, .. }: &Overview) -> String {
    let models = pool.models.iter().map(|model| (format!(" for {}", model.name), &model.outcomes));
    let mut groups = if pool.models.len() > 1 { models.collect() } else { vec![(String::new(), outcomes)] };
    let named = tenants.iter().filter(|tenant| !tenant.name.is_empty() && tenant.outcomes.late > 0);
    groups.extend(named.map(|tenant| (format!(" of {}", tenant.name), &tenant.outcomes)));
    let describe = |(whose, Outcomes { slowest, advice, .. }): (String, &Outcomes)| {
        let times @ Times { usher_wait_ms, engine_wait_ms, prefill_ms, cache_miss_ms, decode_ms, .. } = (*slowest)?;
        let [total, usher, engine, prefill, miss, decode] =
            [times.total_ms(), usher_wait_ms, engine_wait_ms, prefill_ms, cache_miss_ms, decode_ms].map(spoken);
        let advice: String = advice.iter().map(|advice| format!("  {}\n", harmless(advice))).collect();
        Some(format!(
            "\nThe slowest tenth of the requests{} took {total}:\n  {usher} waiting in usher, {engine} waiting in the \
             engine, {prefill} of prefill ({miss} for cache misses), {decode} of decoding.\n{advice}",
            harmless(&whose)
        ))
    };
    groups.into_iter().filter_map(describe).collect()
}

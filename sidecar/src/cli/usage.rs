//! `usher usage`: what tenants have used.

use std::time::{Duration, SystemTime};

use anyhow::{Context as _, ensure};
use http::Request;
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde_json::Value;

use super::{
    base_url::BaseUrl,
    terminal::{columns, harmless, harmless_json, show},
};
use crate::{
    base::client,
    sources::accounting::{Dimension, Line, Report, Tally},
};

const COUNTS: [&str; 4] = ["requests", "input_tokens", "cached_tokens", "output_tokens"];
/// A year of many tenants, by day, is millions of rows.
const DEADLINE: Duration = Duration::from_secs(120);
const MAX_BYTES: usize = 2 << 30;

/// Show the requests and tokens of a running gateway's tenants
#[derive(Debug, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The gateway's debug listener
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:9091")]
    debug_url: BaseUrl,
    /// The first day, in UTC: a date such as 2030-01-31, or how long ago it was
    #[arg(long, value_name = "WHEN", default_value = "30d", value_parser = day)]
    since: Date,
    /// The last day, in the same way [default: today]
    #[arg(long, value_name = "WHEN", value_parser = day)]
    until: Option<Date>,
    /// What gets a row of its own
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', default_value = "tenant,model")]
    by: Vec<Dimension>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    ensure!(args.until.is_none_or(|until| args.since <= until), "--since {} is after --until", args.since);
    let until = args.until.map(|day| format!("&until={day}")).unwrap_or_default();
    let by = Vec::from_iter(args.by.iter().map(|it| it.name())).join(",");
    let route = format!("/debug/usage?since={}{until}&by={by}", args.since);
    let asking = tokio::time::timeout(DEADLINE, ask(&args.debug_url, &route));
    let failure = || format!("got no report from the debug listener at {} (--debug-url)", args.debug_url.base());
    let report = asking.await.with_context(failure)?.with_context(failure)?;
    report.warnings.iter().for_each(|warning| tracing::warn!("{}", harmless(warning)));
    let text = match (args.json, args.csv) {
        (true, _) => harmless_json(&serde_json::to_string_pretty(&report)?) + "\n",
        (_, true) => csv(&report, &args.by)?,
        _ => table(&report, &args.by),
    };
    show(&text).map(drop)
}

async fn ask(gateway: &BaseUrl, route: &str) -> anyhow::Result<Report> {
    let request = Request::get(gateway.base() + route).body(Default::default())?;
    let (head, body) = gateway.client()?.open(request).await?.into_parts();
    let body = client::read(body, MAX_BYTES).await?;
    let cause = || serde_json::from_slice::<Value>(&body).ok().and_then(|it| it["error"].as_str().map(harmless));
    ensure!(head.status.is_success(), "{}", cause().unwrap_or_else(|| format!("it answered {}", head.status)));
    serde_json::from_slice(&body).context("the response is not usher's")
}

fn day(text: &str) -> anyhow::Result<Date> {
    let ago = || Timestamp::try_from(SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?)?).ok();
    let day = text.parse().ok().or_else(|| Some(TimeZone::UTC.to_datetime(ago()?).date()));
    day.filter(|day: &Date| day.year() >= 0).context("give a date such as 2030-01-31, or a time such as 30d")
}

fn heading(by: &[Dimension]) -> impl Iterator<Item = &'static str> {
    by.iter().map(|it| it.name()).chain(COUNTS)
}

fn cells(line: &Line, by: &[Dimension], name: impl Fn(&str) -> String) -> Vec<String> {
    let Tally { requests, input_tokens, cached_tokens, output_tokens } = line.tally;
    let names = by.iter().map(|dimension| name(line.group.get(dimension).map_or("", |it| it)));
    names.chain([requests, input_tokens, cached_tokens, output_tokens].map(|count| count.to_string())).collect()
}

fn table(report: &Report, by: &[Dimension]) -> String {
    let heading = heading(by).map(|name| name.replace('_', " ").to_uppercase()).collect();
    let rows = report.rows.iter().map(|line| cells(line, by, |name| if name.is_empty() { "-" } else { name }.into()));
    format!("From {} to {}, in UTC\n{}", report.since, report.until, columns(std::iter::once(heading).chain(rows)))
}

fn csv(report: &Report, by: &[Dimension]) -> anyhow::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(heading(by))?;
    report.rows.iter().try_for_each(|line| writer.write_record(cells(line, by, as_text)))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A spreadsheet takes a cell that starts with one of these signs for a formula, unless an apostrophe comes first. Where its
/// separator is a semicolon, a cell starts after each of those too.
fn as_text(name: &str) -> String {
    let guard = |cell: &str| {
        let is_formula = cell.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        if is_formula { format!("'{cell}") } else { cell.into() }
    };
    harmless(name).split_inclusive(';').map(guard).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_never_a_formula() {
        let names = ["=1+1", " @SUM(A1)", "a;-2", "\t=1", "e-mail"].map(as_text);
        assert_eq!(names, ["'=1+1", "' @SUM(A1)", "a;'-2", r"\t=1", "e-mail"]);
    }

    #[test]
    fn a_day_is_a_date_or_a_time_ago() {
        assert_eq!(day("2030-01-31").unwrap(), Date::constant(2030, 1, 31));
        assert!(day("30d").unwrap() < day("1h").unwrap() && day("2030-02-31").is_err() && day("9999y").is_err());
    }
}

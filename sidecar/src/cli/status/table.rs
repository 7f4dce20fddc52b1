//! The pool, in the manner of kubectl.

use std::{cmp::Reverse, collections::BTreeSet};

use usher_picker::Role;

use crate::{
    cli::{
        debug_url::Overview,
        terminal::{columns, harmless},
    },
    observe::telemetry::{Endpoint, Model, Outcomes, Rank, State, Tenant},
};

const UNKNOWN: &str = "-";
const COLUMNS: [&str; 9] =
    ["NAME", "ADDRESS", "STATE", "IN-FLIGHT", "WAITING", "RUNNING", "KV-USAGE", "CACHE-HITS", "METRICS-AGE"];
const OUTCOMES: [&str; 4] = ["ON-TIME", "LATE", "REFUSED", "FAILED"];

pub fn render(Overview { pool, findings, outcomes, tenants, .. }: &Overview) -> String {
    let ready = match pool.ready.zip(pool.total) {
        Some((ready, total)) => format!("{ready}/{total} ready"),
        None => "Waiting for the first list of endpoints".into(),
    };
    let mut text = format!("{ready}, {} in flight, {} queued", pool.queue.in_flight, pool.queue.requests);
    if pool.queue.requests > 0 {
        text += &format!(" (the oldest for {})", seconds(pool.queue.longest_wait_ms));
    }
    if outcomes.on_time < outcomes.requests {
        let Outcomes { requests, on_time, late, refused, failed, .. } = outcomes;
        text += &format!(
            "\nOf the last {requests} requests: {on_time} on time, {late} late, {refused} refused, {failed} failed"
        );
    }
    let problems = findings.iter().flatten().map(|finding| &finding.problem);
    for problem in problems.chain(pool.problem.as_ref().filter(|_| findings.is_none())) {
        text += &format!("\nProblem: {}", harmless(problem));
    }
    if pool.models.len() > 1 || pool.models.iter().any(|model| model.ready_pods == 0) {
        text += &format!("\n\n{}", models(&pool.models).trim_end());
    }
    if !tenants.is_empty() {
        text += &format!("\n\n{}", self::tenants(tenants).trim_end());
    }
    if pool.endpoints.is_empty() { text + "\n" } else { format!("{text}\n\n{}", table(&pool.endpoints)) }
}

fn models(models: &[Model]) -> String {
    let heading = ["MODEL", "READY-PODS", "IN-FLIGHT", "QUEUED", "OLDEST", "SATURATION"]
        .into_iter()
        .chain(OUTCOMES)
        .map(String::from)
        .collect();
    let row = |Model { name, ready_pods, queue, outcomes, .. }: &Model| {
        let counts = [*ready_pods, queue.in_flight, queue.requests].map(|count| count.to_string());
        let figures = [(queue.requests > 0).then(|| seconds(queue.longest_wait_ms)), queue.saturation.map(percent)];
        let figures = figures.map(|cell| cell.unwrap_or(UNKNOWN.into()));
        [name.to_string()].into_iter().chain(counts).chain(figures).chain(cells(outcomes)).collect()
    };
    columns([heading].into_iter().chain(models.iter().map(row)))
}

fn tenants(tenants: &[Tenant]) -> String {
    let heading = ["TENANT", "IN-FLIGHT", "QUEUED", "LIMITED"].into_iter().chain(OUTCOMES).map(String::from).collect();
    let row = |Tenant { name, in_flight, queued, outcomes, .. }: &Tenant| {
        let counts = [in_flight, queued, &outcomes.limited].map(ToString::to_string);
        let name = if name.is_empty() { "(none)" } else { name };
        [name.into()].into_iter().chain(counts).chain(cells(outcomes)).collect()
    };
    columns([heading].into_iter().chain(tenants.iter().map(row)))
}

fn cells(Outcomes { on_time, late, refused, failed, .. }: &Outcomes) -> [String; OUTCOMES.len()] {
    [on_time, late, refused, failed].map(ToString::to_string)
}

fn table(endpoints: &[Endpoint]) -> String {
    let custom: BTreeSet<_> = endpoints.iter().flat_map(|endpoint| endpoint.custom.keys()).collect();
    let mut heading = Vec::from(COLUMNS.map(String::from));
    heading.extend(custom.iter().map(|name| name.to_uppercase()).chain(["ROLE", "CACHE", "REASON"].map(String::from)));
    let with_ranks = |endpoint: &Endpoint| {
        let ranks: Vec<_> = endpoint.ranks.iter().map(|rank| rank_row(rank, custom.len())).collect();
        [row(endpoint, &custom)].into_iter().chain(ranks)
    };
    let mut ordered: Vec<_> = endpoints.iter().collect();
    ordered.sort_by_key(|endpoint| urgency(endpoint));
    let mut rows: Vec<_> = [heading].into_iter().chain(ordered.into_iter().flat_map(with_ranks)).collect();
    if endpoints.iter().all(|endpoint| endpoint.role == Role::default()) {
        rows.iter_mut().for_each(|row| _ = row.remove(row.len() - 3));
    }
    if !endpoints.iter().any(|endpoint| endpoint.cache.as_ref().is_some_and(|cache| cache.known)) {
        rows.iter_mut().for_each(|row| _ = row.remove(row.len() - 2));
    }
    columns(rows.into_iter())
}

/// What is wrong comes first, as on the page.
fn urgency(endpoint: &Endpoint) -> (u8, Reverse<Option<u32>>) {
    let level = match endpoint.state {
        State::Failing | State::Ejected => 0,
        State::Ready if endpoint.warning.is_some() => 1,
        State::Excluded => 2,
        State::Ready => return (3, Reverse(None)),
    };
    (level, Reverse(endpoint.waiting))
}

fn rank_row(rank: &Rank, custom_columns: usize) -> Vec<String> {
    let counts = [Some(rank.in_flight), rank.waiting, rank.running].map(|count| count.map(|n| n.to_string()));
    let figures = counts.into_iter().chain([rank.kv_usage, rank.cache_hit_ratio].map(|share| share.map(percent)));
    let blanks = |count| std::iter::repeat_n(String::new(), count);
    let row = [format!("  rank {}", rank.rank)]
        .into_iter()
        .chain(blanks(2))
        .chain(figures.map(|cell| cell.unwrap_or(UNKNOWN.into())));
    row.chain(blanks(2 + custom_columns)).chain([source(&rank.cache), String::new()]).collect()
}

fn source(cache: &usher_picker::CacheView) -> String {
    if cache.known { "known" } else { "inferred" }.into()
}

fn row(endpoint: &Endpoint, custom: &BTreeSet<&String>) -> Vec<String> {
    let identity = [Some(endpoint.name.to_string()), endpoint.address.map(|address| address.to_string())];
    let counts = [endpoint.in_flight, endpoint.waiting, endpoint.running].map(|count| count.map(|n| n.to_string()));
    let shares = [endpoint.kv_usage, endpoint.cache_hit_ratio].map(|share| share.map(percent));
    let custom = custom.iter().map(|&name| endpoint.custom.get(name).copied().flatten());
    let no_metrics = endpoint.metrics_error.as_ref().map(|error| format!("no metrics: {error}"));
    (identity.into_iter().chain([Some(endpoint.state.code().into())]).chain(counts).chain(shares))
        .chain([endpoint.metrics_age_ms.map(seconds)])
        .chain(custom.map(|value| value.map(|value| ((value * 1e3).round() / 1e3).to_string())))
        .chain([Some(endpoint.role.name().into()), endpoint.cache.as_ref().map(source)])
        .map(|cell| cell.unwrap_or_else(|| UNKNOWN.into()))
        .chain(endpoint.reason.clone().or(endpoint.warning.clone()).or(no_metrics).or(Some(String::new())))
        .collect()
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

fn seconds(ms: u64) -> String {
    format!("{:.1}s", ms as f64 / 1e3)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unknown_is_a_dash_and_names_are_only_text() {
        let queue = json!({"requests": 2, "bytes": 9, "longest_wait_ms": 1500, "in_flight": 3});
        let pool = json!({"ready": 1, "total": 2, "problem": "a\nb", "queue": queue, "endpoints": [
            {"name": "llm/é-0", "address": "10.0.0.7:8000", "state": "ready", "in_flight": 3, "waiting": 0, "running": 3,
             "kv_usage": 0.41, "cache_hit_ratio": 0.9, "metrics_age_ms": 120, "custom": {"gpu": 0.87}},
            {"name": "\u{1b}[2J", "state": "excluded", "reason": "not\u{202e} ready", "custom": {"gpu": null}},
        ]});
        let expected = r"1/2 ready, 3 in flight, 2 queued (the oldest for 1.5s)
Problem: a\nb

NAME       ADDRESS        STATE     IN-FLIGHT  WAITING  RUNNING  KV-USAGE  CACHE-HITS  METRICS-AGE  GPU   REASON
\u{1b}[2J  -              excluded  -          -        -        -         -           -            -     not\u{202e} ready
llm/é-0    10.0.0.7:8000  ready     3          0        3        41%       90%         0.1s         0.87
";
        assert_eq!(render(&serde_json::from_value(pool).unwrap()), expected);
    }
}

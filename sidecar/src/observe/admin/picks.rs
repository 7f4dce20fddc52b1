//! `/debug/picks` and `/debug/explain`: where requests went, where one would go, and why.

use std::{collections::BTreeMap, time::SystemTime};

use http::StatusCode;
use serde_json::{Map, Value, json};
use usher_api::Head;
use usher_picker::{Candidate, Explanation, Policy, RequestId};
use usher_scheduler::{Incoming, why_first};
use usher_wire::INSPECT_LIMIT_BYTES;

use super::{
    State,
    call::{Answer, Call, Problem, json},
};
use crate::observe::{
    findings::advice,
    telemetry::{Found, Record, Search, clip, milliseconds},
};

const USUAL_PICKS: usize = 100;
const MOST_PICKS: usize = 1000;
const DEFAULT_PATH: &str = "/v1/chat/completions";

pub fn list(state: &State, call: &Call) -> Answer {
    let Found { records, matches } = state.telemetry.picks(&state.scheduler, &search(call)?);
    let used = records.iter().filter_map(|record| record.candidates.first()).flat_map(|candidate| &candidate.terms);
    let terms: BTreeMap<_, _> = used.map(|&(term, _)| (term.name(), term.meaning())).collect();
    Ok(json(&json!({
        "picks": records.iter().map(|record| pick(record)).collect::<Vec<_>>(),
        "matches": matches,
        "cost_unit": (state.policy == Policy::Usher).then_some("ms"),
        "terms": terms,
    })))
}

fn search(call: &Call) -> Result<Search, Problem> {
    let [request_id, text, ids, only, limit] = call.parameters(["request_id", "search", "ids", "only", "limit"])?;
    let ids = ids.map(|ids| ids.split(',').map(parse_id).collect::<Option<_>>());
    let ids = ids.map(|ids| ids.ok_or_else(|| Problem::invalid("ids are those of picks, with commas between them")));
    let mut search = Search {
        request_id: request_id.map(String::from),
        text: text.map(str::to_lowercase),
        ids: ids.transpose()?,
        limit: Some(USUAL_PICKS),
        ..Search::default()
    };
    match only {
        None => {}
        Some("open") => search.only_open = true,
        Some("slow") => search.only_slow = true,
        Some("failed") => search.only_failed = true,
        Some(_) => return Err(Problem::invalid("only is one of open, slow and failed")),
    }
    if let Some(limit) = limit {
        let limit = limit.parse().ok().filter(|limit| (1..=MOST_PICKS).contains(limit));
        search.limit =
            Some(limit.ok_or_else(|| Problem::invalid(format!("limit is a number from 1 to {MOST_PICKS}")))?);
    }
    Ok(search)
}

fn parse_id(text: &str) -> Option<RequestId> {
    let (origin, serial) = text.split_once('-')?;
    Some(RequestId { origin: u64::from_str_radix(origin, 16).ok()?, serial: serial.parse().ok()? })
}

pub async fn explain(state: &State, mut call: Call) -> Answer {
    let [path] = call.parameters(["path"])?;
    let path = path.unwrap_or(DEFAULT_PATH).split('?').next().unwrap_or_default().to_owned();
    if !path.starts_with('/') {
        return Err(Problem::invalid(format!("path is that of the request, such as {DEFAULT_PATH}")));
    }
    let body = call.body(INSPECT_LIMIT_BYTES).await?;
    if body.is_empty() {
        return Err(Problem::invalid("send the body of the request that is to be explained"));
    }
    let headers = call.headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes()));
    let head = Head::read(headers.chain([(":method", &b"POST"[..]), (":path", path.as_bytes())]));
    let incoming = Incoming { head, body_bytes: body.len() as u64, body, ..Incoming::default() };
    let Some(mut arrival) = state.scheduler.read(incoming).await else {
        return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the sidecar is stopping"));
    };

    let Explanation { candidates, would_wait, refusal, prompt_tokens } = state.scheduler.explain(&mut arrival);
    let request = arrival.tracked.request;
    let asked_model = arrival.tracked.asked_model;
    let refusal = arrival.draft.err().or(refusal.map(Into::into));
    let best = candidates.first().filter(|_| refusal.is_none());
    let (verdict, why) = match (&refusal, best) {
        (Some(refusal), _) => ("refuse", refusal.message.clone()),
        (None, Some(_)) if !would_wait => ("route", why_first(&candidates, prompt_tokens)),
        (None, Some(_)) => ("wait", "even the best pod is busy".into()),
        (None, None) => ("wait", "no pod is ready".into()),
    };
    let note = "no prompt was found in this body for this path, so it would be routed on load alone";
    Ok(json(&json!({
        "verdict": verdict,
        "why": why,
        "note": (request.prompt.bytes() == 0).then_some(note).or(state.telemetry.note_on(&arrival.tracked.outline)),
        "pod": best.map(|best| &best.name),
        "endpoint": best.map(|best| best.address),
        "refusal": refusal.map(|refusal| refusal.code),
        "model": request.model.as_deref().map(clip),
        "asked_model": asked_model.as_deref().map(clip),
        "tenant": arrival.tracked.tenant,
        "priority": request.priority,
        "estimated_prompt_tokens": prompt_tokens,
        "candidates": candidates.iter().map(candidate).collect::<Vec<_>>(),
    })))
}

fn pick(record: &Record) -> Value {
    let known = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let arrived = SystemTime::now() - record.arrived.elapsed();
    json!({
        "id": format!("{:x}-{}", record.id.origin, record.id.serial),
        "request_id": known(&record.request_id),
        "time": humantime::format_rfc3339_millis(arrived).to_string(),
        "path": known(&record.path),
        "model": known(&record.model),
        "asked_model": known(&record.asked_model),
        "tenant": record.tenant,
        "priority": record.priority,
        "objective": record.objective,
        "on_time": record.is_on_time,
        "streamed": record.streamed,
        "body_bytes": record.body_bytes,
        "state": record.state(),
        "status": record.status,
        "slow": record.is_slow(),
        "failed": record.is_failed(),
        "why": record.why(),
        "note": record.note,
        "refusal": record.refusal.map(|reason| reason.code()),
        "unpicked": record.unpicked.map(|reason| reason.code()),
        "pod": record.server().map(|server| &server.name),
        "endpoint": record.endpoint,
        "rank": record.rank,
        "prefill": record.prefill.as_ref().map(|prefill| json!({
            "pod": candidate(&prefill.on),
            "rank": prefill.rank,
            "state": record.prefill_state(),
            "duration_ms": prefill.outcome.and_then(|outcome| outcome.duration).map(milliseconds),
        })),
        "wait_ms": milliseconds(record.waited),
        "ttft_ms": record.first_token.map(milliseconds),
        "duration_ms": milliseconds(record.duration),
        "times": record.times,
        "advice": record.times.as_ref().map(advice).unwrap_or_default(),
        "estimated_prompt_tokens": record.prompt_tokens,
        "predicted_cached_tokens": record.predicted_cached_tokens(),
        "input_tokens": record.usage.prompt_tokens,
        "cached_tokens": record.usage.cached_tokens,
        "output_tokens": record.usage.output_tokens,
        "candidates": record.candidates.iter().map(candidate).collect::<Vec<_>>(),
    })
}

fn candidate(candidate: &Candidate) -> Value {
    let round = |cost: f64| (cost * 1e3).round() / 1e3;
    let terms: Map<_, _> =
        candidate.terms.iter().map(|&(term, cost)| (term.name().into(), round(cost).into())).collect();
    json!({
        "name": candidate.name,
        "address": candidate.address,
        "cached_tokens": candidate.cached_tokens,
        "cost": round(candidate.cost),
        "terms": terms,
    })
}

//! The diagnosis, on simulated pools in which one cause of trouble has been planted.
//!
//! `USHER_INCIDENTS=FIRST..END` gives other seeds.

use rayon::prelude::*;
use usher_sim::{
    Interruption,
    harm::{Cause, Incident},
    interrupt,
};

use super::*;
use crate::{
    observe::telemetry::Args,
    scheduler::Observer as _,
    sources::{
        discovery::{Listing, Member},
        scrape::Status,
    },
};

fn seeds() -> std::ops::Range<u64> {
    let given = std::env::var("USHER_INCIDENTS").ok();
    let ends = given.as_deref().and_then(|seeds| seeds.split_once(".."));
    ends.map_or(0..180, |(first, end)| first.parse().unwrap()..end.parse().unwrap())
}

fn diagnose(Incident { workload, setup, after }: &Incident) -> Vec<Finding> {
    let Interruption { state, now, finished } = interrupt(workload, setup, *after);
    let telemetry = Telemetry::new(&Args::default(), None);
    finished.iter().for_each(|(id, tracked, finish)| telemetry.finished(*id, tracked, finish));

    let snapshot = state.picker().snapshot(now);
    let members = snapshot.endpoints.iter();
    let members = members.map(|it| Member { name: it.name.clone(), address: Some(it.address), ..Member::default() });
    let listing = Listing { members: Some(members.collect()), problem: None };
    let caches = |view: &usher_picker::EndpointView| {
        let pod: usize = view.name.strip_prefix("pod-").unwrap().parse().unwrap();
        (view.address, setup.servers[pod].limits.prefix_caching)
    };
    let caches: foldhash::HashMap<_, _> = snapshot.endpoints.iter().map(caches).collect();
    let status = |address| Status { prefix_caching: Some(caches[&address]), ..Status::default() };
    let open = Vec::from_iter(state.requests().iter().map(|(&id, tracked)| (id, tracked.clone())));
    let pool = Pool::new(snapshot, &state.picker().queue(now), &open, &listing, status, now);

    let findings = Findings::new(Vec::new());
    findings.watch(&pool, &telemetry, now);
    findings.last.into_inner()
}

fn names_it(finding: &Finding, cause: Cause) -> bool {
    let has_status = |status| finding.pods.0.values().any(|reason| reason.contains(status));
    finding.model.as_deref() == Some("0")
        && match (cause, &*finding.code) {
            (Cause::Throttling, "pods_failing") => has_status("status 429"),
            (Cause::WrongKey, "pods_failing") => has_status("status 401"),
            (Cause::BrokenPods, "pods_failing")
            | (Cause::Throttling, "pods_refusing")
            | (Cause::WrongKey, "pods_rejecting")
            | (Cause::NoPods, "no_ready_pod")
            | (Cause::SlowPod, "pods_slow")
            | (Cause::Overload, "pool_full" | "queue_stands")
            | (Cause::TightTargets, "targets_out_of_reach")
            | (Cause::SmallCaches, "cache_too_small")
            | (Cause::CachingOff, "prefix_caching_off") => true,
            _ => false,
        }
}

/// Fails if `mistake` finds more than this `share` of the seeds wrong.
fn assert_at_most(share: f64, mistake: impl Fn(u64) -> Option<String> + Sync + Send) {
    let mistakes: Vec<_> = seeds().into_par_iter().filter_map(mistake).collect();
    let summary = format!("{} of {} are wrong:\n{}", mistakes.len(), seeds().count(), mistakes.join("\n"));
    assert!(mistakes.len() as f64 <= share * seeds().count() as f64, "{summary}");
    println!("{summary}");
}

#[test]
fn the_first_finding_names_the_planted_cause() {
    assert_at_most(0.05, |seed| {
        let cause = Cause::ALL[seed as usize % Cause::ALL.len()];
        let incident = Incident::draw(seed, Some(cause));
        let first = diagnose(&incident).into_iter().next();
        let is_right = first.as_ref().is_some_and(|finding| names_it(finding, cause));
        let (change, said) = (incident.setup.changes.last(), first.map(|finding| finding.problem));
        (!is_right).then(|| format!("{seed}: {cause:?}, {change:?}: {said:?}"))
    });
}

#[test]
fn a_sound_pool_has_no_error() {
    assert_at_most(0.01, |seed| {
        let error = diagnose(&Incident::draw(seed, None)).into_iter().find(|it| it.severity == Severity::Error);
        error.map(|error| format!("{seed}: {}", error.problem))
    });
}

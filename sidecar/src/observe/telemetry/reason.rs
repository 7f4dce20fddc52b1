//! Says in a few words why a request went where it did.

use std::time::Duration;

use usher_picker::{Candidate, Term};
use usher_wire::Fallback;

use super::record::Record;

/// A lead in cached tokens that is below this share of the prompt is not worth a mention.
const NOTABLE_SHARE: f64 = 0.05;
const NOTABLE_WAIT: Duration = Duration::from_millis(1);

impl Record {
    /// One short line, such as "92% of the prompt is cached there". It leaves the name of the pod to the caller.
    pub fn why(&self) -> String {
        if let Some(refusal) = self.refusal {
            return format!("refused: {}", refusal.code().replace('_', " "));
        }
        if let Some(fallback) = self.fallback {
            return format!("not picked: {}", excuse(fallback));
        }
        let reason = match (self.candidates.first(), self.endpoint, self.outcome) {
            (None, Some(_), _) => return "picked before this sidecar started".into(),
            (None, None, None) => return "waiting for a pod".into(),
            (None, None, Some(_)) => return "ended before a pod was picked".into(),
            (Some(first), endpoint, _) if endpoint != Some(first.address) => {
                format!("the first choice, {}, could not be reached", first.name)
            }
            _ => why_first(&self.candidates, self.prompt_tokens.unwrap_or(0)),
        };
        if self.waited < NOTABLE_WAIT { reason } else { format!("{reason}; waited {} ms", self.waited.as_millis()) }
    }
}

/// Why the first of `candidates` beat the others.
pub fn why_first(candidates: &[Candidate], prompt_tokens: u32) -> String {
    let [best, second, ..] = candidates else { return "the only pod that can serve it".into() };
    let share = |candidate: &Candidate| (f64::from(candidate.cached_tokens) / f64::from(prompt_tokens.max(1))).min(1.0);
    let warmest = candidates[1..].iter().rev().max_by_key(|rival| rival.cached_tokens).unwrap_or(second);
    if share(warmest) - share(best) >= NOTABLE_SHARE {
        let (name, percent) = (&warmest.name, 100.0 * share(warmest));
        return format!("{}, though {name} has {percent:.0}% cached", advantage(best, warmest).merit());
    }
    match advantage(best, second) {
        term if term.favours_cache() && share(best) - share(second) >= NOTABLE_SHARE => {
            format!("{:.0}% of the prompt is cached there", 100.0 * share(best))
        }
        term => term.merit().into(),
    }
}

/// The term of the cost in which `best` is furthest ahead of `rival`. With no lead in any, a hash decided.
fn advantage(best: &Candidate, rival: &Candidate) -> Term {
    let leads = best.terms.iter().zip(&rival.terms).map(|(&(name, own), (_, other))| (name, other - own));
    let longest = leads.filter(|&(_, lead)| lead > 0.0).max_by(|a, b| a.1.total_cmp(&b.1));
    longest.and_then(|(name, _)| Term::from_name(name)).unwrap_or(Term::Rendezvous)
}

fn excuse(fallback: Fallback) -> &'static str {
    match fallback {
        Fallback::TooLarge => "the body is over the inspection limit",
        Fallback::BufferFull => "Envoy held too many bodies",
        Fallback::SidecarFailed => "the sidecar did not answer in time",
        Fallback::SidecarBypassed => "the sidecar had been failing",
        Fallback::VersionMismatch => "the filter and the sidecar differ in version",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        observe::telemetry::record::tests::{ID, candidate, tracked},
        scheduler::RequestState,
    };

    fn why(tracked: &RequestState) -> String {
        Record::new(ID, tracked, None).why()
    }

    /// Each pod has cached tokens, a queue and a prefill.
    fn pick(pods: &[(u32, f64, f64)], waited_ms: u64) -> RequestState {
        let pod =
            |(&(cached, queue, prefill), port)| candidate(port, cached, &[("queue", queue), ("prefill", prefill)]);
        tracked(pods.iter().zip(1..).map(pod).collect(), waited_ms)
    }

    #[test]
    fn the_reason_is_what_set_the_pod_apart() {
        for (tracked, expected) in [
            (pick(&[(920, 9.0, 8.0), (0, 0.0, 100.0)], 0), "92% of the prompt is cached there"),
            (pick(&[(900, 0.0, 10.0), (900, 50.0, 10.0)], 40), "the shortest queue; waited 40 ms"),
            (pick(&[(0, 0.0, 100.0), (800, 900.0, 20.0)], 0), "the shortest queue, though pod-2 has 80% cached"),
            (pick(&[(0, 0.0, 1.0), (0, 0.0, 1.0)], 0), "a tie among equal pods"),
            (pick(&[(0, 0.0, 1.0)], 0), "the only pod that can serve it"),
        ] {
            assert_eq!(why(&tracked), expected);
        }
    }

    #[test]
    fn a_lead_in_eviction_is_named() {
        let pods = [candidate(1, 0, &[("eviction", 0.0)]), candidate(2, 0, &[("eviction", 9.0)])];
        assert_eq!(why_first(&pods, 1000), "the least to evict");
    }

    #[test]
    fn a_pick_that_was_not_followed_is_not_the_reason() {
        let mut tracked = pick(&[(920, 0.0, 8.0), (0, 0.0, 100.0)], 0);
        tracked.endpoint = Some(candidate(2, 0, &[]).address);
        assert_eq!(why(&tracked), "the first choice, pod-1, could not be reached");
        tracked.fallback = Some(Fallback::SidecarFailed);
        assert_eq!(why(&tracked), "not picked: the sidecar did not answer in time");
    }
}

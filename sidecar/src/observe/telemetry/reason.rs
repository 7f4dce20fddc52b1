//! Says in a few words why a request went where it did.

use std::time::Duration;

use usher_wire::Fallback;

use super::record::Record;
use crate::scheduler::why_first;

const NOTABLE_WAIT: Duration = Duration::from_millis(1);
const ROOM: &str = "a cache with room for its conversation";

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
            (None, None, None) if self.was_deferred => return format!("waiting for {ROOM}"),
            (None, None, None) => return "waiting for a pod".into(),
            (None, None, Some(_)) => return "ended before a pod was picked".into(),
            (Some(first), endpoint, _) if endpoint != Some(first.address) => {
                format!(
                    "the first choice, {}, {}",
                    first.name,
                    if self.retries_failures { "failed" } else { "could not be reached" }
                )
            }
            _ => why_first(&self.candidates, self.prompt_tokens.unwrap_or(0)),
        };
        match self.waited.as_millis() {
            _ if self.waited < NOTABLE_WAIT => reason,
            ms if self.was_deferred => format!("{reason}; waited {ms} ms for {ROOM}"),
            ms => format!("{reason}; waited {ms} ms"),
        }
    }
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
    fn a_wait_for_room_in_a_cache_is_named() {
        let mut tracked = RequestState { was_deferred: true, ..pick(&[(0, 0.0, 1.0)], 900) };
        assert!(why(&tracked).ends_with("; waited 900 ms for a cache with room for its conversation"));
        (tracked.pick, tracked.endpoint) = (None, None);
        assert_eq!(why(&tracked), "waiting for a cache with room for its conversation");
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

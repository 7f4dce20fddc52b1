//! Says in a sentence why a request went where it did, or what it waits for.

use std::time::Duration;

use usher_picker::{Candidate, WaitReason};
use usher_scheduler::why_first;
use usher_wire::Unpicked;

use super::record::Record;

const NOTABLE_WAIT: Duration = Duration::from_millis(1);

impl Record {
    /// One line, such as "92% of the prompt is cached there". It leaves the name of the pod to the caller.
    pub fn why(&self) -> String {
        let reason = match (self.refusal, self.unpicked, self.candidates.first(), self.endpoint) {
            _ if self.has_overflowed => return "it went to its model's overflow".into(),
            (Some(refusal), ..) => format!("refused: {}", refusal.code().replace('_', " ")),
            (_, Some(unpicked), ..) => return format!("not picked: {}", excuse(unpicked)),
            (.., None, Some(_)) => return "it was picked before this sidecar started".into(),
            (.., None, None) if self.outcome.is_none() => return format!("waiting for {}", self.awaited()),
            (.., None, None) => "it ended before a pod was picked".into(),
            (.., Some(first), endpoint) if endpoint != Some(first.address) => {
                let failure = if self.retries_failures { "failed" } else { "could not be reached" };
                format!("the first choice, {}, {failure}", first.name)
            }
            _ => self.why_there(),
        };
        if self.waited < NOTABLE_WAIT || (self.wait_reason.is_none() && self.candidates.is_empty()) {
            return reason;
        }
        format!("{reason}; it waited {} ms for {}", self.waited.as_millis(), self.awaited())
    }

    fn why_there(&self) -> String {
        let tokens = self.prompt_tokens.unwrap_or(0);
        let reason = match self.rank.zip(self.other_rank.as_deref()) {
            None => why_first(&self.candidates, tokens),
            Some((rank, (other, rival))) => {
                let named = |rank, it: &Candidate| Candidate {
                    name: format!("rank {rank} of {}", it.name).into(),
                    ..it.clone()
                };
                let mut ranks: Vec<_> =
                    self.candidates.iter().map(|it| named(rank, it)).chain([named(*other, rival)]).collect();
                ranks[1..].sort_by(|a, b| a.cost.total_cmp(&b.cost));
                format!("on rank {rank}, {}", why_first(&ranks, tokens))
            }
        };
        let Some(Candidate { name, cached_tokens, .. }) = self.prefill.as_ref().map(|prefill| &prefill.on) else {
            return reason;
        };
        let cached = 100.0 * (f64::from(*cached_tokens) / f64::from(tokens.max(1))).min(1.0);
        match self.prefill_state() {
            Some("failed") => format!("its prefill on {name} failed; for decoding, {reason}"),
            _ => format!("{name} does the prefill, with {cached:.0}% of the prompt cached; for decoding, {reason}"),
        }
    }

    fn awaited(&self) -> &'static str {
        let is_over = self.outcome.is_some() || self.endpoint.is_some();
        match if self.was_deferred && is_over { Some(WaitReason::CacheRoom) } else { self.wait_reason } {
            Some(WaitReason::Prefills) => "the prompts ahead of it to be computed",
            Some(WaitReason::Capacity) => "a free slot or free KV cache",
            Some(WaitReason::CacheRoom) => "a cache with room for its conversation",
            Some(WaitReason::Targets) => "a pod where it would make no other request late",
            Some(WaitReason::Waking) => "a sleeping pod to wake",
            Some(_) => "a pod that serves its model",
            // Only the look-up of a model holds a request outside the queue.
            None => "the pods to list their models again",
        }
    }
}

fn excuse(unpicked: Unpicked) -> &'static str {
    match unpicked {
        Unpicked::TooLarge => "the body is over the inspection limit",
        Unpicked::BufferFull => "Envoy held too many bodies",
        Unpicked::SidecarFailed => "the sidecar did not answer in time",
        Unpicked::SidecarBypassed => "the sidecar had been failing",
        Unpicked::VersionMismatch => "the filter and the sidecar differ in version",
    }
}

#[cfg(test)]
mod tests {
    use usher_scheduler::RequestState;

    use super::*;
    use crate::observe::telemetry::record::tests::{ID, candidate, tracked};

    fn why(tracked: &RequestState) -> String {
        Record::new(ID, tracked, None).why()
    }

    /// Each pod has cached tokens, a queue and a prefill.
    fn pick(pods: &[(u32, f64, f64)], waited_ms: u64) -> RequestState {
        let pod = |(&(cached, queue, prefill), port)| {
            candidate(port, cached, &[(usher_picker::Term::Queue, queue), (usher_picker::Term::Prefill, prefill)])
        };
        tracked(pods.iter().zip(1..).map(pod).collect(), waited_ms)
    }

    #[test]
    fn the_reason_is_what_set_the_pod_apart_from_a_rival_that_it_names() {
        for (pods, expected) in [
            (&[(920, 9.0, 8.0), (0, 0.0, 100.0)][..], "92% of the prompt is cached there"),
            (
                &[(900, 5.0, 10.0), (900, 50.0, 10.0), (0, 0.0, 100.0)],
                "the queue is shorter there than on pod-2, the next best",
            ),
            (
                &[(0, 0.0, 100.0), (800, 900.0, 20.0)],
                "the queue is shorter there than on pod-2, which has 80% of the prompt cached",
            ),
            (&[(0, 0.0, 1.0), (0, 0.0, 1.0)], "chance broke the tie with pod-2, the next best"),
            (&[(0, 0.0, 1.0)], "no other pod was a candidate"),
        ] {
            assert_eq!(why(&pick(pods, 0)), expected);
        }
    }

    #[test]
    fn a_pod_that_won_in_spite_of_its_cost_is_not_praised_for_a_term() {
        let cheaper_second = pick(&[(0, 5.0, 100.0), (0, 9.0, 10.0)], 0);
        assert_eq!(why(&cheaper_second), "that pod was due a trial request, or the cheaper pod-2 is ejected or full");
        let cheaper_third = pick(&[(0, 5.0, 100.0), (0, 9.0, 100.0), (900, 9.0, 10.0)], 0);
        assert_eq!(why(&cheaper_third), "pod-3 has 90% of the prompt cached, but is ejected or full");
    }

    #[test]
    fn a_wait_is_named_while_it_lasts_and_afterwards() {
        let mut tracked = RequestState { wait_reason: Some(WaitReason::Capacity), ..pick(&[(0, 0.0, 1.0)], 900) };
        assert!(why(&tracked).ends_with("; it waited 900 ms for a free slot or free KV cache"));
        tracked.was_deferred = true;
        assert!(why(&tracked).ends_with("; it waited 900 ms for a cache with room for its conversation"));
        (tracked.pick, tracked.endpoint) = (None, None);
        assert_eq!(why(&tracked), "waiting for a free slot or free KV cache");
    }

    #[test]
    fn a_pick_that_was_not_followed_is_not_the_reason() {
        let mut tracked = pick(&[(920, 0.0, 8.0), (0, 0.0, 100.0)], 0);
        tracked.endpoint = Some(candidate(2, 0, &[]).address);
        assert_eq!(why(&tracked), "the first choice, pod-1, could not be reached");
        tracked.unpicked = Some(Unpicked::SidecarFailed);
        assert_eq!(why(&tracked), "not picked: the sidecar did not answer in time");
    }
}

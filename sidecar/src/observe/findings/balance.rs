//! Load that lies unevenly, or that the gateway does not know of. Both come and go, so only what lasts is a finding.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    finding::{Culprits, Finding},
    scope::Scope,
};
use crate::{observe::telemetry::Endpoint, sources::replicas::Sharing};

const LASTING: Duration = Duration::from_secs(9);
/// A pod is overloaded with this many times the requests of its median peer, and so many more.
const FACTOR: f64 = 3.0;
const MARGIN: f64 = 8.0;
/// Requests from elsewhere matter from this number, and from this share of all.
const SOME_UNSEEN: u32 = 2;
const UNSEEN_SHARE: f64 = 0.25;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Sign {
    Overloaded(Option<SocketAddr>),
    /// On the pods of this model.
    Unseen(Option<Arc<str>>),
}

/// Since when each thing has been seen at every look.
#[derive(Debug, Default)]
pub struct Balance {
    since: HashMap<Sign, Instant>,
    last_look: Option<Instant>,
}

impl Balance {
    pub fn watch(&mut self, scopes: &[Scope], now: Instant) {
        let overloaded = scopes.iter().flat_map(overloaded).map(|(pod, _)| Sign::Overloaded(pod.address));
        let unseen = scopes.iter().filter_map(|it| unseen_requests(it).map(|_| Sign::Unseen(it.model.cloned())));
        let dated = |sign: Sign| (sign.clone(), self.since.get(&sign).copied().unwrap_or(now));
        self.since = overloaded.chain(unseen).map(dated).collect();
        self.last_look = Some(now);
    }

    pub fn find(&self, scope: &Scope, sharing: Option<Sharing>) -> Vec<Finding> {
        self.unseen(scope, sharing).into_iter().chain(self.lopsided(scope)).collect()
    }

    fn has_lasted(&self, sign: &Sign) -> bool {
        self.since.get(sign).is_some_and(|&since| self.last_look >= Some(since + LASTING))
    }

    fn lopsided(&self, scope: &Scope) -> Option<Finding> {
        let mut pods = overloaded(scope);
        pods.retain(|(pod, _)| self.has_lasted(&Sign::Overloaded(pod.address)));
        let &(first, usual) = pods.first()?;
        let against = format!("against {usual:.0} on a usual pod");
        let problem = |names| format!("The pool is lopsided: {:.0} requests on {names}, {against}.", load(first));
        let fix = "Look for clients that call a pod directly or name one in a header, for an adapter that only some pods \
                   have, and for a slow GPU.";
        let reason =
            |&(pod, _): &(&Endpoint, f64)| (pod.name.clone(), format!("it has {:.0} requests, {against}", load(pod)));
        pods.iter().map(reason).collect::<Culprits>().warning("lopsided", problem, fix)
    }

    fn unseen(&self, scope: &Scope, sharing: Option<Sharing>) -> Option<Finding> {
        let fix = match sharing {
            Some(Sharing { received: 1.., .. } | Sharing { is_up: false, failures: 1.., .. }) => return None,
            Some(_) => "No other replica writes to this one's store. Give all the same --state-url and the same pool.",
            None => {
                "If there are other replicas, give all the same --state-url. Send other clients through the gateway."
            }
        };
        let unseen = unseen_requests(scope).filter(|_| self.has_lasted(&Sign::Unseen(scope.model.cloned())))?;
        let problem = format!(
            "The pods{} have {unseen} requests that this gateway knows nothing of, so it misjudges their caches.",
            scope.suffix
        );
        Some(Finding::warning("replicas_share_nothing", problem, fix))
    }
}

/// A pod's requests for each of its engines, by whichever count is higher.
fn load(pod: &Endpoint) -> f64 {
    f64::from(pod.in_flight.max(pod.reported_requests()).unwrap_or(0)) / pod.ranks.len().max(1) as f64
}

/// The pods that have far more requests than their peers, each with the median of those.
fn overloaded<'a>(scope: &Scope<'a>) -> Vec<(&'a Endpoint, f64)> {
    let mut pods: Vec<_> = scope.serving().collect();
    pods.sort_by_key(|pod| pod.role.name());
    let mut found = Vec::new();
    for peers in pods.chunk_by_mut(|a, b| a.role == b.role).filter(|peers| peers.len() > 1) {
        peers.sort_by(|a, b| load(b).total_cmp(&load(a)));
        let usual = load(peers[peers.len() / 2]);
        found.extend(peers.iter().take_while(|pod| load(pod) >= FACTOR * usual + MARGIN).map(|&pod| (pod, usual)));
    }
    found
}

/// How many more requests the engines report than are known to be in flight, if that is many.
fn unseen_requests(scope: &Scope) -> Option<u32> {
    let counts = scope.serving().filter_map(|pod| pod.reported_requests().zip(pod.in_flight));
    let (reported, known) =
        counts.fold((0_u32, 0_u32), |sums, (reported, known)| (sums.0.saturating_add(reported), sums.1 + known));
    let unseen = reported.checked_sub(known)?;
    // The engines' counts are older than the gateway's, so the two differ by chance.
    let by_chance = 2 * known.isqrt();
    (unseen >= SOME_UNSEEN + by_chance && f64::from(unseen) >= UNSEEN_SHARE * f64::from(reported)).then_some(unseen)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::observe::telemetry::Pool;

    /// Each pod has a role and requests, all of which are this gateway's.
    fn pool(pods: &[(&str, u32)]) -> Pool {
        let pod = |(&(role, requests), port): (&(&str, u32), u16)| {
            let (name, address) = (format!("p{port}"), format!("10.0.0.1:{port}"));
            let pod = json!({"name": name, "address": address, "state": "ready", "role": role, "in_flight": requests,
                             "running": requests, "custom": {}});
            serde_json::from_value(pod).unwrap()
        };
        Pool { endpoints: pods.iter().zip(1..).map(pod).collect(), ..Pool::default() }
    }

    /// What is found after a look at each pool, five seconds apart.
    fn problems(pools: &[&Pool]) -> Vec<String> {
        let (mut balance, start) = (Balance::default(), Instant::now());
        pools
            .iter()
            .zip(0..)
            .for_each(|(pool, look)| balance.watch(&Scope::all(pool, &[], 1.0), start + look * Duration::from_secs(5)));
        balance
            .find(&Scope::all(pools[pools.len() - 1], &[], 1.0)[0], None)
            .into_iter()
            .map(|finding| finding.problem)
            .collect()
    }

    #[test]
    fn only_a_lasting_difference_between_peers_is_lopsided() {
        let even = pool(&[("decode", 30), ("decode", 20), ("prefill", 1), ("prefill", 0), ("prefill", 0)]);
        let uneven = pool(&[("decode", 1), ("decode", 30), ("decode", 29), ("decode", 0)]);
        assert_eq!(problems(&[&even, &even, &even]), [""; 0]);
        assert_eq!(problems(&[&uneven, &even, &uneven, &uneven]), [""; 0]);
        let expected = "The pool is lopsided: 30 requests on p2 and p3, against 1 on a usual pod.";
        assert_eq!(problems(&[&uneven, &uneven, &uneven]), [expected]);
    }
}

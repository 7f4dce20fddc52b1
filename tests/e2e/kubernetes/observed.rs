//! What an operator can see of a gateway's pool.

use std::{collections::BTreeSet, net::SocketAddr};

use serde_json::Value;
use usher_harness::{Gateway, chat, eventually, get, until};

pub trait Observed {
    /// The lines of the sidecar's log that have this message.
    fn lines(&self, message: &str) -> Vec<Value>;
    async fn problem(&self) -> Option<String>;
    /// Waits until the debug endpoint and `/readyz` both name the problem.
    async fn reports(&self, problem: &str);
    /// The endpoints that may get requests.
    async fn pool(&self) -> BTreeSet<SocketAddr>;
    /// Waits until exactly these may get requests, and checks that no other does.
    async fn routes_to(&self, addresses: &[SocketAddr]);
}

impl Observed for Gateway {
    fn lines(&self, message: &str) -> Vec<Value> {
        let log = self.sidecar.log();
        log.lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .filter(|line: &Value| line["message"] == message)
            .collect()
    }

    async fn problem(&self) -> Option<String> {
        get(self.debug, "/debug/endpoints").await.json()["problem"].as_str().map(Into::into)
    }

    async fn reports(&self, problem: &str) {
        until(&format!("the problem {problem:?}"), async || {
            self.problem().await.is_some_and(|text| text.contains(problem))
                && get(self.metrics, "/readyz").await.text().contains(problem)
        })
        .await;
    }

    async fn pool(&self) -> BTreeSet<SocketAddr> {
        let rows = self.endpoints().await.into_iter().filter(|row| row["state"] != "excluded");
        rows.map(|row| row["address"].as_str().unwrap().parse().unwrap()).collect()
    }

    async fn routes_to(&self, addresses: &[SocketAddr]) {
        let expected: BTreeSet<_> = addresses.iter().copied().collect();
        until(&format!("the pool to be {expected:?}"), async || self.pool().await == expected).await;
        if expected.is_empty() {
            return assert_eq!(self.post(&chat(["hello"])).await.status, 503);
        }
        // On a busy machine Envoy may read its new list late.
        let members = async || self.envoy_stat("cluster.usher_pool.membership_total").await as usize;
        until("Envoy to have the pool", async || members().await == expected.len()).await;
        let first = async || Some(self.post(&chat(["first"])).await).filter(|reply| reply.status == 200);
        eventually("a request to be served", first).await;
        for turn in 0..8 {
            let pod = self.post(&chat([format!("{turn} is unlike the other prompts")])).await.pod();
            assert!(expected.contains(&pod), "{pod} is not among {expected:?}");
        }
    }
}

//! Traffic through two gateways, with a real Envoy, API server and Valkey, while everything around them fails.
//!
//! The seed fixes the requests, the order of the faults, and the request at which each begins.

mod faults;
mod pod;
mod traffic;

use std::{collections::BTreeSet, fmt, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use serde_json::Value;
use tokio::sync::{Mutex, watch};
use usher_harness::{
    Gateway, chat,
    control_plane::{ControlPlane, pod_addresses},
    eventually, until,
    valkey::Valkey,
};

use self::{
    faults::{APP, Cue, PodFault, Pool, ServiceFault, SidecarFault},
    traffic::{Failure, Fate},
};

const PODS: usize = 4;
/// A round has each fault once, three at a time.
const ACTS_PER_ROUND: u64 = 4;

#[derive(Clone, Copy)]
pub struct Plan {
    pub seed: u64,
    pub rounds: u64,
    pub requests: u64,
    pub longest_fault: Duration,
}

#[derive(Default)]
pub struct Report {
    whole: u64,
    left: u64,
    /// All of them on a pod while it was made to fail.
    failed: u64,
    failed_open: u64,
    /// After each round, the resident bytes of the sidecar that is never killed and of the two Envoys.
    pub memory: Vec<[u64; 3]>,
}

/// Panics if a request fails without excuse, if a reply is altered, or if anything is still counted at the end.
pub async fn run(plan: Plan) -> Report {
    let mut stage = Stage::set(plan).await;
    let (mut rng, mut report, mut failures) = (Rng::with_seed(plan.seed), Report::default(), Vec::new());
    let boundary = |act: u64| plan.requests * act / (plan.rounds * ACTS_PER_ROUND);
    for round in 0..plan.rounds {
        let (mut sidecar, mut service, mut pod) = (SidecarFault::ALL, ServiceFault::ALL, PodFault::ALL);
        rng.shuffle(&mut sidecar);
        rng.shuffle(&mut service);
        rng.shuffle(&mut pod);
        for (act, ((sidecar, service), pod)) in
            (round * ACTS_PER_ROUND..).zip(sidecar.into_iter().zip(service).zip(pod))
        {
            eprintln!("Request {}: sidecar {sidecar:?}, {service:?}, pod {pod:?}", boundary(act));
            for fate in stage.act(boundary(act)..boundary(act + 1), (sidecar, service, pod), &mut rng).await {
                match fate {
                    Fate::Whole => report.whole += 1,
                    Fate::Left => report.left += 1,
                    Fate::Failed(failure) => failures.push(failure),
                }
            }
        }
        stage.recovers().await;
        let [first, second] = [&stage.gateways[0], &stage.gateways[1]];
        report.memory.push([&second.sidecar, &first.envoy, &second.envoy].map(|process| process.resident_bytes()));
    }
    stage.assert_excused(&failures).await;
    report.failed = failures.len() as u64;
    report.failed_open = join_all(stage.gateways.iter().map(Gateway::failed_open)).await.into_iter().sum();
    assert!(report.failed_open > 0 && report.left > 0, "the faults missed the traffic: {report}");
    report
}

struct Stage {
    plan: Plan,
    gateways: Vec<Gateway>,
    pool: Pool,
    store: Valkey,
    /// Held while the API server is down, and while it is needed.
    plane: Mutex<ControlPlane>,
}

impl Stage {
    async fn set(plan: Plan) -> Self {
        let (plane, store) = tokio::join!(ControlPlane::start(), Valkey::start());
        let addresses = pod_addresses(PODS + plan.rounds as usize);
        let flags = [
            format!("--endpoint-selector=app={APP}"),
            format!("--endpoint-target-ports={}", addresses[0].port()),
            format!("--state-url={}", store.url()),
            "--pool-namespace=chaos".into(),
        ];
        let pool = Pool::start(plane.namespace("chaos").await, addresses, PODS).await;
        let builder = Gateway::builder().real_timeout().workers(2).init(["--access-log"]);
        let builder = builder.serve(flags).env("KUBECONFIG", plane.kubeconfig());
        let gateways = join_all([builder.clone().start(), builder.start()]).await;
        Self { plan, gateways, pool, store, plane: plane.into() }
    }

    async fn act(
        &mut self,
        serials: std::ops::Range<u64>,
        (sidecar, service, pod): (SidecarFault, ServiceFault, PodFault),
        rng: &mut Rng,
    ) -> Vec<Fate> {
        let (progress, count) = (watch::Sender::new(0), serials.end - serials.start);
        let [first, second, third] = [(); 3].map(|()| {
            let start = rng.u64(count / 10..count / 2);
            Cue { progress: progress.subscribe(), requests: start..start + count / 3, longest: self.plan.longest_fault }
        });
        let entrances: Vec<_> = self.gateways.iter().map(|gateway| gateway.listen).collect();
        let (fates, ..) = tokio::join!(
            traffic::play(self.plan.seed, serials, &entrances, &progress),
            sidecar.inflict(&mut self.gateways, first),
            service.inflict(&self.plane, &mut self.store, second),
            self.pool.suffer(pod, rng.usize(..PODS), &self.plane, third),
        );
        fates
    }

    /// Each gateway comes to know the pool, picks again, and counts nothing.
    async fn recovers(&mut self) {
        let pods: BTreeSet<_> = self.pool.pods.iter().map(|pod| pod.address.to_string()).collect();
        for gateway in &self.gateways {
            until("the gateway to know the pool", async || {
                let rows = gateway.endpoints().await;
                rows.iter().filter_map(|row| row["address"].as_str().map(String::from)).collect::<BTreeSet<_>>() == pods
            })
            .await;
            until("a request to be picked for", async || {
                let before = gateway.failed_open().await;
                assert_eq!(gateway.post(&chat(["Hello"])).await.status, 200);
                gateway.failed_open().await == before
            })
            .await;
        }
        for gateway in &self.gateways {
            gateway.settled().await;
            let active = async || gateway.envoy_stat("http.usher.downstream_rq_active").await;
            until("Envoy to hold no request", async || active().await == 0).await;
            assert!(!gateway.sidecar.log().contains("panicked"));
        }
        self.pool.leaving.clear();
    }

    /// By Envoy's account, each was on a pod while that was made to fail. To have found no pod is no excuse.
    async fn assert_excused(&self, failures: &[Failure]) {
        let records = eventually("each failure to be in the access log", async || {
            let log: String = self.gateways.iter().map(|gateway| gateway.envoy.log()).collect();
            let records = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
            let records: foldhash::HashMap<_, _> =
                records.filter_map(|record| Some((record["request_id"].as_str()?.to_owned(), record))).collect();
            failures.iter().map(|failure| records.get(&failure.id).cloned()).collect::<Option<Vec<_>>>()
        })
        .await;
        let excused = |Failure { lifetime, .. }: &Failure, record: &Value| {
            let mut harms = self.pool.harms.iter().filter(|(address, _)| record["endpoint"] == address.to_string());
            !record["flags"].as_str().unwrap().contains("URX")
                && harms.any(|(_, spell)| spell.start <= lifetime.end && lifetime.start <= spell.end)
        };
        let wronged = failures.iter().zip(&records).filter(|(failure, record)| !excused(failure, record));
        let wronged: Vec<_> = wronged.map(|(failure, record)| format!("{}: {record}", failure.what)).collect();
        assert!(
            wronged.is_empty(),
            "{} requests failed:\n{}",
            wronged.len(),
            wronged[..wronged.len().min(9)].join("\n")
        );
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { whole, left, failed, failed_open, memory } = self;
        writeln!(f, "{whole} whole replies, {left} clients left, {failed} failed on a pod that was made to fail")?;
        writeln!(f, "{failed_open} requests went on without a pick")?;
        let megabytes: Vec<_> = memory.iter().map(|round| round.map(|bytes| bytes / 1_000_000)).collect();
        write!(f, "MB after each round (sidecar, Envoy, Envoy): {megabytes:?}")
    }
}

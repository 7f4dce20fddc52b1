//! The routers that are compared, each on its recommended settings.

use std::{any::Any, fmt, net::SocketAddr, time::Duration};

use serde_json::{Value, json};
use usher_harness::{Gateway, extproc::Host, go_picker::GoPicker, peers::Peer};
use usher_sim::Slo;

use crate::scale::{PREFILL_MS_PER_TOKEN, PREFILL_MS_PER_TOKEN_PAIR, Scale};

pub const USHER: &str = "usher";
pub const GO_PICKER: &str = "go-picker";
pub const NAMES: [&str; 5] = [USHER, GO_PICKER, "sglang-router", "smg", "envoy"];

/// The Go picker's default, in the model's time.
const MAX_TTFT_PENALTY_MS: f64 = 18_000.0;
/// smg's defaults, in seconds of the model's time.
const SMG_PERIODS: [(&str, f64); 2] = [("load-monitor-interval", 10.0), ("worker-warmup-secs", 60.0)];

/// What a router does past capacity. Only the Go picker can keep a request waiting for less than a second, which it does
/// for half of the time that a first token may take.
#[derive(Clone, Copy)]
pub enum FlowControl {
    Default,
    /// usher refuses what would be late.
    Targets(Slo),
    /// It refuses past so many requests for each pod.
    Cap(usize, Slo),
    /// It refuses while the pods' metrics are past its own thresholds.
    ByMetrics(Slo),
}

impl fmt::Display for FlowControl {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => out.write_str("its default"),
            Self::Targets(_) => out.write_str("targets"),
            Self::Cap(cap, _) => write!(out, "{cap} for each pod"),
            Self::ByMetrics(_) => out.write_str("by metrics"),
        }
    }
}

impl FlowControl {
    fn usher_config(self) -> Value {
        let Self::Targets(slo) = self else { return json!({}) };
        let [ttft, per_1k, tpot] = [slo.ttft, slo.ttft_per_1k, slo.tpot].map(|time| format!("{}us", time.as_micros()));
        let chat = json!({"ttft": ttft, "ttftPer1k": per_1k, "tpot": tpot, "whenLate": "refuse"});
        json!({"objectives": {"chat": chat}, "defaultObjective": "chat"})
    }

    /// Its detector of saturation, and how long a request may wait.
    fn of_go_picker(self) -> Option<(Value, Duration)> {
        match self {
            Self::Cap(cap, slo) => {
                Some((json!({"type": "concurrency-detector", "parameters": {"maxConcurrency": cap}}), slo.ttft / 2))
            }
            Self::ByMetrics(slo) => Some((json!({"type": "utilization-detector"}), slo.ttft / 2)),
            Self::Default | Self::Targets(_) => None,
        }
    }

    fn flags(self, peer: Peer, pods: usize) -> Vec<String> {
        match self {
            Self::Cap(cap, _) => {
                let mut flags = vec![format!("--max-concurrent-requests={}", cap * pods), "--queue-size=0".into()];
                // Its cap is a bucket, which would otherwise also fill at that many requests a second.
                flags.extend((peer == Peer::SglangRouter).then(|| "--rate-limit-tokens-per-second=1".into()));
                flags
            }
            Self::ByMetrics(_) => vec!["--worker-overload-shed".into(), "--load-monitor-interval=1".into()],
            Self::Default | Self::Targets(_) => Vec::new(),
        }
    }
}

pub struct Router {
    pub address: SocketAddr,
    gateway: Option<Gateway>,
    _processes: Box<dyn Any>,
}

pub fn peer(name: &str) -> Option<Peer> {
    Peer::ALL.into_iter().find(|peer| peer.name().starts_with(name))
}

impl Router {
    pub async fn start(name: &str, pods: &[SocketAddr], scale: Scale, control: FlowControl) -> Self {
        let (address, gateway, processes): (_, _, Box<dyn Any>) = match name {
            USHER => {
                let gateway = Gateway::builder()
                    .endpoints(pods.to_vec())
                    .config(control.usher_config())
                    .real_timeout()
                    .start()
                    .await;
                (gateway.listen, Some(gateway), Box::new(()))
            }
            GO_PICKER => {
                // Its guide has the operator measure the speed of prefill, here that of a prompt of 8,192 tokens.
                let per_second = 1e3 / (PREFILL_MS_PER_TOKEN + PREFILL_MS_PER_TOKEN_PAIR * 4096.0);
                let affinity = json!({
                    "peakPrefillThroughput": per_second * scale.time / f64::from(scale.tokens),
                    "maxTTFTPenaltyMs": MAX_TTFT_PENALTY_MS / scale.time,
                });
                let picker = GoPicker::calibrated(pods, affinity, control.of_go_picker()).await;
                let proxy = Host::default().start(picker.grpc).await;
                (proxy.listen, None, Box::new((picker, proxy)))
            }
            _ => {
                let peer = peer(name).unwrap_or_else(|| panic!("the routers are {NAMES:?}"));
                let period = |(flag, seconds): (&str, f64)| format!("--{flag}={}", (seconds / scale.time) as u32);
                let mut flags = if peer == Peer::Smg { SMG_PERIODS.map(period).into() } else { Vec::new() };
                flags.extend(control.flags(peer, pods.len()));
                let router = peer.start_with(pods, &flags).await;
                (router.address, None, Box::new(router))
            }
        };
        Self { address, gateway, _processes: processes }
    }

    /// The shares of usher's predictions that were within 15% and within 40%.
    pub async fn print_prediction_errors(&self, workload: &str) {
        let Some(gateway) = &self.gateway else { return };
        for time in ["ttft", "tpot"] {
            let name = format!("usher_{time}_prediction_error_ratio_bucket");
            let within = async |bound: &str| gateway.metric_of(&name, &[&format!("le=\"{bound}\"")]).await;
            let all = within("+Inf").await;
            let [close, near] = [within("0.15").await, within("0.4").await].map(|count| 100.0 * count / all);
            println!(
                "{workload}: of {all} predictions of {time}, {close:.0}% were within 15% and {near:.0}% within 40%"
            );
        }
    }

    /// Requests that usher let go without a pick, as it does when the machine is too busy.
    pub async fn failed_open(&self) -> u64 {
        match &self.gateway {
            Some(gateway) => gateway.failed_open().await,
            None => 0,
        }
    }
}

//! The routers that are compared, each on its recommended settings.

use std::{any::Any, net::SocketAddr};

use serde_json::json;
use usher_harness::{Gateway, extproc::Host, go_picker::GoPicker, peers::Peer};

use crate::scale::{PREFILL_MS_PER_TOKEN, PREFILL_MS_PER_TOKEN_PAIR, Scale};

pub const USHER: &str = "usher";
pub const GO_PICKER: &str = "go-picker";
pub const NAMES: [&str; 5] = [USHER, GO_PICKER, "sglang-router", "smg", "envoy"];

/// The Go picker's default, in the model's time.
const MAX_TTFT_PENALTY_MS: f64 = 18_000.0;
/// smg's defaults, in seconds of the model's time.
const SMG_PERIODS: [(&str, f64); 2] = [("load-monitor-interval", 10.0), ("worker-warmup-secs", 60.0)];

pub struct Router {
    pub address: SocketAddr,
    gateway: Option<Gateway>,
    _processes: Box<dyn Any>,
}

pub fn peer(name: &str) -> Option<Peer> {
    Peer::ALL.into_iter().find(|peer| peer.name().starts_with(name))
}

impl Router {
    pub async fn start(name: &str, pods: &[SocketAddr], scale: Scale) -> Self {
        let (address, gateway, processes): (_, _, Box<dyn Any>) = match name {
            USHER => {
                let gateway = Gateway::builder().endpoints(pods.to_vec()).real_timeout().start().await;
                (gateway.listen, Some(gateway), Box::new(()))
            }
            GO_PICKER => {
                // Its guide has the operator measure the speed of prefill, here that of a prompt of 8,192 tokens.
                let per_second = 1e3 / (PREFILL_MS_PER_TOKEN + PREFILL_MS_PER_TOKEN_PAIR * 4096.0);
                let affinity = json!({
                    "peakPrefillThroughput": per_second * scale.time / f64::from(scale.tokens),
                    "maxTTFTPenaltyMs": MAX_TTFT_PENALTY_MS / scale.time,
                });
                let picker = GoPicker::calibrated(pods, affinity).await;
                let proxy = Host::default().start(picker.grpc).await;
                (proxy.listen, None, Box::new((picker, proxy)))
            }
            _ => {
                let peer = peer(name).unwrap_or_else(|| panic!("the routers are {NAMES:?}"));
                let period = |(flag, seconds): (&str, f64)| format!("--{flag}={}", (seconds / scale.time) as u32);
                let flags = if peer == Peer::Smg { SMG_PERIODS.map(period).into() } else { Vec::new() };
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

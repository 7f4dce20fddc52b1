//! How the modelled engine and its traffic are shrunk, so that two cores can run three real servers.

use std::{any::Any, net::SocketAddr, time::Duration};

use http::Method;
use usher_harness::{
    client,
    process::argument,
    sglang::Sglang,
    vllm::{BLOCK_TOKENS, Vllm},
};
use usher_sim::engine::{Hardware, Limits};

// The stubbed forward pass, in milliseconds: about that of an 8B model on one H100.
const STEP_MS: f64 = 7.0;
pub const PREFILL_MS_PER_TOKEN: f64 = 0.025;
pub const PREFILL_MS_PER_TOKEN_PAIR: f64 = 1e-6;
const DECODE_MS_PER_SEQUENCE: f64 = 0.005;
const DECODE_MS_PER_CONTEXT_TOKEN: f64 = 6e-5;

/// `vllm` or `sglang`.
pub fn engine() -> String {
    argument("engine").unwrap_or("vllm".into())
}

pub struct Server {
    pub address: SocketAddr,
    reset_path: &'static str,
    _process: Box<dyn Any>,
}

pub async fn empty_caches(servers: &[Server]) {
    for server in servers {
        let request = client::request(Method::POST, server.reset_path, &[], client::full(""));
        assert_eq!(client::send(server.address, request).await.status, 200);
    }
}

#[derive(Clone, Copy)]
pub struct Scale {
    /// Each real token, of a prompt or of a response, stands for so many of the model's.
    pub tokens: u32,
    /// Each real second stands for so many of the model's.
    pub time: f64,
    pub kv_tokens: u64,
}

impl Scale {
    pub fn of_reference() -> Self {
        Self { tokens: 16, time: 8.0, kv_tokens: Hardware::default().kv_tokens }
    }

    pub fn real_tokens(self, tokens: u32) -> u32 {
        ((tokens + self.tokens / 2) / self.tokens).max(1)
    }

    pub fn real_time(self, time: Duration) -> Duration {
        time.div_f64(self.time)
    }

    /// A real step stands for `tokens` of the model's, so the real batch has the model's size.
    pub async fn start_server(self) -> Server {
        let (one, two) = (f64::from(self.tokens), f64::from(self.tokens).powi(2));
        let costs = [
            STEP_MS * one,
            PREFILL_MS_PER_TOKEN * one,
            PREFILL_MS_PER_TOKEN_PAIR * two,
            DECODE_MS_PER_SEQUENCE * one,
            DECODE_MS_PER_CONTEXT_TOKEN * two,
        ];
        let costs = costs.map(|cost| (cost / self.time).to_string()).join(",");
        let (limits, blocks) = (Limits::default(), self.kv_tokens / u64::from(self.tokens * BLOCK_TOKENS));
        if engine() == "sglang" {
            let flags = [
                format!("--max-total-tokens={}", blocks * u64::from(BLOCK_TOKENS)),
                format!("--chunked-prefill-size={}", limits.batch_tokens),
                format!("--max-running-requests={}", limits.slots),
                "--context-length=16384".into(),
            ];
            let variables = [("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "1"), ("NO_GPU_COSTS", &costs)];
            let server = Sglang::start(&flags.each_ref().map(String::as_str), &variables).await;
            return Server {
                address: server.address,
                reset_path: "/flush_cache?timeout=60",
                _process: Box::new(server),
            };
        }
        let flags = [
            format!("--num-gpu-blocks-override={blocks}"),
            format!("--max-num-batched-tokens={}", limits.batch_tokens),
            format!("--max-num-seqs={}", limits.slots),
            "--max-model-len=16384".into(),
            "--disable-uvicorn-access-log".into(),
        ];
        // The second lets its cache be emptied between runs.
        let variables =
            [("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1"), ("VLLM_SERVER_DEV_MODE", "1"), ("NO_GPU_COSTS", &costs)];
        let server = Vllm::with(&flags.each_ref().map(String::as_str), &variables).await;
        Server { address: server.address, reset_path: "/reset_prefix_cache", _process: Box::new(server) }
    }
}

//! What KV events gain, and where they gain nothing.

use usher_picker::Policy;
use usher_sim::{Server, Setup, Summary, Workload, replay};

use crate::{CHAT, Options, PODS};

/// A name, a trace, a load, the CPU tier as a multiple of the cache, and the number of replicas, which share no store.
const ROWS: [(&str, &str, f64, u64, usize); 8] = [
    ("events-chat", CHAT, 2.6, 0, 1),
    ("events-agents", "agents", 40.0, 0, 1),
    ("events-lone-chat", CHAT, 2.6, 0, 3),
    ("events-lone-agents", "agents", 24.0, 0, 3),
    ("offload-chat", CHAT, 2.6, 4, 1),
    ("offload-agents-24", "agents", 24.0, 4, 1),
    ("offload-agents-40", "agents", 40.0, 4, 1),
    ("offload-agents-64", "agents", 64.0, 4, 1),
];

pub fn events(options: &Options) {
    for (name, trace, load, offload, replicas) in ROWS.into_iter().filter(|row| options.wants("events", row.0)) {
        let trace = options.trace(trace);
        let run = |policy, publishes_events| {
            let mut server = Server::default();
            (server.limits.offload_tokens, server.limits.publishes_events) =
                (offload * server.hardware.kv_tokens, publishes_events);
            options.average(|seed| {
                let setup = Setup {
                    servers: vec![server; PODS],
                    replicas,
                    shared_store: false,
                    ..Setup::new(policy, PODS, seed)
                };
                let summary =
                    Summary::of(&replay(&Workload::new(trace, load, PODS, seed), &setup).samples, &Default::default());
                [summary.e2e_mean_ms, summary.ttft_mean_ms]
            })
        };
        let (known, inferred) = (run(Policy::Usher, true), run(Policy::Usher, false));
        let [e2e, ttft] = [0, 1].map(|figure| known[figure] / inferred[figure]);
        print!("{name:<18} load {load:5.2}  against no events: e2e {e2e:.3} ttft {ttft:.3} ({:.0} ms)", known[1]);
        if options.verbose {
            let peers = crate::peers().map(|policy| run(policy, true));
            let best = peers.fold([f64::MAX; 2], |best, peer| [best[0].min(peer[0]), best[1].min(peer[1])]);
            print!("  against the best peer with events: e2e {:.3} ttft {:.3}", known[0] / best[0], known[1] / best[1]);
        }
        println!();
    }
}

//! Deciding for each request whether it gets a prefiller, against always, never, and other routers' pairing rules.

use usher_picker::{Policy, RemotePrefill, Role};
use usher_sim::{Server, Setup, Summary, Workload, replay};

use crate::{CHAT, Options, PODS, mark};

/// A name, a trace, a load, and how many of the pods only prefill.
const ROWS: [(&str, &str, f64, usize); 4] = [
    ("pairs-chat", CHAT, 1.2, 4),
    ("pairs-chat-busy", CHAT, 1.7, 3),
    ("pairs-agents", "agents", 14.0, 4),
    ("pairs-agents-busy", "agents", 24.0, 3),
];
/// In gigabytes a second: 100G RoCE, and 100G TCP at its best and its worst.
const LINK_SPEEDS: [f64; 3] = [12.0, 4.0, 0.55];

pub fn disaggregation(options: &Options) {
    for (name, trace, load, prefillers) in ROWS.into_iter().filter(|row| options.wants("pairs", row.0)) {
        let trace = options.trace(trace);
        for link_speed in LINK_SPEEDS {
            let mut servers = [Server::default(); PODS];
            servers.iter_mut().for_each(|server| server.link_speed = link_speed);
            servers[..prefillers].iter_mut().for_each(|server| server.role = Role::Prefill);
            let run = |policy, remote_prefill| {
                options.average(|seed| {
                    let compute = || {
                        let (workload, setup) =
                            (Workload::new(trace, load, PODS, seed), Setup::new(policy, PODS, seed));
                        let summary = Summary::of(
                            &replay(&workload, &Setup { servers: servers.to_vec(), remote_prefill, ..setup }).samples,
                            &Default::default(),
                        );
                        [summary.e2e_mean_ms, summary.ttft_mean_ms, summary.refused as f64]
                    };
                    let key = format!("{name}-{link_speed}-{policy}-{remote_prefill:?}-{seed}");
                    if policy == Policy::Usher { compute() } else { options.cached(&key, compute) }
                })
            };
            let runs = [
                ("auto", run(Policy::Usher, RemotePrefill::Auto)),
                ("always", run(Policy::Usher, RemotePrefill::Always)),
                ("never", run(Policy::Usher, RemotePrefill::Never)),
                ("llm-d", run(Policy::LlmD, RemotePrefill::Always)),
                ("dynamo", run(Policy::Dynamo, RemotePrefill::Always)),
                ("dynamo, conditional", run(Policy::Dynamo, RemotePrefill::Auto)),
            ];
            let against =
                |others: &[(&str, [f64; 3])]| others.iter().map(|(_, run)| runs[0].1[0] / run[0]).fold(0.0, f64::max);
            let (own, peers) = (against(&runs[1..3]), against(&runs[3..]));
            print!("{name:<17} {link_speed:5} GB/s  e2e against always or never {own:.3} {}", mark(own <= 1.03));
            println!("  against peers {peers:.3} {}", mark(peers < 1.0));
            for (rule, [e2e, ttft, refused]) in runs.iter().filter(|_| options.verbose) {
                println!("    {rule:<20} e2e {e2e:8.0}  ttft {ttft:8.0}  refused {refused:.0}");
            }
        }
    }
}

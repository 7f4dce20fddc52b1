//! What it costs in latency that a pick in a large pool prices only a shortlist.

use usher_picker::{Mechanism, Policy};
use usher_sim::{Setup, Summary, Workload, engine::Hardware, replay};

use crate::{CHAT, Options, mark};

const PODS: usize = 128;

/// A name, a trace, a load for eight pods, and the speed of every second pod.
const CASES: [(&str, &str, f64, f64); 7] = [
    ("chat-light", CHAT, 1.0, 1.0),
    ("chat-busy", CHAT, 2.4, 1.0),
    ("chat-mixed-pool", CHAT, 1.5, 0.4),
    ("agents-light", "agents", 8.0, 1.0),
    ("agents-busy", "agents", 24.0, 1.0),
    ("multi-turn", "multi-turn", 300.0, 1.0),
    ("shared-prefix", "shared-prefix", 25.0, 1.0),
];

pub fn shortlist(options: &Options) {
    for (name, trace, load, speed) in CASES {
        let name = format!("large-{name}");
        if options.rows.is_empty() || !options.wants("large", &name) {
            continue;
        }
        let [e2e, ttft] = options.average(|seed| {
            let workload = Workload::new(options.trace(trace), load * (PODS / crate::PODS) as f64, PODS, seed);
            let run = |without| {
                let mut setup = Setup::new(Policy::Usher, PODS, seed);
                let other = Hardware { prefill_speed: speed, decode_speed: speed, ..Hardware::default() };
                setup.servers.iter_mut().step_by(2).for_each(|server| *server = other.into());
                setup.picker.without = without;
                Summary::of(&replay(&workload, &setup).samples, &Default::default())
            };
            let (few, all) = rayon::join(|| run(None), || run(Some(Mechanism::Shortlist)));
            [few.e2e_mean_ms / all.e2e_mean_ms, few.ttft_mean_ms / all.ttft_mean_ms]
        });
        println!("{name:<22} against pricing all {PODS} pods: e2e {e2e:.3} {} ttft {ttft:.3}", mark(e2e <= 1.02));
    }
}

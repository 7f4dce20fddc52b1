//! The default policy against the best of the others, and three replicas against one.

use usher_picker::Policy;
use usher_sim::{Server, Setup, Summary, Trace, Workload, engine::Hardware, replay};

use crate::{AZURE, CHAT, Options, PODS, mark, overload::capacity};

const BUSY_CHAT: f64 = 2.6;
const NO_TARGET: f64 = f64::INFINITY;

struct Row {
    group: &'static str,
    name: &'static str,
    trace: &'static str,
    load: Load,
    /// The highest ratio allowed for mean end-to-end, mean TTFT and p99 TTFT.
    targets: [f64; 3],
    vary: fn(&mut Setup),
}

enum Load {
    Fixed(f64),
    ShareOfCapacity(f64),
    /// The same share of the varied pool's capacity as busy chat is of the reference pool's.
    AsBusy,
}

fn rows() -> Vec<Row> {
    let main = |name, trace, load, targets| Row { group: "main", name, trace, load, targets, vary: |_| () };
    let robust =
        |name, load, vary| Row { group: "robust", name, trace: CHAT, load, targets: [1.0, NO_TARGET, NO_TARGET], vary };
    let level = [1.05, 1.05, 1.15];
    let other = |name, trace, load| Row { group: "other", ..main(name, trace, load, level) };
    vec![
        main("chat-2.6", CHAT, Load::Fixed(BUSY_CHAT), [0.9, 1.05, 1.1]),
        main("agents-40", "agents", Load::Fixed(40.0), [0.88, 0.9, 2.0]),
        main("chat-1.6", CHAT, Load::Fixed(1.6), level),
        main("agents-24", "agents", Load::Fixed(24.0), level),
        main("shared-13", "shared-prefix", Load::Fixed(13.0), level),
        main("no-sharing", AZURE, Load::ShareOfCapacity(0.9), level),
        other("no-sharing-calm", AZURE, Load::ShareOfCapacity(0.75)),
        other("agents-32", "agents", Load::Fixed(32.0)),
        other("agents-56", "agents", Load::Fixed(56.0)),
        other("multi-turn-200", "multi-turn", Load::Fixed(200.0)),
        other("multi-turn-300", "multi-turn", Load::Fixed(300.0)),
        robust("half-prefill", Load::AsBusy, |setup| {
            setup.servers.iter_mut().for_each(|pod| pod.hardware.prefill_speed = 0.5)
        }),
        robust("double-prefill", Load::AsBusy, |setup| {
            setup.servers.iter_mut().for_each(|pod| pod.hardware.prefill_speed = 2.0)
        }),
        robust("mixed-pool", Load::AsBusy, |setup| {
            setup.servers[..PODS / 2].fill(
                Hardware { prefill_speed: 0.5, decode_speed: 0.6, kv_tokens: 300_000, ..Hardware::default() }.into(),
            );
        }),
        robust("32-pods", Load::Fixed(4.0 * BUSY_CHAT), |setup| setup.servers = setup.servers.repeat(4)),
        robust("no-usage", Load::Fixed(BUSY_CHAT), |setup| setup.usage = false),
        robust("half-streamed", Load::Fixed(BUSY_CHAT), |setup| setup.non_streamed = 0.5),
    ]
}

impl Row {
    fn setup(&self, policy: Policy, seed: u64) -> Setup {
        let mut setup = Setup::new(policy, PODS, seed);
        (self.vary)(&mut setup);
        setup
    }

    fn load(&self, trace: &Trace) -> f64 {
        let reference = [Server::default(); PODS];
        let varied = self.setup(Policy::Usher, 0).servers;
        match self.load {
            Load::Fixed(load) => load,
            Load::ShareOfCapacity(share) => share * capacity(trace, &varied),
            Load::AsBusy => BUSY_CHAT * capacity(trace, &varied) / capacity(trace, &reference),
        }
    }
}

fn run(trace: &Trace, load: f64, setup: &Setup) -> Summary {
    Summary::of(
        &replay(&Workload::new(trace, load, setup.servers.len(), setup.seed), setup).samples,
        &Default::default(),
    )
}

fn latencies(summary: &Summary) -> [f64; 3] {
    [summary.e2e_mean_ms, summary.ttft_mean_ms, summary.ttft_p99_ms]
}

pub fn against_peers(options: &Options) {
    for row in rows().iter().filter(|row| options.wants(row.group, row.name)) {
        let trace = options.trace(row.trace);
        let load = options.cached(row.name, || row.load(trace));
        let seeds = |policy| -> Vec<Summary> {
            let seed = |seed| {
                let compute = || run(trace, load, &row.setup(policy, seed));
                let key = format!("{}-{policy}-{seed}", row.name);
                if policy == Policy::Usher { compute() } else { options.cached(&key, compute) }
            };
            (1..=options.seeds).map(seed).collect()
        };
        let ours = seeds(Policy::Usher);
        let peers: Vec<_> = crate::peers().map(|p| (p, seeds(p))).collect();

        // Each seed is set against the baseline that did best on that figure with that seed.
        let ratios = options.average(|seed| {
            let of = |runs: &[Summary]| latencies(&runs[seed as usize - 1]);
            [0, 1, 2].map(|i| of(&ours)[i] / peers.iter().map(|(_, runs)| of(runs)[i]).fold(f64::MAX, f64::min))
        });
        print!("{:<15} load {load:5.2} ", row.name);
        for ((name, ratio), target) in ["e2e", "ttft", "p99"].into_iter().zip(ratios).zip(row.targets) {
            print!(" {name} {ratio:.3} {}", mark(ratio <= target));
        }
        println!(" refused {}", ours.iter().map(|run| run.refused).sum::<usize>());
        if options.verbose {
            describe(options, Policy::Usher, &ours);
            peers.iter().for_each(|(policy, runs)| describe(options, *policy, runs));
        }
    }
}

fn describe(options: &Options, policy: Policy, runs: &[Summary]) {
    let of = |seed: u64| &runs[seed as usize - 1];
    let [e2e, ttft, p99] = options.average(|seed| latencies(of(seed)));
    let [hit, slo, refused] = options.average(|seed| [of(seed).hit_ratio, of(seed).slo_ratio, of(seed).refused as f64]);
    print!("    {:<14} e2e {e2e:6.0}  ttft {ttft:6.0}  p99 {p99:6.0}", policy.to_string());
    print!("  hit {hit:.3}  slo {slo:.3}  refused {refused:.0}  ttft by size:");
    for class in &runs[0].ttft_by_prompt_size {
        let classes = runs.iter().flat_map(|run| &run.ttft_by_prompt_size);
        let means: Vec<_> = classes.filter(|c| c.min_tokens == class.min_tokens).map(|c| c.ttft_mean_ms).collect();
        print!("  {}k+ {:.0}", class.min_tokens / 1000, means.iter().sum::<f64>() / means.len() as f64);
    }
    println!();
}

pub fn replicas(options: &Options) {
    for (name, trace, load) in [("replicas-chat", CHAT, BUSY_CHAT), ("replicas-agents", "agents", 24.0)] {
        if !options.wants("replicas", name) {
            continue;
        }
        let trace = options.trace(trace);
        let [hit, e2e, lone_hit, lone_e2e] = options.average(|seed| {
            let [one, shared, lone] = [(1, false), (3, true), (3, false)].map(|(replicas, shared_store)| {
                run(trace, load, &Setup { replicas, shared_store, ..Setup::new(Policy::Usher, PODS, seed) })
            });
            let [shared, lone] = [shared, lone].map(|s| [s.hit_ratio / one.hit_ratio, s.e2e_mean_ms / one.e2e_mean_ms]);
            [shared[0], shared[1], lone[0], lone[1]]
        });
        print!("{name:<15} load {load:5.2}  3 against 1, with a store: hit {hit:.3} {}", mark(hit >= 0.95));
        println!(" e2e {e2e:.3} {} without: hit {lone_hit:.3} e2e {lone_e2e:.3}", mark(e2e <= 1.1));
    }
}

//! Scenarios and trials in words. What is as usual goes unsaid.

use std::fmt::{self, Display, Formatter};

use super::{
    scenario::Scenario,
    search::Search,
    traffic::{Arrivals, Traffic},
    trial::{Harm, Trial},
};
use crate::{
    Page, Server,
    replay::{Change, Habits},
};

impl Display for Scenario {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for alike in self.setup.servers.chunk_by(|a, b| a == b) {
            writeln!(out, "pods: {} with {}", alike.len(), server(&alike[0]))?;
        }
        writeln!(out, "traffic: {}", traffic(&self.traffic))?;
        if self.setup.replicas > 1 {
            let store = if self.setup.shared_store { "with" } else { "without" };
            writeln!(out, "gateways: {} {store} a store", self.setup.replicas)?;
        }
        writeln!(
            out,
            "targets, if any: {:.1?} to the first token, {:.1?} for each later one",
            self.slo.ttft, self.slo.tpot
        )?;
        write!(out, "clients: {}", habits(&self.setup.habits))?;
        let change = |Change { at, pod, kind }: &Change| write!(out, "\nat {at:.1?}, pod {pod}: {kind:.2?}");
        self.setup.changes.iter().try_for_each(change)
    }
}

impl Display for Trial {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Self { requests, failed, on_time, .. } = self;
        write!(out, "ratio {:.3}, failed {} against {} of {requests}", self.ratio(), failed[0], failed[1])?;
        if *on_time == [0; 2] { Ok(()) } else { write!(out, ", on time {} against {}", on_time[0], on_time[1]) }
    }
}

impl Display for Search {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let [harmed, severe, intolerable] =
            [Harm::Some, Harm::Severe, Harm::Intolerable].map(|it| 100.0 * self.share(it));
        write!(out, "of {} scenarios, {} repeated, {harmed:.2}% harmed, ", self.scenarios, self.suspects)?;
        write!(out, "{severe:.2}% severely, {intolerable:.2}% intolerably; mean ratio {:.3}", self.mean_ratio)
    }
}

fn list<const N: usize>(phrases: [(bool, String); N]) -> String {
    phrases.into_iter().filter_map(|(applies, phrase)| applies.then_some(phrase)).collect::<Vec<_>>().join(", ")
}

fn server(server: &Server) -> String {
    let Server { hardware, limits, .. } = server;
    let usual = Server::default();
    list([
        (true, hardware.profile.name.clone()),
        (server.model > 0, "a second model".into()),
        (hardware.jitter != usual.hardware.jitter, format!("jitter {:.2}", hardware.jitter)),
        (true, format!("prefill speed {:.2}, decode speed {:.2}", hardware.prefill_speed, hardware.decode_speed)),
        (hardware.kv_tokens != hardware.profile.kv_tokens, format!("a cache of {} tokens", hardware.kv_tokens)),
        (!limits.prefix_caching, "no prefix caching".into()),
        (limits.slots != usual.limits.slots, format!("{} slots", limits.slots)),
        (limits.batch_tokens != usual.limits.batch_tokens, format!("batches of {} tokens", limits.batch_tokens)),
        (limits.publishes_events, "KV events".into()),
        (limits.offload_tokens > 0, "a CPU tier".into()),
        (server.ranks > 1, format!("{} ranks", server.ranks)),
        (!server.delay.is_zero(), format!("a delay of {:.0?}", server.delay)),
        (server.opens_early, "streams that open early".into()),
        (server.page != Page::Full, format!("page {:.1?}", server.page)),
    ])
}

fn traffic(traffic: &Traffic) -> String {
    let Traffic { requests, rate, prompt_tokens, output_tokens, system_prompts, system_tokens, .. } = *traffic;
    list([
        (true, format!("{requests} requests at {rate:.2} a second")),
        (traffic.arrivals != Arrivals::Poisson, format!("arrivals {:?}", traffic.arrivals)),
        (true, format!("{prompt_tokens} tokens in and {output_tokens} out")),
        (traffic.spread > 1.0, format!("up to {} times more or less", traffic.spread)),
        (system_tokens > 0, format!("{system_prompts} system prompts of {system_tokens} tokens")),
        (traffic.turns > 1, format!("{} turns {:.1?} apart", traffic.turns, traffic.pause)),
        (traffic.oversized > 0.0, format!("{:.1}% too long", 100.0 * traffic.oversized)),
        (traffic.non_streamed > 0.0, format!("{:.0}% not streamed", 100.0 * traffic.non_streamed)),
        (traffic.urgent > 0.0, format!("{:.0}% with a high priority", 100.0 * traffic.urgent)),
        (traffic.tenants > 1, format!("{} tenants", traffic.tenants)),
        (traffic.second_model > 0.0, format!("{:.0}% for the second model", 100.0 * traffic.second_model)),
        (!traffic.usage, "no usage in responses".into()),
    ])
}

fn habits(habits: &Habits) -> String {
    list([
        (true, habits.timeout.map_or("no timeout".into(), |timeout| format!("a timeout of {timeout:.1?}"))),
        (habits.retries > 0, format!("{} retries", habits.retries)),
        (habits.poison > 0.0, format!("{:.0}% of requests fail on any pod", 100.0 * habits.poison)),
    ])
}

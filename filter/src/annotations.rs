//! The facts that are left for Envoy's access log and its span. The span closes first, so each is left as soon as it is known.

use usher_wire::{Annotations, Phase, Report};

use crate::{ContextId, Host};

#[derive(Debug, Default)]
pub struct Annotator {
    context: ContextId,
    /// The pick, and the destinations that its pods belong to.
    pick: Option<(Annotations, String)>,
}

impl Annotator {
    pub fn new(host: &mut impl Host, context: ContextId, tenant: Option<&str>, traceparent: Option<&[u8]>) -> Self {
        let this = Self { context, pick: None };
        tenant.into_iter().for_each(|tenant| this.leave(host, "tenant", tenant));
        if let Some(trace_id) = traceparent.and_then(|header| header.get(3..35)) {
            this.leave(host, "trace_id", String::from_utf8_lossy(trace_id));
        }
        this
    }

    pub fn picked(&mut self, host: &mut impl Host, pick: Annotations, destinations: String) {
        self.leave(host, "wait_ms", pick.wait_ms);
        pick.facts.iter().for_each(|(name, value)| self.leave(host, name, value));
        self.pick = Some((pick, destinations));
    }

    pub fn update(&self, host: &mut impl Host, report: &Report) {
        if let Phase::Unrouted(why) = report.phase {
            self.leave(host, "fail_open", why.code());
        }
        if let Some(model) = report.account.as_ref().and_then(|account| account.model.as_deref()) {
            self.leave(host, "model", model);
        }
        if let Some(us) = report.first_byte_us {
            self.leave(host, "ttft_ms", self.pick.as_ref().map_or(0, |(pick, _)| pick.wait_ms) + us / 1000);
        }
        let mut pods = self.pick.iter().flat_map(|(pick, destinations)| destinations.split(',').zip(&pick.pods));
        if let Some((_, pod)) = pods.find(|(address, _)| Some(*address) == report.endpoint.as_deref()) {
            self.leave(host, "pod", pod);
        }
    }

    pub fn ended(&self, host: &mut impl Host, report: &Report) {
        self.update(host, report);
        let ended = report.account.as_ref().zip(report.end.as_ref());
        let Some(counts) = ended.and_then(|(account, end)| account.counts(end, report.prefill.as_ref())) else {
            return;
        };
        let mut estimated = Vec::new();
        for (kind, count) in counts.by_kind() {
            self.leave(host, &format!("{kind}_tokens"), count.tokens);
            estimated.extend(count.is_estimate.then_some(kind));
        }
        if !estimated.is_empty() {
            self.leave(host, "estimated_tokens", estimated.join(","));
        }
    }

    fn leave(&self, host: &mut impl Host, name: &str, value: impl ToString) {
        host.annotate(self.context, &format!("usher_{name}"), &value.to_string());
    }
}

//! The facts that are left for Envoy's access log and its span. The span closes first, so each is left as soon as it is known.

use usher_wire::{
    Annotations, End, Head, Phase, Report, Steps,
    bill::{self, Estimate},
};

use crate::{ContextId, Host};

const TENANT_HEADER: &str = "x-usher-tenant";

#[derive(Debug, Default)]
pub struct Annotator {
    context: ContextId,
    /// The pick, and the destinations that its pods belong to.
    pick: Option<(Annotations, String)>,
    estimate: Estimate,
}

impl Annotator {
    pub fn new(host: &mut impl Host, context: ContextId, head: &Head, trusted_headers: &[String]) -> Self {
        let this = Self { context, ..Self::default() };
        // This names the tenant even while the sidecar is down.
        let names_tenant = |name: &String| name == TENANT_HEADER && trusted_headers.contains(name);
        if let Some((_, tenant)) = head.headers.iter().find(|(name, _)| names_tenant(name)) {
            this.leave(host, "tenant", tenant);
        }
        if let Some(trace_id) = host.request_header(context, "traceparent").as_deref().and_then(|it| it.get(3..35)) {
            this.leave(host, "trace_id", trace_id);
        }
        this
    }

    pub fn picked(&mut self, host: &mut impl Host, pick: Annotations, destinations: String, steps: &Steps) {
        self.leave(host, "wait_ms", pick.wait_ms);
        self.leave(host, "predicted_cached_tokens", pick.predicted_cached_tokens);
        steps.annotations.iter().for_each(|(name, value)| self.leave(host, name, value));
        let (prompt_tokens, cached_tokens) = (steps.prompt_tokens, pick.predicted_cached_tokens);
        self.estimate = Estimate { prompt_tokens, cached_tokens, streamed: steps.streams, ..Estimate::default() };
        self.pick = Some((pick, destinations));
    }

    pub fn update(&self, host: &mut impl Host, report: &Report) {
        if let Phase::Unrouted(why) = report.phase {
            self.leave(host, "fail_open", why.code());
        }
        if let Some(us) = report.first_byte_us {
            self.leave(host, "ttft_ms", self.pick.as_ref().map_or(0, |(pick, _)| pick.wait_ms) + us / 1000);
        }
        let mut pods = self.pick.iter().flat_map(|(pick, destinations)| destinations.split(',').zip(&pick.pods));
        if let Some((_, pod)) = pods.find(|(address, _)| Some(*address) == report.endpoint.as_deref()) {
            self.leave(host, "pod", pod);
        }
    }

    pub fn ended(&self, host: &mut impl Host, report: &Report, end: &End) {
        self.update(host, report);
        if self.estimate.prompt_tokens == 0 || report.first_byte_us.is_none() {
            return;
        }
        let counts =
            bill::counts(end.usage, Estimate { events: end.chunks, response_bytes: end.reply_bytes, ..self.estimate });
        let mut estimated = Vec::new();
        for (kind, count) in bill::KINDS.into_iter().zip(counts) {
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

//! How a request leaves: by the sidecar's verdict, or without one.

use std::time::Duration;

use usher_api::{
    Refusal,
    request::{Occasion, Remainder},
};
use usher_wire::{Phase, Route, SMALL_BODY_BYTES, Unpicked};

use super::Worker;
use crate::{
    ContextId, Counter, Host, alone,
    request::{Lingering, Upload},
};

/// Selects the route without retries, on which Envoy keeps no copy of the body.
const UNBUFFERED_HEADER: &str = "x-usher-unbuffered";
/// An endpoint that is not frozen reads a whole body within this time.
const FLUSH_US: u64 = 2_000_000;

impl Worker {
    pub(super) fn depart(&mut self, host: &mut impl Host, context: ContextId, phase: Phase, mut route: Route) {
        if route.account.streams {
            self.await_first_token(host, context);
        }
        self.set_phase(host, context, phase);
        let unseen = self.config.headers_only.then(|| self.occasion(host, context)).flatten();
        let Some(request) = self.requests.get_mut(&context) else { return };
        if let Some(occasion) = unseen.filter(|_| request.upload == Upload::Open) {
            request.remainder = Remainder::blind(&self.link.settings.rules, &request.head, occasion).map(Box::new);
        }
        let prefill = route.prefill.take();
        request.follow(host, route);
        self.closers.ask_to_close(host, context, request.report.endpoint.as_deref());
        let is_unread = matches!(phase, Phase::Unrouted(Unpicked::TooLarge | Unpicked::BufferFull));
        let is_large = request.report.body_bytes.max(request.buffered as u64) > SMALL_BODY_BYTES as u64;
        // Envoy would also copy all that is still to come of a large body.
        let is_unbounded = is_unread || (is_large && request.upload == Upload::Open);
        request.lingers = if !is_unbounded && self.memory.allows_retry(request.buffered) {
            Lingering::AsCopy
        } else {
            host.set_request_header(context, UNBUFFERED_HEADER, Some("1"));
            if is_large { Lingering::Until(host.now_us() + FLUSH_US) } else { Lingering::No }
        };
        prefill.into_iter().for_each(|prefill| self.call_prefiller(host, context, prefill));
        self.recount(host, context);
    }

    /// Lets a request go on without a verdict, or refuses it if the operator prefers that to a missing sidecar.
    pub(super) fn fall_back(&mut self, host: &mut impl Host, context: ContextId, why: Unpicked) {
        if matches!(why, Unpicked::TooLarge | Unpicked::BufferFull) {
            host.count(Counter::Uninspected);
            if !self.memory.passes_large_bodies() {
                return self.refuse(host, context, &Refusal::overloaded());
            }
        } else {
            self.link.missed(host, &self.config, why);
            if self.config.fail_closed {
                host.count(Counter::FailClosed);
                return self.refuse(host, context, &Refusal::picker_unavailable());
            }
            host.count(Counter::FailOpen);
        }
        match self.route_alone(host, context) {
            Some(Ok(route)) => {
                self.depart(host, context, Phase::Unrouted(why), route);
                self.changed(host, context);
            }
            // With more memory, the body would have been read.
            Some(Err(refusal)) if why == Unpicked::BufferFull && refusal == Refusal::too_large() => {
                self.refuse(host, context, &Refusal::overloaded());
            }
            Some(Err(refusal)) => self.refuse(host, context, &refusal),
            None => {}
        }
    }

    fn route_alone(&mut self, host: &mut impl Host, context: ContextId) -> Option<Result<Route, Refusal>> {
        let occasion = self.occasion(host, context)?;
        let request = self.requests.get_mut(&context)?;
        let is_whole = request.upload != Upload::Open || self.config.headers_only;
        let routed = alone::route(&self.link.settings, &request.head, &request.body(host), is_whole, occasion);
        Some(routed.and_then(|(route, remainder)| {
            let bar = self.link.bar(route.account.tenant.as_deref(), host.now_us());
            bar.filter(|_| request.head.uses_engine()).map_or(Ok(()), Err)?;
            request.remainder = remainder.map(Box::new);
            Ok(route)
        }))
    }

    /// Sees `size` more bytes of a body that has gone on unread.
    pub(super) fn watch(&mut self, host: &mut impl Host, context: ContextId, size: usize) {
        let Some(request) = self.requests.get_mut(&context).filter(|_| size > 0) else { return };
        let Some(remainder) = &mut request.remainder else { return };
        let mut chunk = host.request_body(context, 0..size);
        let endpoint = request.report.endpoint.as_deref().unwrap_or_default();
        match remainder.pass(&self.link.settings.rules, &request.head, endpoint, &mut chunk) {
            Ok(None) => {}
            Ok(Some(plan)) => {
                if chunk.len() != size {
                    host.replace_request_start(context, size, &chunk);
                }
                request.settle(&plan);
                self.changed(host, context);
            }
            Err(refusal) => {
                request.remainder = None;
                self.refuse(host, context, &refusal);
            }
        }
    }

    fn occasion(&self, host: &impl Host, context: ContextId) -> Option<Occasion> {
        let unique = u128::from(self.link.vm) << u64::BITS | u128::from(self.requests.get(&context)?.report.id);
        Some(Occasion { unique, now: Duration::from_micros(host.now_us()), hides_response: false })
    }
}

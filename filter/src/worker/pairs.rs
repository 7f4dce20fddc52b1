//! Requests that a prefiller has a part in.

use usher_api::{
    MAX_RETRIES_HEADER,
    pairing::{Handover, Prefill},
    response::End,
};
use usher_wire::Phase;

use super::Worker;
use crate::{
    ContextId, Host,
    prefill::{self, PrefillCall},
    request::Request,
};

impl Worker {
    /// If Envoy does not take the call, the decoder gets the request as it is.
    pub(super) fn call_prefiller(&mut self, host: &mut impl Host, context: ContextId, mut prefill: Prefill) {
        let Some(request) = self.requests.get_mut(&context) else { return };
        let is_timed = request.deadline.stream_sent_us.is_some() && !matches!(prefill.handover, Handover::AtOnce(_));
        if let Some(limit) = self.config.first_token_timeout_ms.filter(|_| is_timed) {
            prefill.timeout_ms = prefill.timeout_ms.min(limit.get().try_into().unwrap_or(u32::MAX));
        }
        let body = request.body(host);
        let Some(call) = PrefillCall::make(host, &self.config.pool_cluster, context, prefill, body) else {
            request.report.prefill = Some(End::default());
            return self.changed(host, context);
        };
        if let Handover::AtOnce(members) = &call.handover {
            hand_over(host, context, request, members, self.config.retry_failed);
        }
        self.prefills.insert(call.token, context);
        request.prefill = Some(call.into());
    }

    pub(super) fn prefilled(&mut self, host: &mut impl Host, context: ContextId, body: &[u8]) {
        let Some(request) = self.requests.get_mut(&context) else { return };
        let was_held = request.awaits_prefill();
        let Some(call) = request.prefill.take() else { return };
        let end = call.end(host, request.report.account.as_ref().and_then(|account| account.model.as_deref()), body);
        request.report.prefill = Some(end);
        if was_held {
            if let Some(members) = call.into_members(body).filter(|_| end.status == 200) {
                hand_over(host, context, request, &members, self.config.retry_failed);
            }
            request.deadline.stream_sent_us.iter_mut().for_each(|sent_us| *sent_us = host.now_us());
            host.resume(context);
        } else if end.status != 200 && request.report.phase != Phase::Refused && request.report.first_byte_us.is_none()
        {
            // The decoder would wait for minutes.
            if request.response_has_begun() {
                host.cut_response(context);
            } else {
                request.refuse(host, &prefill::failure(end.status, body));
            }
        }
        self.recount(host, context);
        self.changed(host, context);
    }
}

/// Gives a request the members by which its decoder finds the prefill. Reading the cache frees it, so a second decoder
/// would read another request's: a request that has reached one is not tried again.
fn hand_over(host: &mut impl Host, context: ContextId, request: &mut Request, members: &str, retries_failures: bool) {
    request.append(host, members);
    if retries_failures {
        host.set_request_header(context, MAX_RETRIES_HEADER, Some("0"));
    }
}

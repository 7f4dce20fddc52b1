//! Requests that a prefiller has a part in, and those that try to name one.

use usher_wire::{
    Finding, HostFields, Phase,
    pairing::{Handover, Prefill},
};

use super::Worker;
use crate::{
    ContextId, Flow, Host,
    prefill::{self, PrefillCall},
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
            return self.link.findings.push((request.report.id, Finding::Prefilled(Default::default())));
        };
        if let Handover::AtOnce(members) = &call.handover {
            request.append(host, members);
        }
        self.prefills.insert(call.token, context);
        request.prefill = Some(call.into());
    }

    pub(super) fn prefilled(&mut self, host: &mut impl Host, context: ContextId, body: &[u8]) {
        let Some(request) = self.requests.get_mut(&context) else { return };
        let was_held = request.awaits_prefill();
        let Some(call) = request.prefill.take() else { return };
        let end = call.end(host, body);
        self.link.findings.push((request.report.id, Finding::Prefilled(end)));
        if was_held {
            if let Some(members) = call.into_members(body).filter(|_| end.status == 200) {
                request.append(host, &members);
            }
            request.deadline.stream_sent_us.iter_mut().for_each(|sent_us| *sent_us = host.now_us());
            host.resume(context);
        } else if end.status != 200 && request.report.phase != Phase::Refused && request.report.first_byte_us.is_none()
        {
            // The decoder would wait for minutes.
            if request.response_has_begun() {
                host.cut_response(context);
            } else {
                host.refuse(context, &prefill::failure(end.status, body));
            }
        }
        self.changed(host, context);
    }

    /// Does for a request without a verdict what the sidecar would have, if that disaggregates. Its body may not be whole.
    pub(super) fn pair_without_verdict(&mut self, host: &mut impl Host, context: ContextId, is_whole: bool) {
        let Some((standby, request)) = self.link.standby.as_ref().zip(self.requests.get_mut(&context)) else { return };
        let body = request.body(host);
        let fields = HostFields::of(&body);
        if !fields.blanks().is_some_and(|blanks| (is_whole || blanks.is_empty()) && request.append(host, &blanks)) {
            return self.refuse(host, context, &HostFields::refusal());
        }
        if !is_whole {
            return request.host_fields = Some(fields.into());
        }
        let room = (host.now_us() ^ self.link.vm.rotate_left(20) ^ request.report.id << 44)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        if let Some(prefill) = prefill::without_verdict(standby, &request.head.path, &body, room >> 1) {
            self.call_prefiller(host, context, prefill);
        }
    }

    /// Sees `size` more bytes of a body that has gone on. The endpoint acts only on a whole body, so it is not too late.
    pub(super) fn watch_upload(&mut self, host: &mut impl Host, context: ContextId, size: usize) -> Flow {
        if let Some(fields) = self.requests.get_mut(&context).and_then(|request| request.host_fields.as_mut()) {
            fields.read(&if size == 0 { Vec::new() } else { host.request_body(context, size) });
            if fields.blanks().is_none_or(|blanks| !blanks.is_empty()) {
                self.requests.entry(context).and_modify(|request| request.host_fields = None);
                self.refuse(host, context, &HostFields::refusal());
            }
        }
        self.flow(context)
    }
}

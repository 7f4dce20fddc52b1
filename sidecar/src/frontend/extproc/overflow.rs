//! Gives a gateway the response of a service outside the pool. Not every gateway lets a picker write a response in
//! pieces, so it goes whole.

use envoy_types::pb::envoy::service::ext_proc::v3::ProcessingResponse;
use usher_api::{Form, Refusal};

use super::{guard::RequestGuard, messages};
use crate::{base::client, scheduler::Scheduler};

const MAX_RESPONSE_BYTES: usize = 16 << 20;

pub async fn answer(scheduler: &Scheduler, ticket: &str, mut guard: RequestGuard) -> ProcessingResponse {
    let whole = async {
        let (head, body) = scheduler.overflows.fetch(ticket)?.into_parts();
        Some((head, client::read(body, MAX_RESPONSE_BYTES).await.ok()?))
    };
    let Some((head, body)) = whole.await else {
        let refusal = Refusal::new(502, "overflow_failed", "The service that took the request broke off its response.");
        guard.response_began(refusal.status, None);
        return messages::refusal(&refusal, Form::OpenAi);
    };
    guard.response_began(head.status.as_u16(), None);
    let body = guard.response_chunk(&body, true).unwrap_or_else(|| body.into());
    guard.complete();
    messages::response(&head, body)
}

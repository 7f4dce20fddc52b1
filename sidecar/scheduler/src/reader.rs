//! Reads a request for the picker. This takes time in proportion to the body, and no lock is held meanwhile.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use bytes::Bytes;
use usher_api::{
    Head, Refusal,
    request::{Compression, NotInflated, Occasion, Omissions, Writer},
    stored::ResponseKey,
};
use usher_picker::{
    Request,
    intake::{Inspected, Intake},
};

use crate::{
    arrival::{Arrival, Draft, Inflated},
    pairing::Pairing,
    parcel::Parcel,
    request::RequestState,
};

/// All that bears on the reading of a request, beside the request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub intake: Intake,
    pub retries_failures: bool,
    /// The models that have an overflow, each with its name there.
    pub overflow_names: BTreeMap<String, String>,
    pub pairing: Option<Arc<Pairing>>,
}

/// A request as a front end has it.
#[derive(Clone, Debug, Default)]
pub struct Incoming {
    pub head: Head,
    /// The whole body, its start, or nothing.
    pub body: Bytes,
    pub omissions: Omissions,
    /// The size of the whole body, as far as is known.
    pub body_bytes: u64,
    /// Whether the verdict should carry annotations.
    pub annotate: bool,
    /// See [`Occasion::hides_response`].
    pub hides_response: bool,
}

impl Incoming {
    /// Puts the plain body in the place of a compressed one.
    pub fn inflate(&mut self, format: Compression, limit: usize) -> Result<Inflated, NotInflated> {
        let plain = Bytes::from(format.inflate(&self.body, limit)?);
        self.head.forget_encoding();
        Ok(Inflated { compressed_bytes: std::mem::replace(&mut self.body, plain.clone()).len(), plain })
    }
}

impl Rules {
    pub fn read(
        &self,
        incoming: Incoming,
        inflated: Option<Inflated>,
        occasion: Occasion,
        arrived: Instant,
        record: impl FnOnce(ResponseKey) -> Result<Writer, Refusal>,
    ) -> Arrival {
        let Inspected { plan, request, outline } =
            match self.intake.inspect(&incoming.head, (&incoming.body, &incoming.omissions), occasion, record) {
                Ok(inspected) => inspected,
                Err(refusal) => return self.refuse(incoming, refusal, arrived),
            };
        let is_compressed = inflated.is_some();
        let is_whole = is_compressed || incoming.body.len() as u64 >= incoming.body_bytes;
        let parcel =
            is_whole.then(|| Parcel::new(&self.overflow_names, &incoming.head, &plan, &incoming.body)).flatten();
        let inflated = inflated.filter(|_| plan.may_edit() || self.pairing.is_some());
        // That text is kept while the request waits.
        let body_bytes = incoming.body_bytes.max(inflated.as_ref().map_or(0, |body| body.plain.len() as u64));
        let (annotate, uses_engine) = (incoming.annotate, incoming.head.uses_engine());
        let tracked = RequestState {
            asked_model: if plan.asked_model == plan.model {
                request.model.clone()
            } else {
                plan.asked_model.as_deref().map(Arc::from)
            },
            rank: request.rank.filter(|&rank| rank < u16::MAX),
            objective: plan.objective_name.as_deref().map(Arc::from),
            reference: plan.reference,
            is_compressed,
            outline,
            ..self.track(incoming.head, Request { body_bytes, ..request }, arrived)
        };
        let pairing = self.pairing.clone();
        let draft = Draft { plan, inflated, parcel, substitute: None, annotate, uses_engine, pairing };
        Arrival { tracked, draft: Ok(draft) }
    }

    pub fn refuse(&self, Incoming { head, body_bytes, .. }: Incoming, refusal: Refusal, arrived: Instant) -> Arrival {
        let tracked = self.track(head, Request { body_bytes, ..Request::default() }, arrived);
        Arrival { tracked, draft: Err(refusal) }
    }

    fn track(&self, head: Head, request: Request, arrived: Instant) -> RequestState {
        RequestState {
            tenant: self.intake.rules.classifier.tenant(&head).map(Arc::from),
            retries_failures: self.retries_failures,
            path: head.loggable_path().into(),
            request_id: head.request_id,
            ..RequestState::new(request, arrived)
        }
    }
}

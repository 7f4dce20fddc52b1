//! The calls to services outside the pool, and their responses until a front end fetches them.

mod service;

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use foldhash::HashMap;
use http::{Response, header};
use hyper::body::Incoming;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Semaphore, oneshot};
use usher_api::OVERFLOW_HEADER;
use usher_picker::RequestId;
use usher_scheduler::{Arrival, Parcel};

pub use self::service::{Service, Spec};
use crate::base::counted::Counted;

/// The most that is kept of the bodies of requests that may yet overflow. Any more stay in the pool.
const MAX_KEPT_BYTES: usize = 64 << 20;

/// By the model that each is for.
pub type Services = BTreeMap<String, Arc<Service>>;

#[derive(Debug)]
pub struct Overflows {
    services: RwLock<Services>,
    memory: Arc<Semaphore>,
    calls: Mutex<HashMap<RequestId, Call>>,
}

#[derive(Debug)]
struct Call {
    /// Dropping this ends the call.
    _alive: oneshot::Sender<()>,
    answer: Option<(String, Response<Incoming>)>,
}

impl Default for Overflows {
    fn default() -> Self {
        Self { services: RwLock::default(), memory: Semaphore::new(MAX_KEPT_BYTES).into(), calls: Mutex::default() }
    }
}

impl Overflows {
    pub fn set_services(&self, services: Services) {
        *self.services.write() = services;
    }

    /// Lets a request overflow if its service works, and there is room to keep its body.
    pub(super) fn consider(&self, Arrival { tracked, draft }: &mut Arrival) {
        let Ok(draft) = draft else { return };
        draft.parcel = draft.parcel.take().and_then(|parcel| {
            self.working(&parcel)?;
            let share = self.memory.clone().try_acquire_many_owned(parcel.body.len().try_into().ok()?).ok()?;
            Some(Parcel { body: Bytes::from_owner(Counted::new(parcel.body, share)), ..parcel })
        });
        tracked.request.may_overflow = draft.parcel.is_some();
    }

    /// The call, which gives the ticket for its response if the service has taken the request.
    pub(super) fn begin(
        self: Arc<Self>,
        id: RequestId,
        parcel: Parcel,
        secret: u64,
    ) -> impl Future<Output = Option<String>> {
        let (alive, ended) = oneshot::channel();
        self.calls.lock().insert(id, Call { _alive: alive, answer: None });
        async move {
            let service = self.working(&parcel)?;
            let response = tokio::select! {
                response = service.call(parcel) => response?,
                _ = ended => return None,
            };
            let ticket = format!("{}-{}-{secret}", id.origin, id.serial);
            self.calls.lock().get_mut(&id)?.answer = Some((ticket.clone(), response));
            Some(ticket)
        }
    }

    /// The request has ended.
    pub(super) fn end(&self, id: RequestId) {
        self.calls.lock().remove(&id);
    }

    /// The response, with only those of its headers that the client needs. A ticket is good once.
    pub fn fetch(&self, ticket: &str) -> Option<Response<Incoming>> {
        let mut numbers = ticket.split('-').map(|number| number.parse().ok());
        let id = RequestId { origin: numbers.next()??, serial: numbers.next()?? };
        let (_, mut response) = self.calls.lock().get_mut(&id)?.answer.take_if(|(own, _)| own == ticket)?;
        let kind = std::mem::take(response.headers_mut()).remove(header::CONTENT_TYPE);
        response.headers_mut().extend(kind.map(|kind| (header::CONTENT_TYPE, kind)));
        response.headers_mut().insert(OVERFLOW_HEADER, header::HeaderValue::from_static("true"));
        Some(response)
    }

    fn working(&self, parcel: &Parcel) -> Option<Arc<Service>> {
        self.services.read().get(&*parcel.model).filter(|service| !service.is_resting()).cloned()
    }
}

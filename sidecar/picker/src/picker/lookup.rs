//! Requests for a model that no endpoint lists. It may be an adapter that was loaded a moment ago, so they wait briefly
//! while the endpoints are asked again.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::Picker;
use crate::{Effect, Ending, Policy, Request, RequestId, clock::Moment, in_flight::InFlight};

/// How long a request waits for an endpoint to list its model.
pub const MODEL_WAIT: Duration = Duration::from_millis(500);
/// The least time between two [`Effect::RefreshModels`]. Whoever reads the lists must keep this pace.
pub const MODEL_REFRESH_GAP: Duration = Duration::from_millis(250);
const MAX_PARKED: usize = 256;

#[derive(Debug)]
struct Parked {
    id: RequestId,
    request: Request,
    arrived: Moment,
}

#[derive(Debug, Default)]
pub(super) struct Lookup {
    parked: VecDeque<Parked>,
    /// When the endpoints were last asked, and when they are to be asked next.
    asked: Option<Moment>,
    next_refresh: Option<Moment>,
    /// A list has come in since the parked requests were last looked at.
    news: bool,
    /// An endpoint has served a name that it does not list, as llama.cpp does, so there is no point in asking.
    any_name_will_do: bool,
}

impl Lookup {
    pub fn len(&self) -> usize {
        self.parked.len()
    }

    pub fn bytes(&self) -> u64 {
        self.parked.iter().fold(0, |bytes, parked| bytes.saturating_add(parked.request.body_bytes))
    }

    pub fn first_arrival(&self) -> Option<Moment> {
        self.parked.front().map(|parked| parked.arrived)
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.first_arrival().map(|arrived| arrived + MODEL_WAIT).into_iter().chain(self.next_refresh).min()
    }

    pub fn contains(&self, id: RequestId) -> bool {
        self.parked.iter().any(|parked| parked.id == id)
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Request> {
        let position = self.parked.iter().position(|parked| parked.id == id)?;
        self.parked.remove(position).map(|parked| parked.request)
    }

    pub fn note_news(&mut self) {
        self.news = true;
    }

    fn want_refresh(&mut self, now: Moment) {
        self.next_refresh = Some(self.asked.map_or(now, |asked| now.max(asked + MODEL_REFRESH_GAP)));
    }
}

impl Picker {
    fn is_unlisted(&self, request: &Request) -> bool {
        request.model.as_ref().is_some_and(|model| self.pool.catalog.get(model).is_none())
    }

    /// Gives the request back unless it is to wait for fresh lists.
    pub(super) fn look_up(&mut self, id: RequestId, request: Request, now: Moment) -> Option<Request> {
        if self.lookup.any_name_will_do
            || !self.is_unlisted(&request)
            || !self.pool.members().iter().any(|endpoint| endpoint.models.has_list())
        {
            return Some(request);
        }
        self.lookup.want_refresh(now);
        if self.config.policy != Policy::Usher || self.lookup.len() >= MAX_PARKED {
            return Some(request);
        }
        self.lookup.parked.push_back(Parked { id, request, arrived: now });
        None
    }

    pub(super) fn settle_lookups(&mut self, now: Moment) {
        let due = self.lookup.deadline().is_some_and(|deadline| deadline <= now);
        if self.lookup.next_refresh.take_if(|refresh| *refresh <= now).is_some() {
            self.lookup.asked = Some(now);
            self.effects.push(Effect::RefreshModels);
        }
        if !(std::mem::take(&mut self.lookup.news) || due) || self.lookup.parked.is_empty() {
            return;
        }
        let listing = self.pool.members().iter().filter(|endpoint| endpoint.models.has_list());
        let oldest_list = listing.filter_map(|endpoint| endpoint.models.answered).min();
        for parked in std::mem::take(&mut self.lookup.parked) {
            let fresh = oldest_list.is_none_or(|answered| answered > parked.arrived);
            if fresh || now >= parked.arrived + MODEL_WAIT || !self.is_unlisted(&parked.request) {
                self.admit(parked.id, parked.request, parked.arrived, now);
            } else {
                self.lookup.parked.push_back(parked);
            }
        }
    }

    pub(super) fn learn_model(&mut self, in_flight: &InFlight, model: &Arc<str>, ending: Ending, now: Moment) {
        let listed = self.pool.catalog.get(model).is_some();
        let Some((endpoint, _)) = in_flight.endpoint(&mut self.pool) else { return };
        match ending {
            Ending::Served if !listed && endpoint.models.has_list() => self.lookup.any_name_will_do = true,
            Ending::ModelNotFound => {
                self.lookup.any_name_will_do = false;
                if endpoint.models.deny(model, now) && listed {
                    self.pool.rebuild_catalog(&mut self.effects);
                    self.lookup.want_refresh(now);
                }
            }
            _ => {}
        }
    }
}

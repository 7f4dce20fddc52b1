//! Requests for a model that no endpoint lists. It may be an adapter that was loaded a moment ago, so they wait briefly
//! while the endpoints are asked again.

use std::{collections::VecDeque, time::Duration};

use crate::{Request, RequestId, clock::Moment};

/// How long a request waits for an endpoint to list its model.
pub const MODEL_WAIT: Duration = Duration::from_millis(500);
/// The least time between two [`RefreshModels`](crate::Effect::RefreshModels). Readers of the lists keep this pace.
pub const MODEL_REFRESH_GAP: Duration = Duration::from_millis(250);
const MAX_PARKED: usize = 256;

#[derive(Debug)]
pub(crate) struct Parked {
    pub id: RequestId,
    pub request: Request,
    pub arrived: Moment,
}

#[derive(Debug, Default)]
pub(crate) struct Lookup {
    parked: VecDeque<Parked>,
    /// When the endpoints were last asked, and when they are to be asked next.
    asked: Option<Moment>,
    next_refresh: Option<Moment>,
    /// A list has come in since the parked requests were last looked at.
    news: bool,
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

    pub fn is_full(&self) -> bool {
        self.parked.len() >= MAX_PARKED
    }

    pub fn park(&mut self, parked: Parked) {
        self.parked.push_back(parked);
    }

    /// Takes out all the parked requests if a list has come in or a deadline has passed, and otherwise none.
    pub fn take_for_review(&mut self, now: Moment) -> VecDeque<Parked> {
        let due = self.deadline().is_some_and(|deadline| deadline <= now);
        if std::mem::take(&mut self.news) || due { std::mem::take(&mut self.parked) } else { VecDeque::new() }
    }

    pub fn want_refresh(&mut self, now: Moment) {
        self.next_refresh = Some(self.asked.map_or(now, |asked| now.max(asked + MODEL_REFRESH_GAP)));
    }

    /// Whether the endpoints are to be asked now.
    pub fn take_refresh(&mut self, now: Moment) -> bool {
        let due = self.next_refresh.take_if(|refresh| *refresh <= now).is_some();
        if due {
            self.asked = Some(now);
        }
        due
    }
}

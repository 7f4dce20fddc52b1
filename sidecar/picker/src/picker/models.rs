//! Learning which models the endpoints serve, and parking the requests for one that none lists.

use std::{net::SocketAddr, sync::Arc};

use super::Picker;
use crate::{
    Effect, Ending, Model, Policy, Request, RequestId,
    clock::Moment,
    in_flight::InFlight,
    lookup::{MODEL_WAIT, Parked},
};

impl Picker {
    pub(super) fn listed(&mut self, address: SocketAddr, list: Option<Vec<Model>>, now: Moment) {
        let changed = self.pool.update_models(address, &mut self.effects, |models| {
            models.set_list(list.clone(), now) | models.expire_denials(now)
        });
        self.lookup.note_news();
        if changed {
            self.reconsider_stranded(now);
        }
    }

    fn is_unlisted(&self, request: &Request) -> bool {
        request.model.as_ref().is_some_and(|model| !self.pool.serves(model) && !self.pool.is_absent(model))
    }

    /// Gives the request back unless it is to wait for fresh lists.
    pub(super) fn look_up(&mut self, id: RequestId, request: Request, now: Moment) -> Option<Request> {
        if self.pool.any_name_will_do
            || !self.is_unlisted(&request)
            || !self.pool.members().iter().any(|endpoint| endpoint.models().has_list())
        {
            return Some(request);
        }
        self.lookup.want_refresh(now);
        if self.config.policy != Policy::Usher || self.lookup.is_full() {
            return Some(request);
        }
        self.lookup.park(Parked { id, request, arrived: now });
        None
    }

    pub(super) fn settle_lookups(&mut self, now: Moment) {
        let parked = self.lookup.take_for_review(now);
        if self.lookup.take_refresh(now) {
            self.effects.push(Effect::RefreshModels);
        }
        if parked.is_empty() {
            return;
        }
        let lists = self.pool.members().iter().map(|endpoint| endpoint.models()).filter(|models| models.has_list());
        let oldest_list = lists.filter_map(|models| models.answered()).min();
        for parked in parked {
            let fresh = oldest_list.is_none_or(|answered| answered > parked.arrived);
            if fresh || now >= parked.arrived + MODEL_WAIT || !self.is_unlisted(&parked.request) {
                self.admit(parked.id, parked.request, parked.arrived, now);
            } else {
                self.lookup.park(parked);
            }
        }
    }

    pub(super) fn learn_model(&mut self, in_flight: &InFlight, model: &Arc<str>, ending: Ending, now: Moment) {
        let listed = self.pool.serves(model);
        let Some((endpoint, _)) = in_flight.endpoint(&mut self.pool) else { return };
        let (models, name) = (endpoint.models(), endpoint.identity().name.clone());
        let is_stranger = !listed && !model.is_empty() && models.has_list() && models.names().all(|own| own != model);
        match ending {
            Ending::Served if is_stranger => self.pool.any_name_will_do = true,
            Ending::ModelNotFound => {
                self.pool.any_name_will_do = false;
                let address = in_flight.address;
                let is_news = self.pool.update_models(address, &mut self.effects, |it| it.deny(model, now));
                if is_news && listed {
                    self.effects.push(Effect::Changed {
                        name,
                        address,
                        change: crate::ServerChange::LacksModel(model.clone()),
                    });
                    self.lookup.want_refresh(now);
                }
            }
            _ => {}
        }
    }
}

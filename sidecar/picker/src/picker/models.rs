//! Requests whose model has no sound server, or is one that no server lists.

use std::{net::SocketAddr, sync::Arc};

use super::{Picker, effect::Effect};
use crate::{
    base::{Ending, Model, Moment, Request, RequestId},
    health::ServerChange,
    models::{MODEL_WAIT, Parked},
    policy::Policy,
    server::InFlight,
};

const MAX_PARKED: usize = 256;

impl Picker {
    /// Changes the request's model if it is time to, and the fallback has a sound server.
    pub(super) fn fall_back(&mut self, id: RequestId, request: &mut Request, arrived: Moment, now: Moment) {
        let Some(to) = request.fallback.take_if(|fallback| {
            let is_late = fallback.after.is_some_and(|after| arrived + after <= now);
            (is_late || self.is_unserved(request.model.as_deref(), now))
                && self.pools.serving(Some(&fallback.model)).any(|(_, server)| server.health.is_sound())
        }) else {
            return;
        };
        request.model = Some(to.model.clone());
        request.prompt = to.prompt.clone();
        self.effects.push(Effect::FellBack { id, to });
    }

    /// Whether the model has no sound server, and none that is due a request to show whether it has recovered.
    pub(super) fn is_unserved(&self, model: Option<&str>, now: Moment) -> bool {
        !self.pools.serving(model).any(|(_, server)| server.health.is_sound() || server.health.is_worth_trying(now))
    }

    pub(super) fn listed(&mut self, address: SocketAddr, list: Option<Vec<Model>>, now: Moment) {
        self.pools.update_models(address, now, |models| models.set_list(list, now) | models.expire_denials(now));
        self.review_parked(now);
    }

    pub(super) fn is_unlisted(&self, request: &Request) -> bool {
        let catalog = &self.pools.catalog;
        request.model.as_ref().is_some_and(|model| !catalog.serves(model) && !catalog.is_absent(model))
    }

    /// Gives the request back unless it is to wait for fresh lists.
    pub(super) fn look_up(&mut self, id: RequestId, request: Request, now: Moment) -> Option<Request> {
        let has_lists = || self.pools.members().any(|server| server.models.has_list());
        let may_appear = !self.pools.catalog.any_name_will_do && self.is_unlisted(&request) && has_lists();
        self.lookup.wants_refresh |= may_appear;
        if !may_appear || self.config.policy != Policy::Usher || self.lookup.parked.len() >= MAX_PARKED {
            return Some(request);
        }
        self.lookup.parked.push_back(Parked { id, request, arrived: now });
        None
    }

    /// Admits those whose model is listed now, and those that every server has been asked for, or that have waited enough.
    pub(super) fn review_parked(&mut self, now: Moment) {
        for Parked { id, request, arrived } in std::mem::take(&mut self.lookup.parked) {
            let is_fresh = self.pools.members().all(|it| !it.models.has_list() || it.models.answered > Some(arrived));
            if is_fresh || now >= arrived + MODEL_WAIT || !self.is_unlisted(&request) {
                self.admit(self.pools.for_request(&request), id, request, arrived, now);
            } else {
                self.lookup.parked.push_back(Parked { id, request, arrived });
            }
        }
    }

    /// A request for `model` has ended so.
    pub(super) fn learn_model(&mut self, in_flight: &InFlight, model: &Arc<str>, ending: Ending, now: Moment) {
        let InFlight { address, was_unlisted, .. } = *in_flight;
        let is_listed = self.pools.catalog.serves(model);
        let Some(server) = self.pools.fleet(address).member(address) else { return };
        let is_stranger = || server.models.has_list() && server.models.names().all(|own| own != model);
        match ending {
            Ending::Served if was_unlisted && !model.is_empty() && server.abilities.checks_model => {
                self.pools.catalog.loads_on_demand = true;
                self.lookup.wants_refresh |= !is_listed;
            }
            Ending::Served if !is_listed && !model.is_empty() && is_stranger() => {
                self.pools.catalog.any_name_will_do = true
            }
            Ending::ModelNotFound => {
                let name = server.endpoint.name.clone();
                self.pools.catalog.any_name_will_do = false;
                self.pools.catalog.loads_on_demand &= !is_listed;
                if self.pools.update_models(address, now, |models| models.deny(model, now)) && is_listed {
                    self.effects.push(Effect::Changed {
                        name,
                        address,
                        change: ServerChange::LacksModel(model.clone()),
                    });
                    self.lookup.wants_refresh = true;
                }
            }
            _ => {}
        }
    }
}

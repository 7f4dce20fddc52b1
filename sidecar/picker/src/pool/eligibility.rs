//! Which endpoints a request may go to.

use std::net::SocketAddr;

use super::Pool;
use crate::{Request, Role, clock::Moment, disaggregation::Part, retries::Attempt};

/// What an endpoint is sought for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wanted<'a> {
    pub request: &'a Request,
    pub part: Part,
    /// Where its prompt has just failed.
    pub failed: &'a [Attempt],
    /// Whether it may try an endpoint that is ejected.
    pub may_probe: bool,
    /// The rank that its client has chosen.
    pub rank: Option<u16>,
}

impl Part {
    fn suits(self, role: Role) -> bool {
        if self == Self::Prefill { role.prefills_for_others() } else { role.decodes() }
    }
}

impl Pool {
    /// Whether no member is for this part of a model's requests.
    pub fn lacks(&self, part: Part, model: Option<&str>) -> bool {
        let suits = |at: usize| part.suits(self.endpoints[at].role());
        match model.filter(|model| self.routes_by_model && self.serves(model)) {
            Some(model) => !self.serving(model).any(suits),
            None => !(0..self.members).any(suits),
        }
    }

    /// Fills `eligible` with the positions of the endpoints that may do what is wanted, in order.
    ///
    /// Only the role, the subset, and a model that exists, are binding. Every other condition gives way rather than
    /// leave the request with no endpoint.
    pub fn eligible(&self, wanted: Wanted, now: Moment, eligible: &mut Vec<usize>) {
        let (Wanted { request, part, failed, may_probe, rank }, endpoints) = (wanted, self.members());
        let subset = request.subset.as_ref().filter(|_| part != Part::Prefill);
        let allowed = |position: &usize| {
            let address = endpoints[*position].address();
            let covers = |given: &SocketAddr| given.ip() == address.ip() && [0, address.port()].contains(&given.port());
            part.suits(endpoints[*position].role()) && subset.is_none_or(|subset| subset.iter().any(covers))
        };
        eligible.clear();
        let is_listed = request.model.as_ref().is_some_and(|model| self.routes_by_model && self.serves(model));
        if let Some(model) = request.model.as_ref().filter(|_| self.routes_by_model) {
            eligible.extend(self.serving(model).filter(allowed));
            eligible.sort_unstable();
        }
        if let Some(model) = request.model.as_ref().filter(|model| self.is_absent(model)) {
            // Only an endpoint that has been asked, and does not say what it serves, may have the model.
            let is_silent =
                |&at: &usize| endpoints[at].models().may_serve_anything(true) && !endpoints[at].models().denies(model);
            eligible.extend((0..endpoints.len()).filter(is_silent).filter(allowed));
        } else if eligible.is_empty() && !is_listed && !self.lacks(part, None) {
            eligible.extend((0..endpoints.len()).filter(allowed));
            if let Some(model) = request.model.as_ref().filter(|_| !self.denying.is_empty()) {
                prefer(eligible, |position| !endpoints[position].models().denies(model));
            }
        }
        if let Some(rank) = rank {
            prefer(eligible, |at| endpoints[at].rank() == rank);
        }
        if eligible.iter().any(|&at| endpoints[at].health().is_ejected()) {
            let is_probe =
                |at: usize| may_probe && endpoints[at].wants_probe(self.estimates(endpoints[at].family()), now);
            prefer(eligible, |at| !endpoints[at].health().is_asleep());
            if !prefer(eligible, |at| !endpoints[at].health().is_ejected() || is_probe(at)) {
                prefer(eligible, |at| !endpoints[at].health().is_down());
            }
        }
        if !failed.is_empty() {
            prefer(eligible, |at| failed.iter().all(|&(id, _)| id != self.server_of(endpoints[at].id())));
        }
        if !self.avoided.is_empty() {
            prefer(eligible, |at| !endpoints[at].is_avoided());
        }
    }
}

/// Keeps only the good positions if there are any, and returns whether there are.
fn prefer(positions: &mut Vec<usize>, is_good: impl Fn(usize) -> bool) -> bool {
    let any = positions.iter().any(|&position| is_good(position));
    if any {
        positions.retain(|&position| is_good(position));
    }
    any
}

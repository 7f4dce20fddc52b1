//! The few servers of a large pool that are worth pricing: those that may have the prompt, the lightest, and a sample.

use super::{context::Context, eligibility, mechanism::Mechanism};
use crate::{models::Serving, server::Server};

/// In a smaller pool every server is priced.
const LARGE_POOL: usize = 64;
const HOLDERS: usize = 6;
/// The pool is cut into so many stretches, and each gives the server with the least load.
const LIGHTEST: usize = 8;
/// So many more are drawn at random, since a server may be light for a bad reason.
const SAMPLE: usize = 4;

/// `None` if every server must be looked at, since the request has special needs or few servers suit it.
pub(super) fn of<'a>(context: &Context<'a>) -> Option<Vec<&'a Server>> {
    let Context { fleet, request, .. } = *context;
    let members = fleet.members();
    let has_silent = matches!(context.serving, Serving::Listed { silent_once_asked: Some(_), .. });
    let is_special = has_silent || context.is_adapter || request.subset.is_some() || request.rank.is_some();
    if members.len() < LARGE_POOL || fleet.has_prefillers() || is_special || !context.uses(Mechanism::Shortlist) {
        return None;
    }
    let mut list: Vec<&Server> = Vec::with_capacity(HOLDERS + LIGHTEST + SAMPLE);
    let mut add = |server: &'a Server| {
        let is_new =
            !list.iter().any(|&listed| std::ptr::eq(listed, server)) && eligibility::is_choice(context, server);
        list.extend(is_new.then_some(server));
        is_new
    };
    fleet.likely_holders(request).filter(|server| add(server)).take(HOLDERS).for_each(drop);
    let mut rng = fastrand::Rng::with_seed(context.salt);
    let stretch = members.len().div_ceil(LIGHTEST);
    for (loads, servers) in fleet.loads().chunks(stretch).zip(members.chunks(stretch)) {
        add(&servers[lightest(loads, rng.usize(..loads.len()))]);
    }
    let drawn = std::iter::repeat_with(|| &members[rng.usize(..members.len())]).take(8 * SAMPLE);
    (drawn.filter(|server| add(server)).take(SAMPLE).count() == SAMPLE).then_some(list)
}

/// The place of the least load. Of equal ones it is the first from `start`.
fn lightest(loads: &[u32], start: usize) -> usize {
    let least = loads.iter().copied().min();
    (start..loads.len()).chain(0..start).find(|&at| Some(loads[at]) == least).unwrap_or(start)
}

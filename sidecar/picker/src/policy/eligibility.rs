//! Which ranks a request may go to, under any policy.

use super::context::{Context, Prospect};
use crate::{base::Part, cache::Match, server::Server};

/// The tokens of a prompt are only estimated, so a context is taken to be enough if it has room for so many times those.
const PROMPT_MARGIN: f64 = 1.25;

/// Only the model, the role and the subset are binding. Every other condition gives way rather than leave no rank.
pub(super) fn prospects<'a>(context: &Context<'a>, servers: impl Iterator<Item = &'a Server>) -> Vec<Prospect<'a>> {
    let Context { request, fleet, part, .. } = *context;
    let mut all = Vec::with_capacity(servers.size_hint().1.unwrap_or(0));
    let needed = needed_tokens(context);
    let mut may_be_too_long = false;
    let mut are_all_usable = context.failed.is_empty();
    for server in servers.filter(|server| part == Part::Prefill || request.allows(server.endpoint.address)) {
        are_all_usable &= !server.health.is_ejected() && !server.is_avoided;
        may_be_too_long |= !fits(server, needed);
        let ranks = server.ranks.iter().take(server.numbering.usable(context.now));
        all.extend(ranks.map(|rank| Prospect { server, rank, overlap: Default::default(), known: None }));
    }
    if let Some(model) = &request.model {
        prefer(&mut all, |it| !it.server.models.denies(model));
    }
    if let Some(index) = request.rank.filter(|_| part != Part::Prefill) {
        prefer(&mut all, |it| it.rank.id.index == index);
    }
    if !are_all_usable {
        // To wait for an engine to wake is better than to fail for certain.
        if !prefer(&mut all, |it| !it.server.health.is_asleep && !it.server.health.is_refusing) {
            prefer(&mut all, |it| it.server.health.is_asleep);
        }
        if !prefer(&mut all, |it| !it.server.health.is_ejected() || context.is_probe(it)) {
            prefer(&mut all, |it| !it.server.health.is_down());
        }
    }
    if may_be_too_long {
        let longest = all.iter().filter_map(|it| it.server.models.context_length).max();
        all.retain(|it| fits(it.server, needed.min(longest.unwrap_or(0))));
    }
    if !are_all_usable {
        prefer(&mut all, |it| !context.has_failed_on(it.server));
        prefer(&mut all, |it| !it.server.is_avoided);
    }
    let search = fleet.search(&request.prompt);
    for prospect in &mut all {
        Match { overlap: prospect.overlap, known: prospect.known, .. } = search(prospect.server, prospect.rank);
    }
    all
}

/// Whether the request may go to a server, and would not rather go to any other.
pub(super) fn is_choice(context: &Context, server: &Server) -> bool {
    let model = context.request.model.as_deref().unwrap_or_default();
    context.serving.surely_includes(server.endpoint.address)
        && context.has_part_for(server)
        && fits(server, needed_tokens(context))
        && !(server.is_avoided || server.models.denies(model) || context.has_failed_on(server))
}

fn needed_tokens(context: &Context) -> u32 {
    (context.size.tokens * PROMPT_MARGIN).whole().saturating_add(context.request.max_output_tokens.unwrap_or(0))
}

fn fits(server: &Server, tokens: u32) -> bool {
    server.models.context_length.is_none_or(|length| tokens <= length)
}

/// Keeps only the good prospects if there are any, and returns whether there are.
fn prefer(prospects: &mut Vec<Prospect>, is_good: impl Fn(&Prospect) -> bool) -> bool {
    let any = prospects.iter().any(&is_good);
    if any {
        prospects.retain(is_good);
    }
    any
}

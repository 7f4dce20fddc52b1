//! Routes a request without the sidecar, by the last settings that it gave.

use usher_api::{
    Head, Listing, Refusal,
    pairing::Prefill,
    request::{Compression, Fields, Occasion, Plan, Remainder},
};
use usher_wire::{Pair, Route, Settings};

/// No more than this is inflated, since Envoy's worker does nothing else meanwhile.
const MAX_INFLATED_BYTES: usize = 1 << 20;

/// Unless `is_whole`, `body` is only the start, and its remainder may have to be watched.
pub fn route(
    settings: &Settings,
    head: &Head,
    body: &[u8],
    is_whole: bool,
    occasion: Occasion,
) -> Result<(Route, Option<Remainder>), Refusal> {
    let inflate =
        |format: Compression| match format.inflate(body, Compression::cheap_limit(body).min(MAX_INFLATED_BYTES)) {
            _ if !is_whole => Err(Refusal::too_large()),
            inflated => inflated.map_err(|_| Refusal::picker_unavailable()),
        };
    let inflated = Compression::of(body).map(inflate).transpose()?;
    let mut head = head.clone();
    if inflated.is_some() {
        head.forget_encoding();
    }
    let plain = inflated.as_ref().map_or(body, String::as_bytes);
    let (plan, mut route) = choose(settings, &head, plain, occasion)?;
    route.edits = plan.edits(route.first_destination(), None);
    route.headers.extend(plan.headers(route.first_destination()));
    if let Some((_, Listing::All)) = head.listing() {
        route.reply = settings.rules.own_model_list(&head, None);
    }
    route.prefill.take_if(|_| !is_whole);
    if let Some(plain) = inflated.filter(|_| !route.edits.is_empty() || route.prefill.is_some()) {
        route.send_inflated(plain.into(), body.len());
    }
    let remainder = if is_whole { None } else { Remainder::new(plan, settings.models.is_empty())? };
    Ok((route, remainder))
}

fn choose(settings: &Settings, head: &Head, body: &[u8], occasion: Occasion) -> Result<(Plan, Route), Refusal> {
    let mut plan =
        settings.rules.plan(head, body, Fields::of(body), occasion, |_| Err(Refusal::picker_unavailable()))?;
    let places_of = |model: &str| settings.models.iter().find(|(name, _)| name == model).map(|(_, places)| places);
    let has_no_pod = |model: &str| places_of(model).is_some_and(Vec::is_empty);
    if let Some(fallback) = plan.fallback.take().filter(|rule| has_no_pod(&rule.name)) {
        plan.model = fallback.fallback;
    }
    let pair = pair(settings, &plan, occasion);
    let own = pair.and_then(|pair| pair.decoders.as_ref()).or_else(|| plan.model.as_deref().and_then(places_of));
    let prefill = pair.map(|Pair { prefiller, .. }| {
        let rank = (occasion.random() >> 32).checked_rem(prefiller.ranks.into()).unwrap_or(0);
        Prefill::at_once(plan.api, prefiller, rank as u16, occasion.random())
    });
    let mut route = Route { prefill, account: plan.account(), reading: plan.reading(), ..Route::default() };
    if own.is_none() && plan.reference.is_none() && !plan.needs_endpoint() {
        return Ok((plan, route));
    }
    let mut endpoints: Vec<_> = match own {
        Some(places) if places.is_empty() => {
            return Err(Refusal::new(503, "no_endpoints", "No model server is ready."));
        }
        Some(places) => places.iter().filter_map(|&place| settings.endpoints.get(place as usize)).collect(),
        None => settings.endpoints.iter().collect(),
    };
    let first = turn(occasion, endpoints.len());
    endpoints.rotate_left(first);
    match plan.reference {
        Some(reference) => route.search(reference.search(endpoints.into_iter().cloned().collect())),
        None => route.destinations = usher_wire::destinations(endpoints.iter()),
    }
    Ok((plan, route))
}

/// A prefiller for a request whose decoder cannot do without one.
fn pair<'a>(settings: &'a Settings, plan: &Plan, occasion: Occasion) -> Option<&'a Pair> {
    let lists_model = |pair: &Pair| plan.model.as_ref().is_some_and(|model| pair.models.contains(model));
    let is_listed = settings.pairs.iter().any(lists_model);
    let serving: Vec<_> = settings.pairs.iter().filter(|pair| !is_listed || lists_model(pair)).collect();
    // Other bits than those that choose the decoder.
    let at = (occasion.random() >> 16).checked_rem(serving.len() as u64)?;
    serving.get(at as usize).copied().filter(|_| plan.api.generates())
}

/// A place in a list of this `length`, or 0.
fn turn(occasion: Occasion, length: usize) -> usize {
    occasion.random().checked_rem(length as u64).unwrap_or(0) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_spread_over_the_pods_of_their_model_and_reach_no_other() {
        let models = vec![("m".into(), vec![0, 1]), ("gone".into(), vec![])];
        let settings = Settings { endpoints: ["a", "b", "c"].map(String::from).into(), models, ..Settings::default() };
        let route = |model: &str, unique| {
            let body = format!(r#"{{"messages":[{{"model":"x"}}],"model":"{model}"}}"#);
            route(&settings, &Head::default(), body.as_bytes(), true, Occasion { unique, ..Occasion::default() })
                .map(|(route, _)| route)
        };
        let lists = (0..100).step_by(2).map(|unique| route("m", unique).unwrap().destinations);
        let (a, b): (Vec<_>, Vec<_>) = lists.partition(|list| list == "a,b,a,b");
        assert!(a.len() > 15 && b.len() > 15 && b.iter().all(|list| list == "b,a,b,a"));
        assert_eq!(route("gone", 0).unwrap_err().status, 503);
    }
}

//! What filters are told ahead of any request, so that they can route without the sidecar.

use std::sync::Arc;

use usher_picker::{EndpointView, Snapshot};
use usher_wire::{EncodedSettings, Pair, Settings};

use crate::reader::Rules;

/// This takes time in proportion to the pool's endpoints times their models.
pub fn encode(rules: &Rules, pool: &Snapshot) -> EncodedSettings {
    let decoders: Vec<_> = pool.decoders().map(|decoder| decoder.address).collect();
    let place = |address| Some(decoders.binary_search(&address).ok()? as u32);
    let model =
        |(name, addresses): (Arc<str>, Vec<_>)| (name.to_string(), addresses.into_iter().filter_map(place).collect());
    EncodedSettings::new(&Settings {
        rules: rules.intake.rules.clone(),
        endpoints: decoders.iter().map(ToString::to_string).collect(),
        models: pool.model_map().into_iter().map(model).collect(),
        pairs: pairs(rules, pool).collect(),
        needs_text: rules.intake.rules.reads_text() || !rules.overflow_names.is_empty(),
    })
}

/// A prefiller of a revision that has no decoder is left out.
fn pairs(rules: &Rules, pool: &Snapshot) -> impl Iterator<Item = Pair> {
    let pairing = rules.pairing.as_ref().filter(|_| rules.intake.rules.always_splits);
    pool.prefillers().filter_map(move |view| {
        let prefiller = pairing?.target(&view.name, view.address, view.abilities, view.ranks.len().max(1) as u16);
        let decoders = view.revision.as_ref().map(|own| {
            let suits = |other: &EndpointView| {
                other.revision.as_ref().is_none_or(|revision| revision == own)
                    && other.models.bases().next() == view.models.bases().next()
            };
            Vec::from_iter(pool.decoders().zip(0..).filter(|(other, _)| suits(other)).map(|(_, place)| place))
        });
        let models = view.models.names().map(ToString::to_string).collect();
        decoders.as_ref().is_none_or(|places| !places.is_empty()).then_some(Pair { prefiller, models, decoders })
    })
}

//! What filters are told ahead of any request, so that they can route without the sidecar.

use std::sync::Arc;

use usher_picker::Snapshot;
use usher_wire::{EncodedSettings, Settings};

use crate::reader::Rules;

/// This takes time in proportion to the pool's endpoints times their models.
pub fn encode(rules: &Rules, pool: &Snapshot) -> EncodedSettings {
    let decoders: Vec<_> = pool.decoders().map(|decoder| decoder.address).collect();
    let place = |address| Some(decoders.binary_search(&address).ok()? as u32);
    let model =
        |(name, addresses): (Arc<str>, Vec<_>)| (name.to_string(), addresses.into_iter().filter_map(place).collect());
    let prefillers = pool.prefillers().filter(|_| rules.intake.rules.always_splits);
    EncodedSettings::new(&Settings {
        rules: rules.intake.rules.clone(),
        endpoints: decoders.iter().map(ToString::to_string).collect(),
        models: pool.model_map().into_iter().map(model).collect(),
        prefillers: prefillers
            .map(|it| (it.address.to_string(), it.models.names().map(ToString::to_string).collect()))
            .collect(),
        bootstrap_port: rules.pairing.as_ref().map_or(0, |pairing| pairing.bootstrap_port),
    })
}

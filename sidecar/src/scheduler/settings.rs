//! What filters are told ahead of any request.

use usher_picker::PoolSnapshot;
use usher_wire::{EncodedSettings, FilterSettings};
use xxhash_rust::xxh3::xxh3_64;

use super::reader::Rules;

/// This takes time in proportion to the pool's endpoints times their models.
pub fn encode(rules: &Rules, pool: &PoolSnapshot) -> EncodedSettings {
    let texts = |addresses: Vec<_>| addresses.iter().map(ToString::to_string).collect();
    let models = pool.model_map().into_iter().map(|(model, addresses)| (model.to_string(), texts(addresses))).collect();
    let mut settings = FilterSettings { version: 0, headers: rules.headers().map(String::from).collect(), models };
    settings.version = xxh3_64(EncodedSettings::new(&settings).as_bytes());
    EncodedSettings::new(&settings)
}

//! What filters are told ahead of any request.

use usher_picker::PoolSnapshot;
use usher_wire::{EncodedSettings, FilterSettings, pairing::Standby};
use xxhash_rust::xxh3::xxh3_64;

use super::{
    pairing::{Pairing, Protocol},
    reader::Rules,
};

/// This takes time in proportion to the pool's endpoints times their models.
pub fn encode(rules: &Rules, pool: &PoolSnapshot) -> EncodedSettings {
    let texts = |addresses: Vec<_>| addresses.iter().map(ToString::to_string).collect();
    let models = pool.model_map().into_iter().map(|(model, addresses)| (model.to_string(), texts(addresses))).collect();
    let mut settings = FilterSettings { version: 0, headers: rules.headers().map(String::from).collect(), models };
    let standby = rules.pairing.as_deref().map(|pairing| standby(pairing, pool));
    settings.version = xxh3_64(EncodedSettings::new(&settings).as_bytes());
    settings.version ^= standby.as_ref().and_then(|it| postcard::to_stdvec(it).ok()).map_or(0, |bytes| xxh3_64(&bytes));
    EncodedSettings::new(&settings).with_standby(standby)
}

fn standby(pairing: &Pairing, pool: &PoolSnapshot) -> Standby {
    let mut standby = Standby::default();
    standby.bootstrap_port = pairing.bootstrap_port;
    for (address, models) in pool.prefillers().filter(|_| pairing.protocol == Protocol::Sglang) {
        standby.prefillers.push((address.to_string(), models.map(ToString::to_string).collect()));
    }
    standby
}

//! The tenants of the config file.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context as _, bail, ensure};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use usher_api::{
    HEADER_BYTES,
    tenants::{Grant, KeyHash, Tenants},
};
use usher_scheduler::budgets::{LimitTable, Limits};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    keys: Option<Vec<Key>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    objective: Option<String>,
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    models: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    limits: Option<Limits>,
}

#[derive(Clone, Copy, Debug)]
struct Key(KeyHash);

/// The tenants as requests are judged by them.
#[derive(Clone, Debug, Default)]
pub struct Compiled {
    pub tenants: Arc<Tenants>,
    pub limits: Arc<LimitTable>,
    /// Whether any has `keys`, even an empty list.
    pub has_keys: bool,
}

/// A list whose entries are all commented out is null. That is an empty list, and not a missing one.
pub fn present<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(field: D) -> Result<Option<T>, D::Error> {
    Ok(Some(Option::deserialize(field)?.unwrap_or_default()))
}

impl Compiled {
    pub fn new(
        listed: &BTreeMap<String, Option<Spec>>,
        usual: Option<&Spec>,
        is_objective: impl Fn(&str) -> bool,
    ) -> anyhow::Result<Self> {
        let (mut tenants, mut limits, blank) = (Tenants::default(), LimitTable::default(), Spec::default());
        for (name, spec) in listed {
            let spec = spec.as_ref().unwrap_or(&blank);
            let is_fit =
                (1..=HEADER_BYTES).contains(&name.len()) && name.trim() == name && !name.contains(char::is_control);
            ensure!(
                is_fit,
                "tenants: {name:?} is no name: give 1 to {HEADER_BYTES} bytes, with no space at either end"
            );
            let (grant, own) = spec.split(&is_objective).with_context(|| format!("tenants.{name}"))?;
            tenants.grants.insert(name.clone(), grant);
            limits.listed.insert(name.clone(), own);
            for Key(hash) in spec.keys.iter().flatten() {
                if let Some(other) = tenants.keys.insert(*hash, name.clone()).filter(|other| other != name) {
                    bail!("tenants.{name}.keys: one of them is also a key of {other}");
                }
            }
        }
        if let Some(spec) = usual {
            ensure!(spec.keys.is_none(), "tenantDefaults: a key must belong to one of the tenants");
            (tenants.usual_grant, limits.usual) = spec.split(&is_objective).context("tenantDefaults")?;
        }
        let has_keys = listed.values().flatten().any(|spec| spec.keys.is_some());
        Ok(Self { tenants: tenants.into(), limits: limits.into(), has_keys })
    }
}

impl Spec {
    fn split(&self, is_objective: impl Fn(&str) -> bool) -> anyhow::Result<(Grant, Limits)> {
        if let Some(name) = self.objective.as_deref().filter(|name| !is_objective(name)) {
            bail!("{name} is not one of the objectives");
        }
        let limits = self.limits.unwrap_or_default();
        ensure!(
            limits.cached_token_weight.is_none_or(|it| (0.0..=1.0).contains(&it)),
            "cachedTokenWeight must be from 0 to 1"
        );
        Ok((Grant { objective: self.objective.clone(), models: self.models.clone() }, limits))
    }
}

/// The error does not quote the text, which may be a key that was pasted by mistake.
impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let hash = String::deserialize(input).ok().and_then(|text| KeyHash::parse(&text));
        hash.map(Self)
            .ok_or_else(|| D::Error::custom("expected sha256: and 64 hex digits, as `usher key new` prints them"))
    }
}

/// Enough to tell which key it is. With all of the hash, a key that somebody chose could be guessed.
impl Serialize for Key {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&format_args!("{:.13}…", self.0.to_string()))
    }
}

//! An objective as the config file has it: a priority, or a priority with targets.

use std::{fmt, time::Duration};

use anyhow::ensure;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, value::MapAccessDeserializer},
};
use usher_api::request::{Objective, Slo, WhenLate};

use crate::base::flags::{self, Period};

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(remote = "Self", default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Spec {
    priority: i32,
    ttft: Option<Period>,
    #[serde(rename = "ttftPer1k", serialize_with = "flags::show", deserialize_with = "flags::read")]
    ttft_per_1k: Duration,
    tpot: Option<Period>,
    when_late: WhenLate,
}

impl Spec {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(self.ttft.is_some() || self.ttft_per_1k.is_zero(), "ttftPer1k adds to a ttft, so give that too");
        Ok(())
    }

    pub fn objective(&self) -> Objective {
        let limit = |period: Option<Period>| period.map_or(Slo::NO_LIMIT, |period| period.0);
        let slo = Slo { ttft: limit(self.ttft), ttft_per_1k: self.ttft_per_1k, tpot: limit(self.tpot) };
        Objective { slo: (slo != Slo::LOOSEST).then_some(slo), when_late: self.when_late, ..self.priority.into() }
    }
}

impl Serialize for Spec {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        if self.objective() == self.priority.into() {
            out.serialize_i32(self.priority)
        } else {
            Self::serialize(self, out)
        }
    }
}

/// An untagged enum would hide which field is wrong.
impl<'de> Deserialize<'de> for Spec {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(NumberOrMap)
    }
}

struct NumberOrMap;

impl<'de> de::Visitor<'de> for NumberOrMap {
    type Value = Spec;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a whole number, or a map with priority, ttft, ttftPer1k, tpot and whenLate")
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Spec, E> {
        let priority = number.try_into().map_err(|_| E::custom(format!("{number} is too large for a priority")))?;
        Ok(Spec { priority, ..Spec::default() })
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Spec, E> {
        self.visit_i64(number.try_into().unwrap_or(i64::MAX))
    }

    /// A template may have put the number in quotes.
    fn visit_str<E: de::Error>(self, text: &str) -> Result<Spec, E> {
        text.parse().map_err(|_| E::invalid_value(de::Unexpected::Str(text), &self)).and_then(|it| self.visit_i64(it))
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Spec, A::Error> {
        Spec::deserialize(MapAccessDeserializer::new(map))
    }
}

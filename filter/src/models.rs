//! Reads a body while the sidecar cannot, chiefly to keep requests on pods that serve their model.

use std::fmt;

use serde::de::{DeserializeOwned, Deserializer as _, IgnoredAny, MapAccess, Visitor};
use usher_wire::multipart;

/// The destination list for a body, if its model is in `models`. `turn` spreads the requests over the model's pods.
pub fn destinations(models: &[(String, Vec<String>)], body: &[u8], turn: u64) -> Option<String> {
    let model = match multipart::model_span(body) {
        Some(span) => String::from_utf8_lossy(body.get(span)?).into(),
        None => model_of(body)?,
    };
    let (_, endpoints) = models.iter().find(|(name, _)| *name == model)?;
    // Scattered, so that models which take turns do not each stick to one pod.
    let first = (turn.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32).checked_rem(endpoints.len() as u64)?;
    Some(usher_wire::destinations(endpoints.iter().cycle().skip(first as usize).take(endpoints.len())))
}

pub fn model_of(body: &[u8]) -> Option<String> {
    member(body, "model")
}

pub fn streams(body: &[u8]) -> bool {
    member(body, "stream") == Some(true)
}

/// A top-level member of a JSON body, of which the start is enough.
fn member<T: DeserializeOwned>(body: &[u8], name: &str) -> Option<T> {
    let mut value = None;
    // The search stops at the member, and the parser takes the unread rest for an error.
    let _ = serde_json::Deserializer::from_slice(body).deserialize_map(Search { name, value: &mut value });
    value
}

struct Search<'a, T> {
    name: &'a str,
    value: &'a mut Option<T>,
}

impl<'de, T: DeserializeOwned> Visitor<'de> for Search<'_, T> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(key) = members.next_key::<String>()? {
            if key == self.name {
                *self.value = members.next_value()?;
                break;
            }
            members.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_top_level_model_counts_and_a_cut_body_will_do() {
        assert_eq!(model_of(br#"{"messages":[{"model":"x"}],"model":"a\u002fb","prom"#).as_deref(), Some("a/b"));
        for body in [&br#"{"messages":[{"model":"x"}]}"#[..], br#"{"model":3}"#, b"[]", b"\xff"] {
            assert_eq!(model_of(body), None);
        }
    }

    #[test]
    fn requests_spread_over_the_pods_of_their_model() {
        let models = [("m".into(), vec!["a".into(), "b".into()]), ("gone".into(), vec![])];
        let lists = (0..100).step_by(2).filter_map(|turn| destinations(&models, br#"{"model":"m"}"#, turn));
        let (a, b): (Vec<_>, Vec<_>) = lists.partition(|list| list == "a,b,a,b");
        assert!(a.len() > 15 && b.len() > 15 && b.iter().all(|list| list == "b,a,b,a"));
        assert_eq!(destinations(&models, br#"{"model":"gone"}"#, 0), None);
    }
}

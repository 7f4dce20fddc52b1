//! How a request bears on the responses that servers store.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::prompt::Body;

/// A hash of a response's id. The id itself is enough to read the response, so it is kept nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ResponseKey(u64);

impl ResponseKey {
    pub fn of(id: &str) -> Self {
        Self(xxh3_64(id.as_bytes()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Storage {
    /// The response that the request continues, reads, cancels or deletes.
    pub refers_to: Option<ResponseKey>,
    /// Whether the server may store the response to this request.
    pub creates: bool,
}

impl Storage {
    pub(super) fn of(path: &str, body: Option<&Body>) -> Self {
        let mut rest = path.split('/').skip_while(|&part| part != "responses").filter(|part| !part.is_empty());
        match (rest.next(), rest.next(), body) {
            (Some(_), None, Some(body)) => Self {
                refers_to: body.previous_response().as_deref().map(ResponseKey::of),
                creates: body.flag("store") != Some(false),
            },
            (Some(_), Some(id), _) if !["render", "input_tokens", "compact"].contains(&id) => {
                Self { refers_to: Some(ResponseKey::of(id)), creates: false }
            }
            _ => Self::default(),
        }
    }
}

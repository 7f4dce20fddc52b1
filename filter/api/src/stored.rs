//! The responses that a server stores.
//!
//! vLLM and SGLang store a response under the `request_id` of its request. usher sets that to a [`ResponseId`], which
//! says whose the response is and where. So any replica knows both with no record, and so does the filter alone. An id
//! cannot be forged, since one that is changed no longer names the response.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{MAX_RETRIES_HEADER, PER_TRY_TIMEOUT_HEADER};

const PREFIX: &str = "resp_";
/// A background response is counted by the first read that shows its tokens, if that comes within this time.
pub const COUNTED_WITHIN: Duration = Duration::from_secs(3600);

/// A search moves on from a server that has not begun to answer a read in this time.
const SEARCH_PATIENCE: Duration = Duration::from_secs(2);
/// The same where the first server is the one that the id names.
const HOLDER_PATIENCE: Duration = Duration::from_secs(10);
const MAX_SEARCHED: usize = 1024;

/// A hash of a response's id and its tenant. The id itself is kept nowhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ResponseKey(u64);

impl ResponseKey {
    pub fn of(id: &str, tenant: Option<&str>) -> Self {
        Self(xxh3_64_with_seed(id.as_bytes(), tenant.map_or(0, |name| xxh3_64(name.as_bytes()))))
    }
}

/// With its prefix it has 63 characters, since some clients allow 64 at most.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ResponseId {
    /// What keeps the id from being guessed.
    nonce: [u8; 12],
    /// Hashes of the address that the request was sent to, and of its model.
    endpoint: [u8; 3],
    model: [u8; 3],
    /// For a background response, the last bits of the minute in which it was made. Otherwise zero.
    minute: [u8; 3],
    owner: [u8; 8],
}

impl ResponseId {
    /// `made` is the time since 1970, for a background response. `seed` must be secret, and new for each id.
    pub(crate) fn new(seed: &[u8], tenant: Option<&str>, endpoint: &str, model: &str, made: Option<Duration>) -> Self {
        let nonce = digest(&[], seed);
        Self {
            nonce,
            endpoint: digest(&nonce, endpoint.as_bytes()),
            model: digest(&nonce, model.as_bytes()),
            minute: made.map(minute).unwrap_or_default(),
            owner: digest(&nonce, tenant.unwrap_or_default().as_bytes()),
        }
    }

    /// `None` for an id that usher did not make.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let bytes = hex::decode(text.strip_prefix(PREFIX)?).ok()?;
        let (&nonce, rest) = bytes.split_first_chunk()?;
        let (&endpoint, rest) = rest.split_first_chunk()?;
        let (&model, rest) = rest.split_first_chunk()?;
        let (&minute, rest) = rest.split_first_chunk()?;
        Some(Self { nonce, endpoint, model, minute, owner: rest.try_into().ok()? })
    }

    pub(crate) fn text(&self) -> String {
        let parts: [&[u8]; 5] = [&self.nonce, &self.endpoint, &self.model, &self.minute, &self.owner];
        format!("{PREFIX}{}", hex::encode(parts.concat()))
    }

    pub(crate) fn belongs_to(&self, tenant: Option<&str>) -> bool {
        self.owner == digest(&self.nonce, tenant.unwrap_or_default().as_bytes())
    }

    pub(crate) fn was_written_by(&self, model: &str) -> bool {
        self.model == digest(&self.nonce, model.as_bytes())
    }

    pub fn was_sent_to(&self, endpoint: &str) -> bool {
        self.endpoint == digest(&self.nonce, endpoint.as_bytes())
    }

    /// Whether it is that of a background response which a read may still have to count.
    pub(crate) fn may_be_uncounted(&self, now: Duration) -> bool {
        let minutes_ago = |minutes| minute(now.saturating_sub(Duration::from_secs(60 * minutes)));
        self.minute != [0; 3] && (0..COUNTED_WITHIN.as_secs() / 60).any(|minutes| minutes_ago(minutes) == self.minute)
    }
}

impl fmt::Debug for ResponseId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseId").finish_non_exhaustive()
    }
}

/// The stored response that a request continues, reads, cancels or deletes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reference {
    pub key: ResponseKey,
    /// `None` if the client or the engine chose the id.
    pub id: Option<ResponseId>,
    /// Whether the request has a prompt to run, so that its answer may take long.
    pub is_continued: bool,
}

/// Has Envoy try endpoints in turn for as long as they answer 404. It does so with the client's own credentials.
#[derive(Debug)]
pub struct Search {
    pub destinations: String,
    pub headers: Vec<(&'static str, String)>,
}

impl Reference {
    /// The endpoint that the id names comes first. The response is on another only if Envoy retried its request.
    pub fn search(&self, mut endpoints: Vec<String>) -> Search {
        let holder = endpoints.iter().position(|endpoint| self.id.is_some_and(|id| id.was_sent_to(endpoint)));
        endpoints.rotate_left(holder.unwrap_or(0));
        endpoints.truncate(MAX_SEARCHED);
        let mut retry_on = String::from("retriable-status-codes,connect-failure");
        let mut headers = vec![("x-envoy-retriable-status-codes", "404".into())];
        if !self.is_continued && endpoints.len() > 1 {
            let patience = if holder.is_some() { HOLDER_PATIENCE } else { SEARCH_PATIENCE };
            retry_on += ",reset";
            headers.push((PER_TRY_TIMEOUT_HEADER, patience.as_millis().to_string()));
            // The holder has the last word, so that one which is only slow does not pass for one that has lost the response.
            endpoints.extend(holder.and(endpoints.first().cloned()));
        }
        headers.push(("x-envoy-retry-on", retry_on));
        headers.push((MAX_RETRIES_HEADER, endpoints.len().saturating_sub(1).to_string()));
        Search { destinations: endpoints.join(","), headers }
    }
}

fn digest<const N: usize>(nonce: &[u8], text: &[u8]) -> [u8; N] {
    *Sha256::new().chain_update(nonce).chain_update(text).finalize().first_chunk().unwrap_or(&[0; N])
}

fn minute(since_1970: Duration) -> [u8; 3] {
    let [.., high, middle, low] = (since_1970.as_secs() / 60).to_be_bytes();
    [high, middle, low]
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::from_secs(1_800_000_000);

    #[test]
    fn an_id_tells_its_owner_its_pod_and_its_model() {
        let text = ResponseId::new(b"seed", Some("search"), "10.0.0.7:80", "big", None).text();
        let id = ResponseId::parse(&text).unwrap();
        assert_eq!(text.len(), 63);
        assert!(id.belongs_to(Some("search")) && id.was_sent_to("10.0.0.7:80") && id.was_written_by("big"));
        assert!(!id.belongs_to(Some("support")) && !id.belongs_to(None));
        assert!(!id.was_sent_to("10.0.0.8:80") && !id.was_written_by("small") && !id.may_be_uncounted(NOW));
        assert_eq!(ResponseId::parse("resp_33ebc5ae4a434ac79b53871785a7fdd4"), None);
    }

    #[test]
    fn a_read_may_count_a_background_response_for_an_hour() {
        let id = ResponseId::new(b"seed", None, "", "", Some(NOW));
        let after = |minutes: u64| id.may_be_uncounted(NOW + Duration::from_secs(60 * minutes));
        assert_eq!([0, 59, 60].map(after), [true, true, false]);
    }
}

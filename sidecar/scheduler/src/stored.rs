//! Which endpoint holds each stored response.

use std::{collections::VecDeque, net::SocketAddr, sync::Arc};

use foldhash::HashMap;
use usher_api::{request::Writer, stored::ResponseKey};
use usher_picker::{Picker, Prompt};

use crate::request::{BYTES_PER_TOKEN, RequestState};

/// Past this the oldest are forgotten. It is room for 100,000 short conversations, or 8,000 of 32,000 tokens.
const MAX_WEIGHT: usize = 32 << 20;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StoredResponse {
    pub key: ResponseKey,
    pub address: SocketAddr,
    /// The conversation that led to the response, which a request that continues it finds cached.
    pub prompt: Arc<Prompt>,
    /// 0 until some replica has seen them.
    pub output_tokens: u32,
    /// Other replicas are not told.
    pub model: Option<Arc<str>>,
}

impl StoredResponse {
    pub fn weight(&self) -> usize {
        256 + size_of_val(self.prompt.blocks())
    }
}

#[derive(Debug, Default)]
pub(crate) struct StoredResponses {
    by_key: HashMap<ResponseKey, StoredResponse>,
    oldest_first: VecDeque<ResponseKey>,
    weight: usize,
}

impl StoredResponses {
    pub fn get(&self, key: ResponseKey) -> Option<&StoredResponse> {
        self.by_key.get(&key)
    }

    pub fn writer(&self, key: ResponseKey) -> Writer {
        self.get(key).map_or(Writer::NotOnRecord, |stored| Writer::Model(stored.model.as_deref().map(String::from)))
    }

    /// Binds a request to the endpoint that holds the response which it refers to, or else has it search.
    pub fn bind(&self, tracked: &mut RequestState, picker: &Picker) {
        let Some(reference) = tracked.reference else { return };
        let request = &mut tracked.request;
        let endpoints = || picker.addresses(request.model.as_deref());
        match self.get(reference.key).filter(|stored| endpoints().any(|address| address == stored.address)) {
            Some(stored) => {
                request.subset = Some(vec![stored.address]);
                if request.prompt.bytes() > 0 {
                    let output_bytes = stored.output_tokens.saturating_mul(BYTES_PER_TOKEN);
                    request.prompt = stored.prompt.continued(output_bytes, &request.prompt).into();
                }
            }
            None => {
                let named = reference.id.and_then(|id| endpoints().find(|it| id.was_sent_to(&it.to_string())));
                tracked.searches = request.subset.is_none();
                request.subset = named.map(|address| vec![address]).or(request.subset.take());
            }
        }
    }

    pub fn insert(&mut self, response: StoredResponse) {
        let key = response.key;
        self.weight += response.weight();
        match self.by_key.insert(key, response) {
            Some(replaced) => self.weight -= replaced.weight(),
            None => self.oldest_first.push_back(key),
        }
        while let Some(oldest) = self.oldest_first.pop_front_if(|_| self.weight > MAX_WEIGHT) {
            self.weight -= self.by_key.remove(&oldest).map_or(0, |response| response.weight());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_are_forgotten_first() {
        let (mut responses, key) =
            (StoredResponses::default(), |serial: usize| ResponseKey::of(&serial.to_string(), None));
        for serial in (0..200_000).flat_map(|serial| [serial; 2]) {
            let address = ([10, 0, 0, 1], 80).into();
            responses.insert(StoredResponse {
                key: key(serial),
                address,
                prompt: Arc::default(),
                output_tokens: 0,
                model: None,
            });
        }
        assert_eq!((responses.by_key.len(), responses.oldest_first.len()), (MAX_WEIGHT / 256, MAX_WEIGHT / 256));
        assert!(responses.get(key(0)).is_none() && responses.get(key(199_999)).is_some());
    }
}

//! Which endpoint holds each stored response.

use std::{collections::VecDeque, net::SocketAddr, sync::Arc};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use usher_picker::{Prompt, intake::ResponseKey};
use usher_wire::{Route, Steps};

/// Past this the oldest are forgotten. It is room for 100,000 short conversations, or 8,000 of 32,000 tokens.
const MAX_WEIGHT: usize = 32 << 20;
/// A response that is not known is looked for on so many endpoints at most.
const MAX_SEARCHED: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredResponse {
    pub key: ResponseKey,
    pub address: SocketAddr,
    /// The conversation that led to the response, which a request that continues it finds cached.
    pub prompt: Arc<Prompt>,
    pub output_tokens: u32,
}

impl StoredResponse {
    pub fn weight(&self) -> usize {
        256 + size_of_val(self.prompt.blocks())
    }
}

#[derive(Debug, Default)]
pub(super) struct StoredResponses {
    by_key: HashMap<ResponseKey, StoredResponse>,
    oldest_first: VecDeque<ResponseKey>,
    weight: usize,
}

impl StoredResponses {
    pub fn get(&self, key: ResponseKey) -> Option<&StoredResponse> {
        self.by_key.get(&key)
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

/// Has Envoy try the endpoints in turn for as long as they answer 404. It does so with the client's own credentials.
pub(super) fn search(
    first: &[SocketAddr],
    all: impl Iterator<Item = SocketAddr>,
    route: &mut Route,
    steps: &mut Steps,
) {
    let others = all.filter(|address| !first.contains(address));
    let list: Vec<_> = first.iter().copied().chain(others).take(MAX_SEARCHED).map(|it| it.to_string()).collect();
    route.destinations = list.join(",");
    steps.set_header("x-envoy-retry-on", "retriable-status-codes,connect-failure");
    steps.set_header("x-envoy-retriable-status-codes", 404);
    steps.set_header("x-envoy-max-retries", list.len() - 1);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_are_forgotten_first() {
        let (mut responses, key) = (StoredResponses::default(), |serial: usize| ResponseKey::of(&serial.to_string()));
        for serial in (0..200_000).flat_map(|serial| [serial; 2]) {
            let address = ([10, 0, 0, 1], 80).into();
            responses.insert(StoredResponse { key: key(serial), address, prompt: Arc::default(), output_tokens: 0 });
        }
        assert_eq!((responses.by_key.len(), responses.oldest_first.len()), (MAX_WEIGHT / 256, MAX_WEIGHT / 256));
        assert!(responses.get(key(0)).is_none() && responses.get(key(199_999)).is_some());
    }
}

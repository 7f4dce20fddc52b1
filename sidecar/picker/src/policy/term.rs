//! The parts that costs are made of.

/// Declares each term with its meaning, its name and its advantage, so that none can lack one.
macro_rules! terms {
    ($(#[doc = $meaning:literal] $term:ident = $name:literal, $advantage:literal;)*) => {
        /// One part of a candidate's cost.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Term {
            $(#[doc = $meaning] $term,)*
        }

        impl Term {
            /// As in `/debug/picks`.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$term => $name,)*
                }
            }

            /// What it counts, in a sentence.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$term => $meaning.trim_ascii_start(),)*
                }
            }

            /// Says that an endpoint beat a rival on this term. The rival's name completes the sentence.
            pub fn advantage(self) -> &'static str {
                match self {
                    $(Self::$term => $advantage,)*
                }
            }
        }
    };
}

terms! {
    /// The wait for the prefills ahead of the request.
    Queue = "queue", "the queue is shorter there than on";
    /// The request's own prefill, how that stalls others, and what another pod's cache would have saved.
    Prefill = "prefill", "its prefill costs less there than on";
    /// Receiving the cache that another pod computes.
    Transfer = "transfer", "the transfer is quicker there than to";
    /// Live prefixes and conversations that the prompt would push out of the cache.
    Eviction = "eviction", "the prompt evicts less there than on";
    /// The response, at the pod's speed and beside its other requests.
    Decode = "decode", "responses are written faster there than on";
    /// The wait for a slot or for KV cache.
    Saturation = "saturation", "there is more room there than on";
    /// The pod holds far more requests than its peers.
    Surplus = "surplus", "too many requests are on";
    /// The pod has lately failed more than its peers.
    Failures = "failures", "fewer requests have failed there than on";
    /// Loading a LoRA adapter.
    Adapter = "adapter", "the adapter is ready sooner there than on";
    /// A hash of the prompt, which breaks ties the same way on every replica.
    Rendezvous = "rendezvous", "a hash of the prompt broke the tie with";

    // Only the baselines have the rest.

    /// How many places the pod is behind round robin's next.
    Turn = "turn", "that pod's turn comes before that of";
    /// Requests in flight.
    InFlight = "in_flight", "fewer requests are in flight there than on";
    /// The share of the KV cache that is in use.
    KvUsage = "kv_usage", "the KV cache is emptier there than on";
    /// The share of the prompt that is not cached.
    Prefix = "prefix", "a little more of the prompt is cached there than on";
    /// Prompt tokens that wait for their prefill.
    QueuedTokens = "queued_tokens", "the queue is shorter there than on";
    /// The pod failed a filter that others passed.
    FilteredOut = "filtered_out", "a filter of the policy ruled out";
    /// The prompt's tokens that are not cached.
    UncachedTokens = "uncached_tokens", "a little more of the prompt is cached there than on";
    /// Tokens to prefill, times requests in flight.
    TokensTimesRequests = "tokens_times_requests", "tokens times requests is lower there than on";
    /// KV cache that requests in flight hold, with this one.
    ActiveTokens = "active_tokens", "requests hold less KV cache there than on";
}

impl Term {
    /// Whether a longer cached prefix lowers this term.
    pub fn favours_cache(self) -> bool {
        use Term::{FilteredOut, Prefill, Prefix, TokensTimesRequests, Transfer, UncachedTokens};
        matches!(self, Prefill | Transfer | Prefix | UncachedTokens | TokensTimesRequests | FilteredOut)
    }
}

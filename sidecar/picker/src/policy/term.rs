//! The parts that costs are made of.

/// Declares each term with its name and its merit, so that none can lack either.
macro_rules! terms {
    ($($(#[$doc:meta])* $term:ident = $name:literal, $merit:literal;)*) => {
        /// One part of a candidate's cost.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Term {
            $($(#[$doc])* $term,)*
        }

        impl Term {
            /// A stable name, as in [`Candidate::terms`](crate::Candidate::terms).
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$term => $name,)*
                }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$term),)*
                    _ => None,
                }
            }

            /// Why an endpoint was picked, if it won on this term.
            pub fn merit(self) -> &'static str {
                match self {
                    $(Self::$term => $merit,)*
                }
            }
        }
    };
}

terms! {
    /// The wait for the prefills ahead of the request.
    Queue = "queue", "the shortest queue";
    /// The request's own prefill, and how that stalls others.
    Prefill = "prefill", "the quickest prefill";
    /// Receiving the cache that another endpoint computes.
    Transfer = "transfer", "the quickest transfer";
    /// Prefill that another endpoint's cache would have saved.
    Repeat = "repeat", "a slightly longer cached prefix";
    /// Live prefixes that the prompt would push out of the cache.
    Eviction = "eviction", "the least to evict";
    /// Live conversations that would no longer fit in the cache.
    Displacement = "displacement", "the most room for its conversation";
    /// How the request and those on the endpoint slow each other.
    Decode = "decode", "the least loaded";
    /// The wait for a slot or for KV cache.
    Saturation = "saturation", "the most room";
    /// The response's own decoding and the fixed delay, at the endpoint's speed.
    Speed = "speed", "the fastest";
    /// The delay that requests in flight have been seen to cause beyond what the other terms predict.
    Crowding = "crowding", "the least loaded";
    /// The endpoint holds far more requests than its peers.
    Surplus = "surplus", "the next best holds too many requests";
    /// What staying on an endpoint that is lastingly busier than another costs a conversation over its further turns.
    Imbalance = "imbalance", "a move to a less loaded pod";
    /// The endpoint has lately failed more than its peers.
    Failures = "failures", "the next best has been failing";
    /// Loading a LoRA adapter.
    Adapter = "adapter", "the quickest to have the adapter loaded";
    /// The endpoint has just joined.
    SlowStart = "slow_start", "the next best is still warming up";
    /// A hash of the prompt, which breaks ties the same way on every replica.
    Rendezvous = "rendezvous", "a tie among equal pods";

    // Only the baselines have the rest.

    /// How many places the endpoint is behind round robin's next.
    Turn = "turn", "its turn";
    /// Requests in flight.
    InFlight = "in_flight", "the least loaded";
    /// The share of the KV cache that is in use.
    KvUsage = "kv_usage", "the most room";
    /// The share of the prompt that is not cached.
    Prefix = "prefix", "a slightly longer cached prefix";
    /// Prompt tokens that wait for their prefill.
    QueuedTokens = "queued_tokens", "the shortest queue";
    /// The endpoint failed a filter that others passed.
    FilteredOut = "filtered_out", "the lowest cost";
    /// The prompt's tokens that are not cached.
    UncachedTokens = "uncached_tokens", "a slightly longer cached prefix";
    /// Tokens to prefill, times requests in flight.
    TokensTimesRequests = "tokens_times_requests", "the least loaded";
    /// KV cache that requests in flight hold, with this one.
    ActiveTokens = "active_tokens", "the least loaded";
}

impl Term {
    /// Whether a longer cached prefix lowers this term.
    pub fn favours_cache(self) -> bool {
        use Term::{FilteredOut, Prefill, Prefix, Repeat, TokensTimesRequests, Transfer, UncachedTokens};
        matches!(self, Prefill | Transfer | Repeat | Prefix | UncachedTokens | TokensTimesRequests | FilteredOut)
    }
}

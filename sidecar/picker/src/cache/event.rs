//! What an engine says of its cache. Token ids and salts have no place here.

use xxhash_rust::xxh3::xxh3_64;

use super::tag::Tag;

/// Where a block is kept, fastest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tier {
    #[default]
    Gpu,
    Cpu,
    Disk,
}

/// A hybrid model has a cache for each kind of layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Group {
    pub index: u8,
    /// If its layers keep only the last tokens: how many.
    pub window: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CacheEvent {
    Stored(Store),
    Removed {
        hashes: Vec<u64>,
        tier: Tier,
        group: u8,
    },
    /// vLLM clears only the GPU.
    Cleared {
        all_tiers: bool,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Store {
    /// Each block follows the one before it.
    pub hashes: Vec<u64>,
    pub parent: Option<u64>,
    pub block_tokens: u32,
    pub tier: Tier,
    pub group: Group,
    /// That of the request which made the blocks.
    pub session: Option<Session>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Session {
    Tag(Tag),
    /// A hash of a client's own id.
    Other(u64),
}

impl Session {
    pub fn of(id: &str) -> Self {
        id.parse().map_or_else(|_| Self::Other(xxh3_64(id.as_bytes())), Self::Tag)
    }

    pub(crate) fn key(&self) -> u64 {
        match self {
            Self::Tag(tag) => tag.last().hash,
            Self::Other(hash) => *hash,
        }
    }
}

/// Where an engine takes a request's session id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tagging {
    Header,
    Body,
}

/// What comes from the feed of one engine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum News {
    /// The events that follow are all that there are, since the last that were told.
    Following(Tagging),
    Events(Vec<CacheEvent>),
    /// For this reason, no events come for now. The cache is inferred meanwhile.
    Paused(String),
    /// Events were lost, so what the earlier ones said may no longer be true.
    Gap,
    Restarted,
}

//! What an engine says of its cache. Token ids and salts have no place here.

use xxhash_rust::xxh3::xxh3_64;

use super::tag::Tag;

/// A pick may have to wait while so many blocks are applied.
const PIECE_BLOCKS: usize = 1024;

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

impl News {
    /// An engine's batch, in pieces that are each quick to apply. A store stays whole, since its end is a prompt's.
    pub fn of_batch(mut events: Vec<CacheEvent>) -> Vec<Self> {
        // A group with a window names blocks of the main group, which may come after it.
        events.sort_by_key(|event| matches!(event, CacheEvent::Stored(store) if store.group.window.is_some()));
        let mut pieces = vec![Vec::new()];
        let mut blocks = 0;
        let mut push = |event, size| {
            match pieces.last_mut().filter(|_| blocks < PIECE_BLOCKS) {
                Some(piece) => piece.push(event),
                None => {
                    pieces.push(vec![event]);
                    blocks = 0;
                }
            }
            blocks += size;
        };
        for event in events {
            match event {
                CacheEvent::Removed { hashes, tier, group } => {
                    for part in hashes.chunks(PIECE_BLOCKS) {
                        push(CacheEvent::Removed { hashes: part.into(), tier, group }, part.len());
                    }
                }
                CacheEvent::Stored(Store { ref hashes, .. }) => {
                    let size = hashes.len();
                    push(event, size);
                }
                CacheEvent::Cleared { .. } => push(event, 1),
            }
        }
        pieces.into_iter().map(Self::Events).collect()
    }
}

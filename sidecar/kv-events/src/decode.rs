//! A batch is `[time, events, rank]`. An event is a map, or in older engines an array that begins with its type.

use usher_picker::cache::{CacheEvent, Group, Session, Store, Tier};

use crate::{
    error::Error,
    msgpack::{Head, Reader},
};

/// The fields of the arrays, in order. They have only ever grown at the end.
const STORED: [&str; 11] = [
    "block_hashes",
    "parent_block_hash",
    "token_ids",
    "block_size",
    "lora_id",
    "medium",
    "lora_name",
    "extra_keys",
    "group_idx",
    "kv_cache_spec_kind",
    "kv_cache_spec_sliding_window",
];
const REMOVED: [&str; 3] = ["block_hashes", "medium", "group_idx"];

/// About how much memory an event takes here and in the picker: by itself, and for each block that it stores or names.
const EVENT_BYTES: usize = 256;
const STORED_BLOCK_BYTES: usize = 32;
const NAMED_BLOCK_BYTES: usize = 20;
/// A batch may take so many times its size, and this much in any case. Real hashes are too long to come near that.
const BUDGET_FACTOR: usize = 3;
const MIN_BUDGET: usize = 2 << 20;

/// Events of unknown types, and those about other hosts' memory, are left out. Removals in a row become one, and so do
/// stores that continue each other. `clears_all_tiers` says what the engine means by a clear.
pub fn decode(payload: &[u8], clears_all_tiers: bool) -> Result<Vec<CacheEvent>, Error> {
    batch(&mut Reader(payload), clears_all_tiers).ok_or(Error::Malformed)
}

fn batch(reader: &mut Reader<'_>, clears_all_tiers: bool) -> Option<Vec<CacheEvent>> {
    let mut budget = (reader.0.len() * BUDGET_FACTOR).max(MIN_BUDGET);
    let (Head::Array(2..), _, Head::Array(count)) = (reader.head()?, reader.value()?, reader.head()?) else {
        return None;
    };
    let mut events = Vec::new();
    for _ in 0..count {
        let mut fields = Fields::read(reader, budget / NAMED_BLOCK_BYTES)?;
        let (Some(tier), group, hashes) = (fields.tier(), fields.group, std::mem::take(&mut fields.hashes)) else {
            continue;
        };
        let is_new_on_gpu = fields.kind == b"BlockStored" && tier == Tier::Gpu;
        budget =
            budget.checked_sub(hashes.len() * if is_new_on_gpu { STORED_BLOCK_BYTES } else { NAMED_BLOCK_BYTES })?;
        let event = match fields.kind {
            b"BlockRemoved" => CacheEvent::Removed { hashes, tier, group },
            b"BlockStored" => CacheEvent::Stored(fields.store(hashes, tier)),
            b"AllBlocksCleared" => CacheEvent::Cleared { all_tiers: clears_all_tiers },
            _ => continue,
        };
        if !events.last_mut().is_some_and(|last| join(last, &event)) {
            budget = budget.checked_sub(EVENT_BYTES)?;
            events.push(event);
        }
    }
    Some(events)
}

/// Returns whether the `next` event has become a part of the `last`.
fn join(last: &mut CacheEvent, next: &CacheEvent) -> bool {
    let (earlier, later) = match (last, next) {
        (
            CacheEvent::Removed { hashes, tier, group },
            CacheEvent::Removed { hashes: more, tier: next_tier, group: next_group },
        ) if (*tier, *group) == (*next_tier, *next_group) => (hashes, more),
        (CacheEvent::Stored(last), CacheEvent::Stored(next))
            if next.parent.is_some_and(|parent| last.hashes.last() == Some(&parent))
                && (last.block_tokens, last.tier, last.group, &last.session)
                    == (next.block_tokens, next.tier, next.group, &next.session) =>
        {
            (&mut last.hashes, &next.hashes)
        }
        _ => return false,
    };
    earlier.extend(later);
    true
}

#[derive(Default)]
struct Fields<'a> {
    kind: &'a [u8],
    hashes: Vec<u64>,
    parent: Option<u64>,
    block_tokens: u32,
    medium: Option<&'a [u8]>,
    is_remote: bool,
    group: u8,
    attention: &'a [u8],
    window: Option<u32>,
    session: Option<&'a [u8]>,
}

impl<'a> Fields<'a> {
    fn read(reader: &mut Reader<'a>, max_hashes: usize) -> Option<Self> {
        let mut fields = Self::default();
        match reader.head()? {
            Head::Map(count) => {
                for _ in 0..count {
                    let name = if let Head::Text(name) = reader.value()? { name } else { &[] };
                    fields.set(name, reader, max_hashes)?;
                }
            }
            Head::Array(count @ 1..) => {
                fields.set(b"type", reader, max_hashes)?;
                let names = if fields.kind == b"BlockStored" { &STORED[..] } else { &REMOVED };
                for (name, _) in names.iter().chain(std::iter::repeat(&"")).zip(1..count) {
                    fields.set(name.as_bytes(), reader, max_hashes)?;
                }
            }
            _ => return None,
        }
        Some(fields)
    }

    fn set(&mut self, name: &[u8], reader: &mut Reader<'a>, max_hashes: usize) -> Option<()> {
        if name == b"block_hashes" {
            let Head::Array(count) = reader.head()? else { return None };
            self.hashes = Vec::with_capacity(usize::try_from(count).ok().filter(|&count| count <= max_hashes)?);
            return (0..count).try_for_each(|_| hash(reader.head()?).map(|hash| self.hashes.push(hash)));
        }
        match (name, reader.value()?) {
            (b"type", Head::Text(kind)) => self.kind = kind,
            (b"parent_block_hash", parent) => self.parent = hash(parent),
            (b"block_size", Head::Integer(tokens)) => self.block_tokens = tokens.try_into().ok()?,
            (b"medium", Head::Text(medium)) => self.medium = Some(medium),
            (b"locality", Head::Text(locality)) => self.is_remote = locality.eq_ignore_ascii_case(b"remote"),
            (b"group_idx", Head::Integer(index)) => self.group = index.try_into().unwrap_or(u8::MAX),
            (b"kv_cache_spec_kind", Head::Text(kind)) => self.attention = kind,
            (b"kv_cache_spec_sliding_window", Head::Integer(tokens)) => self.window = tokens.try_into().ok(),
            (b"session_id", Head::Text(id)) => self.session = Some(id),
            _ => {}
        }
        Some(())
    }

    fn tier(&self) -> Option<Tier> {
        match self.medium {
            _ if self.is_remote => None,
            None | Some(b"GPU") => Some(Tier::Gpu),
            Some(b"CPU" | b"CPU_PINNED") => Some(Tier::Cpu),
            Some(_) => Some(Tier::Disk),
        }
    }

    fn store(&self, hashes: Vec<u64>, tier: Tier) -> Store {
        // A layer that keeps a state needs only that of the last block.
        let keeps_little = [&b"mamba"[..], b"chunked_local"].iter().any(|kind| self.attention.starts_with(kind));
        let group = Group { index: self.group, window: self.window.or(keeps_little.then_some(1)) };
        let session = self.session.map(|id| Session::of(&String::from_utf8_lossy(id)));
        Store { hashes, parent: self.parent, block_tokens: self.block_tokens, tier, group, session }
    }
}

/// A hash of 32 bytes ends in the number that an engine would give in its place.
fn hash(value: Head<'_>) -> Option<u64> {
    match value {
        Head::Integer(hash) => Some(hash),
        Head::Binary(bytes) => bytes.last_chunk().map(|&end| u64::from_be_bytes(end)),
        _ => None,
    }
}

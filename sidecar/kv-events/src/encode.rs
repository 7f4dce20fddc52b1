//! Writes a batch as vLLM does, for simulated servers.

use rmp::encode::{ByteBuf, write_array_len, write_f64, write_map_len, write_nil, write_str, write_uint};
use usher_picker::cache::{CacheEvent, Session, Tier};

/// Token ids are made up, and a client's own session id is left out.
pub fn encode(events: &[CacheEvent], rank: u16) -> Vec<u8> {
    let mut out = Writer(ByteBuf::new());
    // vLLM gives each removal an event of its own.
    let count = |event: &CacheEvent| if let CacheEvent::Removed { hashes, .. } = event { hashes.len() } else { 1 };
    out.array(3);
    let _ = write_f64(&mut out.0, 0.0);
    out.array(events.iter().map(count).sum());
    for event in events {
        match event {
            CacheEvent::Stored(store) => {
                out.event("BlockStored", 7, &store.hashes, store.tier, store.group.index);
                out.text("parent_block_hash")
                    .number(store.parent)
                    .text("block_size")
                    .number(Some(store.block_tokens.into()));
                out.text("token_ids").array(store.hashes.len() * store.block_tokens as usize);
                for hash in &store.hashes {
                    (0..store.block_tokens).for_each(|token| _ = out.number(Some(hash.rotate_left(token) % 128_000)));
                }
                match &store.session {
                    Some(Session::Tag(tag)) => out.text("session_id").text(&tag.to_string()),
                    _ => out.text("session_id").number(None),
                };
            }
            CacheEvent::Removed { hashes, tier, group } => {
                hashes.chunks(1).for_each(|hash| out.event("BlockRemoved", 3, hash, *tier, *group));
            }
            _ => out.event("AllBlocksCleared", 3, &[], Tier::Gpu, 0),
        }
    }
    out.number(Some(rank.into()));
    out.0.into_vec()
}

/// To write to memory cannot fail.
struct Writer(ByteBuf);

impl Writer {
    /// Begins a map that has so many `fields` beside its type.
    fn event(&mut self, kind: &str, fields: u32, hashes: &[u64], tier: Tier, group: u8) {
        let _ = write_map_len(&mut self.0, fields + 1);
        self.text("type").text(kind).text("block_hashes").array(hashes.len());
        hashes.iter().for_each(|&hash| _ = self.number(Some(hash)));
        self.text("medium").text(["GPU", "CPU", "STORAGE"][tier as usize]).text("group_idx").number(Some(group.into()));
    }

    fn array(&mut self, length: usize) {
        let _ = write_array_len(&mut self.0, length as u32);
    }

    fn text(&mut self, text: &str) -> &mut Self {
        let _ = write_str(&mut self.0, text);
        self
    }

    fn number(&mut self, number: Option<u64>) -> &mut Self {
        match number {
            Some(number) => _ = write_uint(&mut self.0, number),
            None => _ = write_nil(&mut self.0),
        }
        self
    }
}

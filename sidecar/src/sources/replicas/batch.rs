//! What replicas tell each other: one entry of the stream is a version byte and a [`Batch`] in postcard's encoding.
//! [`Extras`] may follow, which replicas that do not know them ignore.

use std::{net::SocketAddr, sync::Arc};

use serde::{Deserialize, Serialize};
use usher_picker::{Ending, Lineage, Prompt, Usage};

use crate::scheduler::StoredResponse;

/// Changes with any change to the encoding, which includes that of the picker's types in it.
pub const VERSION: u8 = 1;

/// A larger entry is not read. None is written: see the bounds of the outbox.
pub const MAX_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// Made up by each sidecar when it starts.
    pub replica: u64,
    pub changes: Vec<Change>,
    /// Every request that the replica has open after these changes. It makes up for batches that were lost.
    pub in_flight: Option<Vec<Load>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extras {
    pub stored: Vec<StoredResponse>,
    /// By the id of their request.
    pub notes: Vec<(u64, Note)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// The rank that the request is pinned to.
    Rank(u16),
    Lineage(Lineage),
    CalledTool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// A request went to an endpoint, or moved to another.
    Assigned {
        load: Load,
        prompt: Arc<Prompt>,
        /// The incarnation of the server that the request went to, if that is known.
        incarnation: Option<u64>,
    },
    FirstByte {
        id: u64,
    },
    Ended {
        id: u64,
        ending: Ending,
        usage: Usage,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub id: u64,
    pub address: SocketAddr,
    pub body_bytes: u64,
    pub answered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("a replica writes version {0} and this one reads {VERSION}, which is normal during an upgrade")]
    Version(u8),
    #[error("an entry is not usher's; give --state-key a key that nothing else uses")]
    Malformed,
}

impl Batch {
    pub fn encode(&self, extras: &Extras) -> Vec<u8> {
        // These types always serialise; if one did not, readers would skip the empty entry.
        let entry = postcard::to_extend(self, vec![VERSION]).unwrap_or_default();
        if *extras == Extras::default() { entry } else { postcard::to_extend(extras, entry).unwrap_or_default() }
    }

    pub fn decode(entry: &[u8]) -> Result<(Self, Extras), Unreadable> {
        let parts: Option<(Self, _)> = match entry {
            [VERSION, rest @ ..] if entry.len() <= MAX_BYTES => postcard::take_from_bytes(rest).ok(),
            [] | [VERSION, ..] => None,
            [other, ..] => return Err(Unreadable::Version(*other)),
        };
        let (batch, rest) =
            parts.filter(|(batch, _)| batch.changes.iter().all(Change::is_sound)).ok_or(Unreadable::Malformed)?;
        let mut extras: Extras = postcard::from_bytes(rest).unwrap_or_default();
        extras.stored.retain(|response| is_sound(&response.prompt));
        Ok((batch, extras))
    }
}

impl Change {
    /// About how much memory the change holds, which is more than it takes in an entry.
    pub fn weight(&self) -> usize {
        match self {
            Self::Assigned { prompt, .. } => weight(prompt),
            Self::FirstByte { .. } | Self::Ended { .. } => size_of::<Self>(),
        }
    }

    fn is_sound(&self) -> bool {
        !matches!(self, Self::Assigned { prompt, .. } if !is_sound(prompt))
    }
}

/// The picker relies on what [`Prompt::chain`] guarantees, and a decoded prompt has not been through that.
fn is_sound(prompt: &Prompt) -> bool {
    std::iter::once(0).chain(prompt.blocks().iter().map(|block| block.end)).is_sorted_by(|a, b| a < b)
}

/// About how much memory it takes to remember a request with this prompt.
pub fn weight(prompt: &Prompt) -> usize {
    256 + size_of_val(prompt.blocks())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn batch(ends: &[u32]) -> Batch {
        let blocks: Vec<_> = ends.iter().map(|end| json!({"hash": 9, "end": end})).collect();
        let prompt = serde_json::from_value(json!({"blocks": blocks})).unwrap();
        let load = Load { id: 2, address: "10.0.0.7:80".parse().unwrap(), body_bytes: 3, answered: false };
        let usage = Usage { prompt_tokens: Some(5), cached_tokens: None, output_tokens: Some(6) };
        let changes = vec![
            Change::Assigned { load, prompt, incarnation: Some(4) },
            Change::FirstByte { id: 2 },
            Change::Ended { id: 2, ending: Ending::Served, usage },
        ];
        Batch { replica: 300, changes, in_flight: Some(vec![Load { answered: true, ..load }]) }
    }

    /// If this fails, raise [`VERSION`]: replicas of the last release would misread the new bytes.
    #[test]
    fn version_1_has_these_bytes() {
        let golden = [
            &[1, 0xac, 2, 3][..],
            &[0, 2, 0, 10, 0, 0, 7, 80, 3, 0, 1, 9, 100, 1, 4],
            &[1, 2],
            &[2, 2, 0, 1, 5, 0, 1, 6],
            &[1, 1, 2, 0, 10, 0, 0, 7, 80, 3, 1],
        ]
        .concat();
        assert_eq!(batch(&[100]).encode(&Extras::default()), golden);
        assert_eq!(Batch::decode(&golden), Ok((batch(&[100]), Extras::default())));

        use Ending::*;
        let endings = [Served, Rejected, ModelNotFound, Failed, Unreachable, Abandoned];
        assert_eq!(postcard::to_stdvec(&endings).unwrap(), [0, 1, 2, 3, 4, 5]);
    }

    #[test]
    fn extras_follow_a_batch_that_the_first_release_still_reads() {
        let (key, address) = (usher_api::stored::ResponseKey::of("resp_1", None), "10.0.0.7:80".parse().unwrap());
        let extras = Extras {
            stored: vec![StoredResponse { key, address, prompt: Arc::default(), output_tokens: 9, model: None }],
            notes: vec![(7, Note::Rank(1))],
        };
        let entry = batch(&[100]).encode(&extras);
        assert_eq!(postcard::from_bytes(&entry[1..]), Ok(batch(&[100])));
        assert_eq!(Batch::decode(&entry), Ok((batch(&[100]), extras)));
    }

    #[test]
    fn what_cannot_be_trusted_is_unreadable() {
        assert_eq!(Batch::decode(&[2, 1, 0, 0]), Err(Unreadable::Version(2)));
        for ends in [&[0][..], &[5, 5], &[9, 3]] {
            assert_eq!(Batch::decode(&batch(ends).encode(&Extras::default())), Err(Unreadable::Malformed), "{ends:?}");
        }
        let mut entry = batch(&[1, 2]).encode(&Extras::default());
        assert!((0..entry.len()).all(|cut| Batch::decode(&entry[..cut]) == Err(Unreadable::Malformed)));
        entry.resize(MAX_BYTES + 1, 0);
        assert_eq!(Batch::decode(&entry), Err(Unreadable::Malformed));
    }
}

//! What replicas tell each other: one entry of the stream is a version byte and a [`Batch`] in postcard's encoding.
//! Its [`Extras`] follow if there are any, and then their paces. Replicas ignore what they do not know of those.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use usher_api::stored::ResponseKey;
use usher_picker::{Ending, Prompt, Usage};

/// Changes with any change to the encoding, all of which is in this file.
pub const VERSION: u8 = 1;

/// How often a replica with open requests lists them.
pub const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);

/// A larger entry is not read. None is written: see the bounds of the outbox.
pub const MAX_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// Made up by each sidecar when it starts.
    pub replica: u64,
    pub(crate) changes: Vec<Change>,
    /// Every request that the replica has open after these changes. It makes up for batches that were lost.
    pub(crate) in_flight: Option<Vec<Load>>,
    #[serde(skip)]
    pub(crate) extras: Extras,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extras {
    pub stored: Vec<Stored>,
    /// By the id of their request.
    pub notes: Vec<(u64, Note)>,
    /// The time that each token of a request may take, likewise.
    #[serde(skip)]
    pub paces: Vec<(u64, Duration)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// The rank that the request is pinned to.
    Rank(u16),
    Conversation {
        name: Option<u64>,
        priority: i32,
    },
    CalledTool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// A request went to an endpoint, or moved to another.
    Assigned {
        load: Load,
        #[serde(with = "blocks")]
        prompt: Arc<Prompt>,
        /// The incarnation of the server that the request went to, if that is known.
        incarnation: Option<u64>,
    },
    FirstByte {
        id: u64,
    },
    Ended {
        id: u64,
        #[serde(with = "EndingV1")]
        ending: Ending,
        #[serde(with = "UsageV1")]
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

/// A response that a server has stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    pub key: ResponseKey,
    pub address: SocketAddr,
    #[serde(with = "blocks")]
    pub prompt: Arc<Prompt>,
    pub output_tokens: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Ending")]
enum EndingV1 {
    Served,
    Rejected,
    ModelNotFound,
    Failed,
    Unreachable,
    Abandoned,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Usage")]
struct UsageV1 {
    prompt_tokens: Option<u32>,
    cached_tokens: Option<u32>,
    output_tokens: Option<u32>,
}

/// A prompt as the hash and the end of each block.
mod blocks {
    use serde::{Deserializer, Serializer, de::Error as _};
    use usher_picker::Block;

    use super::*;

    pub fn serialize<S: Serializer>(prompt: &Prompt, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(prompt.blocks().iter().map(|block| (block.hash, block.end)))
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Arc<Prompt>, D::Error> {
        let blocks = Vec::deserialize(input)?.into_iter().map(|(hash, end)| Block { hash, end });
        Prompt::from_blocks(blocks.collect()).map(Arc::new).ok_or(D::Error::custom("blocks out of order"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("a replica writes version {0} and this one reads {VERSION}, which is normal during an upgrade")]
    Version(u8),
    #[error("an entry is not usher's; give --state-key a key that nothing else uses")]
    Malformed,
}

impl Batch {
    pub fn encode(&self) -> Vec<u8> {
        // These types always serialise; if one did not, readers would skip the empty entry.
        let start = vec![VERSION];
        let entry = match &self.extras {
            extras if extras.is_empty() => postcard::to_extend(self, start),
            extras if extras.paces.is_empty() => postcard::to_extend(&(self, extras), start),
            extras => postcard::to_extend(&(self, extras, &extras.paces), start),
        };
        entry.unwrap_or_default()
    }

    pub fn decode(entry: &[u8]) -> Result<Self, Unreadable> {
        let parts: Option<(Self, _)> = match entry {
            [VERSION, rest @ ..] if entry.len() <= MAX_BYTES => postcard::take_from_bytes(rest).ok(),
            [] | [VERSION, ..] => None,
            [other, ..] => return Err(Unreadable::Version(*other)),
        };
        let (batch, rest) = parts.ok_or(Unreadable::Malformed)?;
        let (extras, rest) = postcard::take_from_bytes(rest).unwrap_or_default();
        Ok(Self { extras: Extras { paces: postcard::from_bytes(rest).unwrap_or_default(), ..extras }, ..batch })
    }

    /// Notes which server each request went to, so that a later reader can tell whether its cache is gone.
    pub fn name_servers(&mut self, incarnation_at: impl Fn(SocketAddr) -> Option<u64>) {
        for change in &mut self.changes {
            if let Change::Assigned { load, incarnation, .. } = change {
                *incarnation = incarnation_at(load.address);
            }
        }
    }
}

impl Extras {
    pub fn is_empty(&self) -> bool {
        self.stored.is_empty() && self.notes.is_empty() && self.paces.is_empty()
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
}

/// About how much memory it takes to remember a request with this prompt.
pub fn weight(prompt: &Prompt) -> usize {
    256 + size_of_val(prompt.blocks())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(ends: &[u32]) -> Batch {
        let blocks = ends.iter().map(|&end| usher_picker::Block { hash: 9, end });
        let prompt = Prompt::from_blocks(blocks.collect()).unwrap().into();
        let load = Load { id: 2, address: "10.0.0.7:80".parse().unwrap(), body_bytes: 3, answered: false };
        let usage = Usage { prompt_tokens: Some(5), cached_tokens: None, output_tokens: Some(6) };
        let changes = vec![
            Change::Assigned { load, prompt, incarnation: Some(4) },
            Change::FirstByte { id: 2 },
            Change::Ended { id: 2, ending: Ending::Served, usage },
        ];
        Batch { replica: 300, changes, in_flight: Some(vec![Load { answered: true, ..load }]), ..Batch::default() }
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
        assert_eq!(batch(&[100]).encode(), golden);
        assert_eq!(Batch::decode(&golden), Ok(batch(&[100])));

        use Ending::*;
        let endings = [Served, Rejected, ModelNotFound, Failed, Unreachable, Abandoned];
        let ended = |ending| Change::Ended { id: 0, ending, usage: Usage::default() };
        assert_eq!(endings.map(|ending| postcard::to_stdvec(&ended(ending)).unwrap()[2]), [0, 1, 2, 3, 4, 5]);
    }

    #[test]
    fn extras_follow_a_batch_with_these_bytes() {
        let key = postcard::from_bytes(&[8]).unwrap();
        let notes = [Note::Rank(1), Note::Conversation { name: Some(3), priority: -1 }, Note::CalledTool];
        let extras = Extras {
            stored: vec![Stored {
                key,
                address: "10.0.0.7:80".parse().unwrap(),
                prompt: Arc::default(),
                output_tokens: 9,
            }],
            notes: notes.map(|note| (7, note)).into(),
            paces: Vec::new(),
        };
        let batch = Batch { extras, ..batch(&[100]) };
        let entry = batch.encode();
        assert!(entry.ends_with(&[1, 8, 0, 10, 0, 0, 7, 80, 0, 9, 3, 7, 0, 1, 7, 1, 1, 3, 1, 7, 2]), "{entry:?}");
        assert_eq!(Batch::decode(&entry).as_ref(), Ok(&batch));

        let paced = Batch { extras: Extras { paces: vec![(7, Duration::new(2, 5))], ..batch.extras.clone() }, ..batch };
        assert_eq!(paced.encode(), [&entry[..], &[1, 7, 2, 5]].concat());
        assert_eq!(Batch::decode(&paced.encode()), Ok(paced));
    }

    #[test]
    fn what_cannot_be_trusted_is_unreadable() {
        assert_eq!(Batch::decode(&[2, 1, 0, 0]), Err(Unreadable::Version(2)));
        for ends in [[0, 5], [5, 5], [9, 3]] {
            let entry = [&[1, 1, 1, 0, 2, 0, 10, 0, 0, 7, 80, 3, 0, 2, 9][..], &[ends[0], 9, ends[1], 0, 0]].concat();
            assert_eq!(Batch::decode(&entry), Err(Unreadable::Malformed), "{ends:?}");
        }
        let mut entry = batch(&[1, 2]).encode();
        assert!((0..entry.len()).all(|cut| Batch::decode(&entry[..cut]) == Err(Unreadable::Malformed)));
        entry.resize(MAX_BYTES + 1, 0);
        assert_eq!(Batch::decode(&entry), Err(Unreadable::Malformed));
    }
}

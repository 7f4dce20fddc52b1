//! Notices conversations whose turns differ before their messages. Each such turn misses the cache from there on, and
//! only the client's owner can mend that.

use foldhash::HashMap;
use usher_picker::intake::Outline;

/// So many conversations are remembered at least, and twice as many at most.
const GENERATION: usize = 8192;
/// The pool is told of a part in which so many of the last 32 follow-ups differed.
const NOTABLE: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Tools,
    System,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tools => "the tools",
            Self::System => "the system prompt",
        }
    }

    pub fn note(self) -> &'static str {
        match self {
            Self::Tools => {
                "prompts diverge in the tools, so follow-ups miss the cache: have clients send the same tools in the same order"
            }
            Self::System => {
                "prompts diverge in the system prompt, so follow-ups miss the cache: have clients move what changes, such as the time, to the last message"
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct Divergence {
    /// The tools and the system prompt of each conversation, by its messages. The older generation comes last.
    generations: [HashMap<u64, (u64, u64)>; 2],
    /// For each part, a bit for each of the last follow-ups.
    recent: [u32; 2],
}

impl Divergence {
    /// Where a follow-up first differs from its last turn: `None` if it is no follow-up, or else the part if any.
    pub fn of(&self, outline: &Outline) -> Option<Option<Part>> {
        let mut earlier = outline.earlier.iter().filter(|&&messages| messages != 0);
        let &(tools, system) =
            earlier.find_map(|messages| self.generations.iter().find_map(|known| known.get(messages)))?;
        Some((tools != outline.tools).then_some(Part::Tools).or((system != outline.system).then_some(Part::System)))
    }

    pub fn observe(&mut self, outline: &Outline) -> Option<Part> {
        let found = self.of(outline);
        if let Some(found) = found {
            for (recent, part) in self.recent.iter_mut().zip([Part::Tools, Part::System]) {
                *recent = *recent << 1 | u32::from(found == Some(part));
            }
        }
        if self.generations[0].len() == GENERATION {
            self.generations.reverse();
            self.generations[0].clear();
        }
        self.generations[0].insert(outline.conversation, (outline.tools, outline.system));
        found.flatten()
    }

    /// The parts in which follow-ups have often differed lately.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        let parts = self.recent.into_iter().zip([Part::Tools, Part::System]);
        parts.filter(|(recent, _)| recent.count_ones() >= NOTABLE).map(|(_, part)| part)
    }
}

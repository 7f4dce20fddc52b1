//! Corrects what the index infers of a cache by what the engine's events say.

use super::{
    contents::{Cache, Reuse},
    event::{CacheEvent, News},
    feed::Binding,
    index::Overlap,
    mirror::{Anchor, Reach},
};
use crate::base::{Bytes, Millis, Moment, Prompt, Tokens};

/// An event may be this old when it arrives.
const CLEAR_LAG: Millis = Millis(250.0);

/// How much of a prompt a rank has.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Match {
    /// A part that is in a lower tier counts as cached only as far as it saves prefill.
    pub overlap: Overlap,
    /// The bytes that would be restored from the CPU, and from disk.
    pub restored: [u32; 2],
    /// The bytes that events vouch for in any tier, and the engine's own count of their tokens.
    pub known: Option<(u32, u32)>,
    /// The tokens of a response that are stored after those, which the prompt may go on with.
    pub response: u32,
}

impl Cache {
    /// `marks` are those of the prompt on this rank.
    #[inline]
    pub fn find<'a>(&self, prompt: &Prompt, marks: impl Iterator<Item = &'a Anchor>, reuse: &Reuse) -> Match {
        if !self.feed.is_believed() {
            return Match { overlap: self.index.overlap(prompt), ..Match::default() };
        }
        let mut deepest = None;
        let inferred = self.index.walk(prompt, |anchor, bytes| deepest = Some((anchor, bytes)));
        let mut best = Match { overlap: inferred, ..Match::default() };
        if let Some((anchor, bytes, reach)) =
            deepest.and_then(|(anchor, bytes)| Some((anchor, bytes, self.feed.reach(anchor, bytes)?)))
        {
            best = Match::of(anchor, bytes, reach, reuse);
            if reach[0] >= anchor.tokens_at(bytes) {
                // Events say nothing of what follows: it was too short to store, or had no tag.
                best.overlap.cached = inferred.cached;
                if bytes == anchor.bytes && inferred.cached == bytes.into() {
                    best.response = self.feed.mirror.response_after(anchor);
                    let reused = Tokens::from(best.response) * reuse.of_responses.known().unwrap_or(0.0);
                    let end = inferred.cached + reused.to_bytes(reuse.tokens_per_byte.get());
                    best.overlap.cached = end.min(prompt.bytes().into());
                }
            } else if !self.feed.mirror.holds(anchor) {
                self.index.walk(prompt, |anchor, bytes| best = best.or_better(self.at(anchor, bytes, reuse)));
            }
        }
        best = marks.fold(best, |best, anchor| best.or_better(self.at(anchor, anchor.bytes, reuse)));
        if inferred.pinned > best.overlap.cached {
            best = Match { overlap: Overlap { cached: inferred.pinned, ..inferred }, ..Match::default() };
        }
        Match { overlap: Overlap { cached: best.overlap.cached, ..inferred }, ..best }
    }

    fn at(&self, anchor: &Anchor, bytes: u32, reuse: &Reuse) -> Match {
        Match::of(anchor, bytes, self.feed.reach(anchor, bytes).unwrap_or_default(), reuse)
    }

    /// Takes the engine's counts of a prompt that events know by this `key`.
    pub fn learn_size(&mut self, key: u64, prompt: &Prompt, tokens: u32, cached: Option<u32>) {
        self.feed.correct(key, tokens, cached).into_iter().for_each(|anchor| self.bind(prompt, anchor));
    }

    fn bind(&mut self, prompt: &Prompt, end: Anchor) {
        self.index.anchor(prompt, |_, bytes| Some(self.feed.mirror.earlier(end, bytes)));
    }

    /// Gives the runs of a prompt that have no anchor that of one of its marks.
    pub fn adopt(&mut self, prompt: &Prompt, mark: Anchor) {
        let Self { index, feed, .. } = self;
        let at = |bytes| if bytes < mark.bytes { feed.mirror.earlier(mark, bytes) } else { mark };
        index.anchor(prompt, |old, bytes| old.or(Some(at(bytes))));
    }

    /// The engine has just computed this prompt, and no event has said where. What earlier ones said is gone is back.
    pub fn drop_stale_anchors(&mut self, prompt: &Prompt) {
        let Self { index, feed, .. } = self;
        if feed.has_echoed {
            let reaches = |anchor: &Anchor, bytes| {
                feed.reach(anchor, bytes).is_some_and(|reach| reach[2] >= anchor.tokens_at(bytes))
            };
            index.anchor(prompt, |old, bytes| old.filter(|anchor| reaches(anchor, bytes)));
        }
    }

    /// Returns the marks of the prompts that only their tags have shown.
    pub fn hear(&mut self, news: News, reuse: &Reuse, now: Moment) -> Vec<(u64, Anchor)> {
        let mut bindings = Vec::new();
        match news {
            News::Following(tagging) => self.feed.follow(tagging),
            News::Paused(reason) => self.feed.pause(reason),
            News::Gap => self.feed.forget(),
            News::Restarted => {
                self.feed.forget();
                self.forget(now);
            }
            News::Events(events) => {
                if !self.feed.mirror.has_lower_tier()
                    && events.iter().any(|event| matches!(event, CacheEvent::Cleared { .. }))
                {
                    // Those without an anchor would still be believed. A request that has just ended came after the clear.
                    self.forget(now - CLEAR_LAG);
                }
                self.feed.apply(&events, reuse.tokens_per_byte.get(), now, &mut bindings);
            }
        }
        let mut marks = Vec::new();
        for binding in bindings {
            match binding {
                Binding::Prompt(prompt, anchor) => self.bind(&prompt, anchor),
                Binding::Marks(tag, anchor) => {
                    marks
                        .extend(tag.marks().iter().map(|mark| (mark.hash, self.feed.mirror.earlier(anchor, mark.end))));
                }
            }
        }
        marks
    }
}

impl Match {
    #[inline]
    fn of(anchor: &Anchor, bytes: u32, reach: Reach, reuse: &Reuse) -> Self {
        let bytes = bytes.min(anchor.bytes);
        let all = anchor.tokens_at(bytes);
        let [gpu, cpu, disk] =
            reach.map(|tokens| if tokens >= all { bytes } else { anchor.bytes_at(tokens).min(bytes) });
        let restored = [cpu.saturating_sub(gpu), disk.saturating_sub(cpu)];
        let saved: f64 = restored
            .iter()
            .zip(&reuse.restore_prices)
            .map(|(&bytes, price)| f64::from(bytes) * (1.0 - price.get()))
            .sum();
        let overlap = Overlap { cached: (gpu + saved as u32).into(), ..Overlap::default() };
        Self { overlap, restored, known: Some((disk, reach[2])), response: 0 }
    }

    fn or_better(self, other: Self) -> Self {
        if other.overlap.cached > self.overlap.cached { other } else { self }
    }

    /// The tokens of the prompt that the engine will report as cached, and all of its tokens.
    pub fn tokens(&self, prompt: Bytes, reuse: &Reuse) -> (u32, u32) {
        let (bytes, tokens) = self.known.unwrap_or_default();
        let up_to = |end: Bytes| tokens.saturating_add(reuse.tokens(end.saturating_sub(bytes.into())).whole());
        (up_to(self.overlap.cached), up_to(prompt))
    }
}

//! The index against a model that keeps every block on its own.

use std::{collections::HashMap, time::Duration};

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

#[derive(Default)]
struct Model(HashMap<u64, Cell>);

#[derive(Clone, Copy)]
struct Cell {
    bytes: u32,
    end: u32,
    pins: u32,
    used: Option<Moment>,
}

impl Model {
    fn pin(&mut self, prompt: &Prompt) {
        let mut start = 0;
        for &Block { hash, end } in prompt.blocks() {
            self.0.entry(hash).or_insert(Cell { bytes: end - start, end, pins: 0, used: None }).pins += 1;
            start = end;
        }
    }

    fn unpin(&mut self, prompt: &Prompt, computed: Option<Moment>) {
        for block in prompt.blocks() {
            self.0
                .entry(block.hash)
                .and_modify(|cell| (cell.pins, cell.used) = (cell.pins - 1, cell.used.max(computed)));
        }
        self.0.retain(|_, cell| cell.pins > 0 || cell.used.is_some());
    }

    fn bytes(&self, min_pins: u32) -> u64 {
        self.0.values().filter(|cell| cell.pins >= min_pins).map(|cell| u64::from(cell.bytes)).sum()
    }

    fn trim(&mut self, capacity: u64) {
        while self.bytes(0) > capacity.max(self.bytes(1)) {
            let idle = self.0.iter().filter(|(_, cell)| cell.pins == 0);
            let oldest = idle.min_by_key(|(_, cell)| (cell.used, Reverse(cell.end))).map(|(&hash, _)| hash);
            self.0.retain(|&hash, _| Some(hash) != oldest);
        }
    }

    fn overlap(&self, prompt: &Prompt) -> Overlap {
        let reach = |min_pins| {
            let cells = prompt.blocks().iter().map_while(|block| self.0.get(&block.hash));
            cells.take_while(|cell| cell.pins >= min_pins).last().map_or(0, |cell| cell.end).into()
        };
        Overlap { cached: reach(0), pinned: reach(1), pins: 0 }
    }
}

#[derive(Clone, Debug)]
enum Step {
    Pin(Prompt),
    Unpin { which: usize, computed: bool },
    Trim(u64),
}

fn step() -> impl Strategy<Value = Step> {
    // Mostly the same piece, so that prompts share long prefixes and part anywhere.
    let pieces = prop::collection::vec(prop_oneof![6 => Just((0, 10)), 1 => Just((1, 3)), 1 => Just((2, 25))], 0..20);
    prop_oneof![
        3 => pieces.prop_map(|pieces| Step::Pin(Prompt::chain(0, pieces))),
        4 => (any::<usize>(), prop::bool::weighted(0.8)).prop_map(|(which, computed)| Step::Unpin { which, computed }),
        1 => (0..800u64).prop_map(Step::Trim),
    ]
}

/// Not a chain: its hashes repeat, with other ends.
fn forged_prompt() -> impl Strategy<Value = Prompt> {
    prop::collection::vec((0..5u64, prop_oneof![1..9u32, Just(u32::MAX / 6)]), 0..6).prop_map(|blocks| {
        let blocks = blocks.into_iter().scan(0, |end, (hash, bytes)| {
            *end += bytes;
            Some(Block { hash, end: *end })
        });
        Prompt::from_blocks(blocks.collect()).unwrap()
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn colliding_hashes_leave_nothing_behind(steps in prop::collection::vec((forged_prompt(), 0..4usize, 0..40u64), 1..30)) {
        let (mut index, mut pinned) = (Index::default(), Vec::new());
        for (prompt, keep, capacity) in steps {
            prop_assert!(index.overlap(&prompt).cached.max(index.pin(&prompt, 0.25).bytes) <= prompt.bytes().into());
            pinned.insert(0, prompt);
            for prompt in pinned.split_off(keep.min(pinned.len())) {
                index.unpin(&prompt, (capacity % 4 > 0).then_some(Moment::default()));
            }
            index.trim(Bytes(capacity));
            prop_assert!(index.tokens_per_byte().is_none_or(|ratio| ratio == 0.25));
            prop_assert_eq!(index.bytes(), index.runs.values().map(Run::bytes).sum());
        }
        pinned.iter().for_each(|prompt| index.unpin(prompt, None));
        index.check_unpinned();
        index.trim(Bytes::ZERO);
        prop_assert_eq!((index.bytes(), index.pinned_bytes(), index.runs.len()), (Bytes::ZERO, Bytes::ZERO, 0));
    }

    #[test]
    fn it_matches_a_cache_of_single_blocks(steps in prop::collection::vec(step(), 1..80)) {
        let (mut index, mut model) = (Index::default(), Model::default());
        let (mut seen, mut pinned, mut now) = (Vec::new(), Vec::new(), Moment::default());
        for step in steps {
            now = now + Duration::from_millis(1);
            match step {
                Step::Pin(prompt) => {
                    prop_assert_eq!(index.pin(&prompt, 0.25).bytes, model.overlap(&prompt).cached);
                    model.pin(&prompt);
                    seen.push(prompt.clone());
                    pinned.push(prompt);
                }
                Step::Unpin { .. } if pinned.is_empty() => {}
                Step::Unpin { which, computed } => {
                    let prompt = pinned.swap_remove(which % pinned.len());
                    index.unpin(&prompt, computed.then_some(now));
                    model.unpin(&prompt, computed.then_some(now));
                }
                Step::Trim(capacity) => {
                    index.trim(Bytes(capacity));
                    model.trim(capacity);
                }
            }
            prop_assert_eq!((index.bytes(), index.pinned_bytes()), (Bytes(model.bytes(0)), Bytes(model.bytes(1))));
            for prompt in &seen {
                prop_assert_eq!(Overlap { pins: 0, ..index.overlap(prompt) }, model.overlap(prompt));
            }
        }
    }
}

#[test]
fn tiny_prompts_cannot_fill_memory() {
    let mut index = Index::default();
    for text in 0..20_000 {
        let prompt = Prompt::chain(0, [(text, 1)]);
        index.pin(&prompt, 0.25);
        index.unpin(&prompt, Some(Moment::default()));
        index.trim(Bytes(u64::MAX));
    }
    assert_eq!(index.runs.len(), MAX_RUNS);
}

#[test]
fn its_tokens_are_those_of_the_prompts_that_it_still_holds() {
    let mut index = Index::default();
    for (text, tokens_per_byte, mix) in [(1, 0.5, 0.5), (2, 0.25, 0.375), (3, 0.125, 0.1875), (3, 0.25, 0.25)] {
        let prompt = Prompt::chain(0, [(text, 1000)]);
        index.pin(&prompt, tokens_per_byte);
        index.unpin(&prompt, Some(Moment::default() + Duration::from_secs(text)));
        index.trim(Bytes(2000));
        assert_eq!(index.tokens_per_byte(), Some(mix));
    }
}

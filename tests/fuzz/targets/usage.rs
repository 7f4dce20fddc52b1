//! The token counts of a reply do not depend on how it is cut into chunks, or on what came before them. And a reply
//! has one first token at most.

#![no_main]

use std::time::Duration;

use usher_wire::{ResponseTracker, Tail, Usage};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [cut, reply @ ..] = bytes else { return };
    let chunk = usize::from(*cut).pow(2) + 1;
    let (whole, mut pieces) = (tail(reply, usize::MAX), tail(reply, chunk));
    let seen = |tail: &Tail| (tail.usage(), tail.mentions_model());
    let (from_whole, from_pieces) = (seen(&whole), seen(&pieces));
    // Further from the end than this, nothing is promised.
    if reply.len() <= Tail::BYTES {
        assert_eq!(from_whole, from_pieces);
    }

    br#"data: {"usage":{"prompt_tokens":9,"completion_tokens":2}}"#.chunks(chunk).for_each(|piece| pieces.push(piece));
    assert_eq!(pieces.usage(), Usage { prompt_tokens: Some(9), cached_tokens: None, output_tokens: Some(2) });

    let mut tracker = ResponseTracker::new(true);
    tracker.begin(200);
    let first_tokens = reply.chunks(chunk).filter(|piece| tracker.chunk(piece.len(), |range| &piece[range])).count();
    assert!(first_tokens <= 1);
    assert!(tracker.response_id().is_none_or(|id| id.len() <= 256));
    assert!(matches!(tracker.end(Duration::ZERO, || 0).status, 200 | 400..600));
});

fn tail(reply: &[u8], chunk: usize) -> Tail {
    let mut tail = Tail::default();
    reply.chunks(chunk).for_each(|piece| tail.push(piece));
    tail
}

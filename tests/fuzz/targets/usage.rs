//! The token counts of a stream do not depend on how it is cut into chunks, and it has one first token at most. Nothing
//! is taken out of one that has no counts.

#![no_main]

use std::time::Duration;

use usher_api::response::{Hidden, Reading, Tracker, Usage};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [cut, rest @ ..] = bytes else { return };
    let chunk = usize::from(*cut).pow(2) + 1;
    let stream = [b"\n", rest].concat();
    let (usage, passed) = read(&stream, chunk);
    assert_eq!(usage, read(&stream, usize::MAX).0);
    assert!(passed == stream || stream.contains(&b'\\') || stream.windows(5).any(|word| word == b"usage"));
    read(rest, chunk);
});

/// The counts, and what the client gets.
fn read(response: &[u8], chunk: usize) -> (Usage, Vec<u8>) {
    let mut tracker = Tracker::new(Reading { hidden: Hidden::AllCounts, choices: 1, is_stored: true });
    tracker.begin(200);
    let (mut passed, mut first_tokens) = (Vec::new(), 0);
    let mut pieces = response.chunks(chunk);
    while let Some(piece) = pieces.next() {
        let seen = tracker.chunk(piece.len(), pieces.len() == 0, || piece);
        first_tokens += u32::from(seen.has_first_token);
        passed.extend(seen.edited.as_deref().unwrap_or(piece));
    }
    let end = tracker.end(None, Duration::ZERO, || 0);
    assert!(first_tokens <= 1 && matches!(end.status, 200 | 400..600));
    (end.usage, passed)
}

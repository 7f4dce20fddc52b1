//! Any bytes are either refused, or are a message that survives being sent again.

#![no_main]

use usher_wire::{Answer, Call, Settings};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Most mutations break the trailer, so the bytes are also tried as the message inside a sound one.
    let empty = Answer::default().encode(None);
    let framed = [bytes, &(bytes.len() as u32).to_le_bytes(), &empty[empty.len() - 2..]].concat();
    for frame in [bytes, &framed] {
        if let Ok((call, body)) = Call::decode(frame) {
            assert_eq!(Call::decode(&call.encode(body.to_vec())), Ok((call, body)));
        }
        if let Ok((answer, settings)) = Answer::decode(frame) {
            assert_eq!(Answer::decode(&answer.encode(None)), Ok((answer, &[][..])));
            let _ = Settings::decode(settings);
        }
    }
});

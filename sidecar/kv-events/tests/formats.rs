//! Each way in which engines write their events, and bytes that none writes.

#![allow(clippy::unwrap_used)]

use serde_json::{Value, json};
use usher_kv_events::{Error, decode, encode, zmtp};
use usher_picker::cache::{CacheEvent, Group, Session, Store, Tier};

fn batch(events: &Value) -> Vec<u8> {
    rmp_serde::to_vec(&json!([1.5, events, 0])).unwrap()
}

fn read(events: &Value) -> Vec<CacheEvent> {
    decode(&batch(events), false).unwrap()
}

fn store() -> Store {
    Store { hashes: vec![7, u64::MAX], parent: Some(6), block_tokens: 2, ..Store::default() }
}

#[test]
fn arrays_of_any_length_and_maps_with_unknown_fields_say_the_same() {
    for event in [
        json!(["BlockStored", [7, u64::MAX], 6, [1, 2, 3, 4], 2, null]),
        json!([
            "BlockStored",
            [7, u64::MAX],
            6,
            [1, 2, 3, 4],
            2,
            null,
            "GPU",
            null,
            [["salt"]],
            0,
            "full_attention",
            null,
            9
        ]),
        json!({"later": {"a": [1.5]}, "block_hashes": [7, u64::MAX], "parent_block_hash": 6, "block_size": 2, "type": "BlockStored"}),
        // SGLang's hashes have a sign, and its tokens may be pairs.
        json!({"type": "BlockStored", "block_hashes": [7, -1], "parent_block_hash": 6, "token_ids": [[1, 2]], "block_size": 2}),
    ] {
        assert_eq!(read(&json!([event, {"type": "Later"}])), [CacheEvent::Stored(store())], "{event}");
    }
}

#[test]
fn each_medium_is_a_tier_and_another_hosts_memory_is_none() {
    let removal = |medium| json!({"type": "BlockRemoved", "block_hashes": [1], "medium": medium});
    let removed = |hashes: &[u64], tier| CacheEvent::Removed { hashes: hashes.into(), tier, group: 0 };
    let events = json!(["GPU", "CPU", "CPU_PINNED", "STORAGE", "DISK"].map(removal));
    assert_eq!(read(&events), [removed(&[1], Tier::Gpu), removed(&[1, 1], Tier::Cpu), removed(&[1, 1], Tier::Disk)]);
    assert_eq!(read(&json!([{"type": "BlockStored", "block_hashes": [1], "locality": "REMOTE"}])), []);
    assert_eq!(
        decode(&batch(&json!([["AllBlocksCleared"]])), true).unwrap(),
        [CacheEvent::Cleared { all_tiers: true }]
    );
}

#[test]
fn no_token_salt_or_session_id_is_kept() {
    let event = json!({"type": "BlockStored", "block_hashes": [1], "token_ids": [31_337], "cache_salt": "pepper", "session_id": "private"});
    let kept = format!("{:?}", read(&json!([event])));
    assert!(kept.contains("Other") && !["31337", "pepper", "private"].iter().any(|text| kept.contains(text)), "{kept}");
}

#[test]
fn what_is_written_is_read_and_no_part_of_it_is() {
    let (session, group) = (Some(Session::of("usher1-a.10-b.20")), Group { index: 1, window: None });
    let events = [CacheEvent::Stored(Store { session, group, ..store() }), CacheEvent::Cleared { all_tiers: false }];
    let bytes = encode(&events, 0);
    assert_eq!(decode(&bytes, false).unwrap(), events);
    // The last byte is the rank, which is not read.
    (0..bytes.len() - 1).for_each(|end| assert_eq!(decode(&bytes[..end], false), Err(Error::Malformed), "{end}"));
}

#[test]
fn nesting_takes_no_stack_and_a_claimed_length_no_memory() {
    let nested = [&[0x92][..], &vec![0x91; 1_000_000], &[0xc0, 0x90]].concat();
    assert_eq!(decode(&nested, false), Ok(Vec::new()));
    assert_eq!(decode(&[0x92, 0, 0xdd, 0xff, 0xff, 0xff, 0xff], false), Err(Error::Malformed));
    assert_eq!(zmtp::parse(&[2, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]), Err(Error::TooLarge));
    assert_eq!(zmtp::parse(&zmtp::message(&[&[][..]; 9])), Err(Error::TooLarge));
}

#[test]
fn a_batch_is_found_in_a_published_message_and_in_both_layouts_of_a_replay() {
    let (number, payload) = (&5u64.to_be_bytes()[..], &[1; 300][..]);
    for frames in [&[b"topic", number, payload][..], &[b"", b"topic", number, payload], &[b"", number, payload]] {
        let bytes = zmtp::message(frames);
        assert_eq!(zmtp::parse(&bytes).unwrap().unwrap().batch(), Some((5, payload)));
        assert!((0..bytes.len()).all(|end| zmtp::parse(&bytes[..end]) == Ok(None)));
    }
    assert_eq!(zmtp::check_greeting(&[b'H'; zmtp::GREETING_BYTES]), Err(Error::NotZmtp));
}

#[test]
fn a_batch_that_would_take_many_times_its_size_is_not_read() {
    let batch_of =
        |count: u32, event: &[u8]| [b"\x92\x00\xdd", &count.to_be_bytes()[..], &event.repeat(count as usize)].concat();
    let removal = |count: u32, hash: &[u8]| {
        [b"\x92\xacBlockRemoved\xdd", &count.to_be_bytes()[..], &hash.repeat(count as usize)].concat()
    };
    for small_parts in [batch_of(1, &removal(1 << 20, b"\x01")), batch_of(1 << 16, b"\x92\xabBlockStored\x91\x01")] {
        assert_eq!(decode(&small_parts, false), Err(Error::Malformed));
    }
    assert!(decode(&batch_of(1, &removal(1 << 20, b"\xcf12345678")), false).is_ok());
}

#[test]
fn a_long_prompt_in_blocks_of_one_token_is_one_store() {
    let block = |n: u64| json!(["BlockStored", [u64::MAX - n - 1], u64::MAX - n, [1000], 1, null, "GPU"]);
    let [CacheEvent::Stored(store)] = &read(&(0..100_000).map(block).collect())[..] else { unreachable!() };
    assert_eq!((store.parent, store.hashes.len()), (Some(u64::MAX), 100_000));
}

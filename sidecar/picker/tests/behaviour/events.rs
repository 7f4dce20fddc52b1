//! Caches that are known from their engines' events, and what happens when those mislead or stop.

use usher_picker::{cache::*, *};

use crate::rig::*;

/// The engine here makes a block of 128 tokens from each block of text, and gives it the same hash.
fn stored(request: &Request, session: Option<Session>) -> CacheEvent {
    CacheEvent::Stored(Store { hashes: hashes(request), block_tokens: 128, session, ..Store::default() })
}

fn tagged(request: &Request) -> CacheEvent {
    stored(request, Tag::of(&request.prompt).map(Session::Tag))
}

fn hashes(request: &Request) -> Vec<u64> {
    request.prompt.blocks().iter().map(|block| block.hash).collect()
}

fn removed(hashes: &[u64]) -> CacheEvent {
    CacheEvent::Removed { hashes: hashes.into(), tier: Tier::Gpu, group: 0 }
}

/// 2,048 tokens.
fn document(text: u64) -> Request {
    chat(&[(text, 8192)])
}

impl Rig {
    fn following(pods: usize) -> Self {
        let mut rig = Self::new(pods);
        (0..pods).for_each(|pod| rig.hear(pod, News::Following(Tagging::Header)));
        rig
    }

    fn hear(&mut self, pod: usize, news: News) {
        self.tell(Event::Cache { address: address(pod), rank: 0, news });
    }

    fn publish(&mut self, pod: usize, event: CacheEvent) {
        self.hear(pod, News::Events(vec![event]));
    }

    fn serve_and_store(&mut self, pod: usize, request: &Request) {
        let id = self.send(only_on(pod, request.clone()));
        self.publish(pod, tagged(request));
        self.end(id, Ending::Served);
    }

    fn cache(&self) -> CacheView {
        self.picker.snapshot(self.now).endpoints.into_iter().next().unwrap().cache
    }
}

#[test]
fn what_other_traffic_evicts_is_gone_and_a_clear_takes_the_rest() {
    let (mut rig, request) = (Rig::following(1), document(1));
    rig.serve_and_store(0, &request);
    assert_eq!((rig.cached_on(0, &request), rig.cache().known), (2048, true));
    rig.publish(0, removed(&hashes(&request)[4..]));
    assert_eq!(rig.cached_on(0, &request), 512);
    rig.publish(0, CacheEvent::Cleared { all_tiers: false });
    assert_eq!(rig.cached_on(0, &request), 0);
}

#[test]
fn what_a_routed_request_is_about_to_evict_is_not_counted_on() {
    let mut rig = Rig::following(1);
    rig.show(0, Metrics { kv_tokens: Some(50 * 2048), ..page(0, 0, 0.0) });
    for text in 1..=50 {
        rig.serve_and_store(0, &document(text));
        rig.wait(ms(10));
    }
    assert!(rig.cached_on(0, &document(2)) > 0);
    // The engine tells of the eviction only when it has begun these.
    for text in [51, 52] {
        rig.send(document(text));
    }
    assert_eq!([2, 4].map(|text| rig.cached_on(0, &document(text))), [0, 2048]);
}

#[test]
fn a_prompt_from_before_the_start_is_found_by_its_tag() {
    let mut rig = Rig::following(4);
    rig.publish(2, tagged(&chat(&[(1, 8000), (2, 1000)])));
    assert_eq!(rig.serve(chat(&[(1, 8000), (2, 1000), (3, 500)])), 2);
    assert!(rig.cached_on(2, &chat(&[(1, 8000), (4, 1000)])) > 1900, "its first message is marked too");
}

#[test]
fn a_tag_that_claims_much_text_for_few_tokens_is_ignored() {
    let (mut rig, long) = (Rig::following(1), chat(&[(1, 400_000)]));
    rig.serve_and_store(0, &document(2));
    rig.publish(0, stored(&chat(&[(3, 512)]), Tag::of(&long.prompt).map(Session::Tag)));
    assert_eq!(rig.cached_on(0, &long), 0);
}

#[test]
fn an_engine_that_repeats_no_tag_is_inferred_as_before() {
    let mut rig = Rig::following(1);
    for text in 0..10 {
        let id = rig.send(document(text));
        rig.publish(0, stored(&document(text), None));
        rig.end(id, Ending::Served);
    }
    assert_eq!(rig.cache().reason.unwrap(), "its events do not name usher's requests");
    assert_eq!(rig.cached_on(0, &document(3)), 2048);
}

#[test]
fn a_feed_that_breaks_or_falls_silent_leaves_inference_and_a_restart_nothing() {
    for (news, cached) in
        [(Some(News::Gap), 2048), (Some(News::Paused("a".into())), 2048), (None, 2048), (Some(News::Restarted), 0)]
    {
        let mut rig = Rig::following(1);
        rig.serve_and_store(0, &document(1));
        rig.wait(ms(1));
        match news.clone() {
            Some(news) => rig.hear(0, news),
            None => (2..12).for_each(|text| _ = rig.serve(chat(&[(text, 2000)]))),
        }
        assert_eq!((rig.cached_on(0, &document(1)), rig.cache().known), (cached, false), "{news:?}");
    }
}

#[test]
fn a_prompt_that_is_served_with_no_store_of_its_own_is_cached_whatever_was_evicted_before() {
    let (mut rig, longer) = (Rig::following(1), chat(&[(1, 8192), (2, 4096)]));
    rig.serve_and_store(0, &document(1));
    rig.publish(0, removed(&hashes(&document(1))));
    rig.serve(longer.clone());
    assert_eq!((rig.cached_on(0, &longer), rig.cache().known), (3072, true));
}

#[test]
fn a_feed_that_has_paused_gets_no_tags() {
    let mut rig = Rig::following(1);
    rig.hear(0, News::Paused("the engine may come back with other settings".into()));
    rig.serve(document(1));
    assert!(!rig.routes.values().any(|pick| pick.directions.tagging.is_some()));
}

#[test]
fn where_a_block_is_a_token_a_prompt_s_last_chunk_is_told_from_its_response() {
    let (mut rig, request) = (Rig::following(1), chat(&[(1, 40_000)]));
    let (id, session) = (rig.send(request.clone()), Tag::of(&request.prompt).map(Session::Tag));
    for tokens in [0..8192, 8192..10_000, 10_000..10_300] {
        let (parent, hashes) = (u64::checked_sub(tokens.start, 1), tokens.collect());
        let store = Store { hashes, parent, block_tokens: 1, session: session.clone(), ..Store::default() };
        rig.publish(0, CacheEvent::Stored(store));
    }
    rig.end(id, Ending::Served);
    assert_eq!(rig.cached_on(0, &request), 10_000);
}

#[test]
fn the_price_of_a_lower_tier_is_learnt() {
    let cost_after = |first_token| {
        let mut rig = Rig::following(1);
        let offload = |rig: &mut Rig, text| {
            let request = chat(&[(text, 65_536)]);
            rig.serve_and_store(0, &request);
            rig.publish(0, CacheEvent::Stored(Store { hashes: hashes(&request), tier: Tier::Cpu, ..Store::default() }));
            rig.publish(0, removed(&hashes(&request)));
            request
        };
        for text in 0..20 {
            let request = offload(&mut rig, text);
            rig.stream(request, first_token);
        }
        let request = offload(&mut rig, 20);
        rig.picker.explain(&request, rig.now).candidates[0].cost
    };
    assert!(cost_after(ms(400)) > cost_after(ms(20)) + 200.0);
}

#[test]
fn a_clients_session_id_is_left_alone_and_binds_only_while_one_request_has_it() {
    let mut rig = Rig::following(1);
    let send = |rig: &mut Rig, text| rig.send(Request { session: Some(7), ..document(text) });
    let alone = send(&mut rig, 1);
    rig.publish(0, stored(&document(1), Some(Session::Other(7))));
    rig.end(alone, Ending::Served);
    let both = [2, 3].map(|text| send(&mut rig, text));
    rig.publish(0, stored(&document(2), Some(Session::Other(7))));
    both.into_iter().for_each(|id| rig.end(id, Ending::Served));
    assert!(!rig.routes.values().any(|pick| pick.directions.tagging.is_some()));

    [1, 2].into_iter().for_each(|text| rig.publish(0, removed(&hashes(&document(text)))));
    assert_eq!([1, 3].map(|text| rig.cached_on(0, &document(text))), [0, 2048], "the third took the second's blocks");
}

#[test]
fn stores_follow_a_request_that_was_retried_or_abandoned() {
    let (mut rig, request) = (Rig::following(2), document(1));
    let id = rig.send(only_on(0, request.clone()));
    rig.tell(Event::Served { id, address: address(1), may_have_failed: false });
    rig.tell(Event::FirstByte { id, after: None });
    rig.end(id, Ending::Abandoned);
    rig.wait(ms(40));
    rig.publish(1, tagged(&request));
    rig.publish(1, removed(&hashes(&request)[8..]));
    assert_eq!([0, 1].map(|pod| rig.cached_on(pod, &request)), [0, 1024]);
}

#[test]
fn a_lower_tier_is_better_than_nothing_and_worse_than_the_gpu() {
    let (mut rig, request) = (Rig::following(4), chat(&[(1, 65_536)]));
    for (pod, tier) in [(1, Tier::Disk), (2, Tier::Cpu), (3, Tier::Gpu)] {
        rig.serve_and_store(pod, &request);
        if tier != Tier::Gpu {
            rig.publish(pod, CacheEvent::Stored(Store { hashes: hashes(&request), tier, ..Store::default() }));
            rig.publish(pod, removed(&hashes(&request)));
        }
    }
    rig.wait(600 * SECOND);
    let candidates = rig.picker.explain(&request, rig.now).candidates;
    assert_eq!(Vec::from_iter(candidates.iter().map(|it| number(it.address))), [3, 2, 1, 0]);
}

#[test]
fn the_error_of_the_predictions_is_measured() {
    let (mut rig, request) = (Rig::following(1), document(1));
    rig.serve_and_store(0, &request);
    let (id, usage) =
        (rig.send(request), Usage { prompt_tokens: Some(2048), cached_tokens: Some(1536), output_tokens: Some(1) });
    rig.tell(Event::End { id, outcome: Outcome { ending: Ending::Served, usage, ..Outcome::default() } });
    assert_eq!(rig.cache().prediction_error, Some(0.25));
}

#[test]
fn a_prompt_from_before_the_start_that_is_served_again_is_gone_once_it_is_evicted() {
    let (mut rig, request) = (Rig::following(1), document(1));
    rig.publish(0, tagged(&request));
    rig.serve(request.clone());
    assert_eq!(rig.cached_on(0, &request), 2048);
    rig.publish(0, removed(&hashes(&request)));
    assert_eq!(rig.cached_on(0, &request), 0);
}

#[test]
fn evictions_are_still_seen_while_one_route_drops_its_tags() {
    let mut rig = Rig::following(1);
    rig.serve_and_store(0, &document(0));
    for text in 1..=12 {
        let id = rig.send(document(text));
        rig.publish(0, stored(&document(text), None));
        rig.end(id, Ending::Served);
    }
    rig.publish(0, removed(&hashes(&document(0))));
    assert_eq!([0, 1].map(|text| rig.cached_on(0, &document(text))), [0, 2048]);
}

#[test]
fn blocks_of_one_token_are_known_to_within_sixteen_across_stores_of_any_length() {
    let (mut rig, request) = (Rig::following(1), chat(&[(1, 4000)]));
    let (id, session) = (rig.send(request.clone()), Tag::of(&request.prompt).map(Session::Tag));
    for tokens in [0..503, 503..509, 509..1000] {
        let (parent, hashes) = (u64::checked_sub(tokens.start, 1), tokens.collect());
        let store = Store { hashes, parent, block_tokens: 1, session: session.clone(), ..Store::default() };
        rig.publish(0, CacheEvent::Stored(store));
    }
    rig.end(id, Ending::Served);
    assert_eq!(rig.cached_on(0, &request), 992);
    rig.publish(0, removed(&Vec::from_iter(700..1000)));
    assert!(rig.cached_on(0, &request).abs_diff(700) < 16);
}

#[test]
fn a_chain_that_begins_at_an_unknown_block_takes_its_length_from_the_engines_count() {
    let (mut rig, request) = (Rig::following(1), chat(&[(1, 4000)]));
    let (id, session) = (rig.send(request.clone()), Tag::of(&request.prompt).map(Session::Tag));
    for tokens in [400..800, 800..1280] {
        let (parent, hashes) = (Some(tokens.start - 1), tokens.collect());
        let store = Store { hashes, parent, block_tokens: 1, session: session.clone(), ..Store::default() };
        rig.publish(0, CacheEvent::Stored(store));
    }
    let usage = usher_api::response::Usage { prompt_tokens: Some(1280), cached_tokens: Some(400), output_tokens: None };
    rig.tell(Event::End { id, outcome: Outcome { usage, ..Ending::Served.into() } });
    assert_eq!(rig.cached_on(0, &request), 1280);
    rig.publish(0, removed(&Vec::from_iter(800..1280)));
    assert_eq!(rig.cached_on(0, &request), 800);
}

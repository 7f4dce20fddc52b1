//! Each pod's live conversations are kept within its cache.

use std::time::Duration;

use usher_api::request::{Rules, Trusted};
use usher_picker::*;

use crate::rig::*;

/// Of 100,000 tokens, so that a cache holds four and not five.
const BYTES: u32 = 400_000;
const KV_TOKENS: u64 = 450_000;
const MISS: Duration = Duration::from_millis(7500);
const HIT: Duration = Duration::from_millis(100);

fn turn(agent: u64, number: u32) -> Request {
    chat(&[(agent, BYTES), (0, 1024 * number)])
}

impl Rig {
    /// One pod, whose cache is full with four agents that take turns of `hit` after a second's pause. Each has just had
    /// its turn.
    fn with_agents(config: Config, hit: Duration) -> Self {
        let mut rig = Self::with(config, 1);
        rig.show(0, Metrics { kv_tokens: Some(KV_TOKENS), ..Metrics::default() });
        (1..=4).for_each(|agent| _ = rig.stream(turn(agent, 0), MISS));
        (1..=30).for_each(|number| rig.round(1..=4, number, hit));
        rig
    }

    /// The responses end in tool calls.
    fn round(&mut self, agents: impl Iterator<Item = u64>, number: u32, first_token: Duration) {
        self.wait(SECOND);
        for agent in agents {
            let id = self.send(turn(agent, number));
            assert_eq!(self.pod_of(id), 0);
            self.wait(first_token);
            self.calls_tools = true;
            self.finish(id, Some(first_token), first_token + SECOND);
        }
    }

    fn was_deferred(&self, id: RequestId) -> bool {
        self.waits.contains(&(id, WaitReason::CacheRoom))
    }

    fn send_in_session(&mut self, request: Request, session: u64) -> RequestId {
        self.send(Request { conversation: Some(session), ..request })
    }
}

#[test]
fn a_newcomer_waits_while_the_others_go_on_and_moves_in_when_one_goes_quiet() {
    let mut rig = Rig::with_agents(Config::default(), HIT);
    let newcomer = rig.send(turn(5, 0));
    (31..=33).for_each(|number| rig.round(1..=4, number, HIT));
    assert!(rig.is_waiting(newcomer) && rig.was_deferred(newcomer));
    (34..=35).for_each(|number| rig.round(1..=3, number, HIT));
    assert_eq!(rig.pod_of(newcomer), 0);
}

#[test]
fn the_wait_ends_at_the_late_binding_bound_and_nobody_is_refused() {
    for bound in [Duration::ZERO, ms(600)] {
        let mut rig = Rig::with_agents(Config { late_binding: bound, ..Config::default() }, HIT);
        let newcomer = rig.send(turn(5, 0));
        rig.wait(SECOND);
        assert_eq!(rig.routes[&newcomer].waited, bound);
    }
}

#[test]
fn nothing_waits_in_a_pool_with_room() {
    let mut rig = Rig::with_agents(Config::default(), HIT);
    rig.set_pool(0..2);
    rig.show(1, Metrics { kv_tokens: Some(KV_TOKENS), ..Metrics::default() });
    let newcomer = rig.send(turn(5, 0));
    assert_eq!(rig.pod_of(newcomer), 1);
}

#[test]
fn a_short_prompt_and_a_higher_priority_do_not_wait() {
    for request in [chat(&[(5, 8000)]), Request { priority: 1, ..turn(5, 0) }] {
        let mut rig = Rig::with_agents(Config::default(), HIT);
        let id = rig.send(request);
        assert!(!rig.is_waiting(id));
    }
}

#[test]
fn nothing_waits_for_an_engine_whose_cache_saves_no_time() {
    let mut rig = Rig::with_agents(Config::default(), MISS);
    let newcomer = rig.send(turn(5, 0));
    assert!(!rig.is_waiting(newcomer));
}

#[test]
fn a_response_that_calls_no_tool_frees_its_room_at_once() {
    let mut rig = Rig::with_agents(Config::default(), HIT);
    rig.calls_tools = false;
    rig.stream(turn(4, 31), HIT);
    let newcomer = rig.send(turn(5, 0));
    assert!(!rig.is_waiting(newcomer));
}

#[test]
fn a_session_keeps_its_room_when_its_prompt_is_rewritten() {
    for (session, waits) in [(7, false), (8, true)] {
        let mut rig = Rig::with_agents(Config::default(), HIT);
        let id = rig.send_in_session(turn(4, 31), 7);
        rig.wait(HIT);
        rig.finish(id, Some(HIT), HIT + SECOND);
        let rewritten = rig.send_in_session(turn(5, 0), session);
        assert_eq!(rig.is_waiting(rewritten), waits);
    }
}

#[test]
fn the_conversations_of_other_replicas_take_room_too() {
    let mut rig = Rig::with_agents(Config::default(), HIT);
    for number in 31..=36 {
        rig.round(1..=3, number, HIT);
        let id = rig.new_id();
        rig.tell(Event::Adopt { id, address: address(0), request: turn(4, number), is_remote: true });
        rig.wait(HIT);
        rig.tell(Event::End { id, outcome: Outcome { called_tool: true, ..Ending::Served.into() } });
    }
    let newcomer = rig.send(turn(5, 0));
    assert!(rig.is_waiting(newcomer));
}

/// The session that a request with these headers and this body belongs to.
fn session_of(headers: &[(&str, &str)], body: &str) -> Option<u64> {
    let mut rules = Rules::default();
    rules.classifier.trusted = vec![Trusted::Tenant];
    inspect(rules, "/v1/completions", headers, body).request.conversation
}

#[test]
fn a_session_is_named_by_the_body_or_a_header_and_belongs_to_one_tenant() {
    let session = session_of(&[], r#"{"session_id":"a"}"#);
    assert!(session.is_some());
    for header in ["x-session-id", "x-claude-code-session-id", "session-id"] {
        assert_eq!(session_of(&[(header, "a")], "{}"), session, "{header}");
        assert_ne!(session_of(&[(header, "b")], "{}"), session, "{header}");
        assert_ne!(session_of(&[(header, "a"), ("x-usher-tenant", "other")], "{}"), session, "{header}");
        assert_eq!(session_of(&[(header, "")], "{}"), None, "{header}");
    }
}

//! The worker, natively, for the orders of events that real Envoy produces only by chance.

#![allow(clippy::indexing_slicing)]

mod envoy;

use std::{collections::BTreeMap, time::Duration};

use proptest::prelude::*;
use usher_api::request::Edit;
use usher_wire::{Answer, Call, CallKind, DESTINATION_HEADER, EncodedSettings, Phase, Route, Settings, Verdict};

use self::envoy::{Envoy, Exchange};
use crate::{Config, ContextId, Counter, Flow, Worker};

struct Rig {
    envoy: Envoy,
    worker: Worker,
}

impl Rig {
    fn new(config: &str) -> Self {
        let mut envoy = Envoy::default();
        Self { worker: Worker::new(&mut envoy, Config::parse(config.as_bytes()).unwrap()), envoy }
    }

    /// Each request's id is its stream's number, if they are opened in order from 1.
    fn open(&mut self, context: ContextId) {
        let headers = [(":method", "POST"), (":path", "/v1/completions?key=secret"), ("content-length", "0")];
        let headers = headers.map(|(name, value)| (name.into(), value.into())).into();
        self.envoy.requests.insert(context, Exchange { headers, held: true, ..Exchange::default() });
        assert_eq!(self.worker.request_headers(&mut self.envoy, context, false), Flow::Hold);
    }

    fn upload(&mut self, context: ContextId, bytes: &[u8], end: bool) {
        let exchange = self.envoy.exchange(context);
        // Of a body that has gone on, only the chunk that is passing can be touched.
        let was_held = std::mem::replace(&mut exchange.held, true);
        if !was_held {
            exchange.body.clear();
        }
        exchange.body.extend(bytes);
        let size = exchange.body.len();
        if self.worker.request_body(&mut self.envoy, context, size, end) == Flow::Continue || !was_held {
            self.envoy.exchange(context).held = false;
        }
    }

    fn post(&mut self, context: ContextId, body: &str) {
        self.open(context);
        self.upload(context, body.as_bytes(), true);
    }

    fn last(&self, wanted: impl Fn(&CallKind) -> bool) -> (u32, Call) {
        let token = self.envoy.calls.iter().rposition(|(call, _)| wanted(&call.kind)).unwrap();
        (token as u32, self.envoy.calls[token].0.clone())
    }

    fn answer(&mut self, wanted: impl Fn(&CallKind) -> bool, verdicts: impl Into<Vec<(u64, Verdict)>>) {
        let (token, frame) =
            (self.last(wanted).0, Answer { verdicts: verdicts.into(), ..Answer::default() }.encode(None));
        self.worker.answered(&mut self.envoy, token, &frame);
    }

    fn fail(&mut self, wanted: impl Fn(&CallKind) -> bool) {
        let token = self.last(wanted).0;
        self.worker.answered(&mut self.envoy, token, b"");
    }

    fn tick(&mut self) {
        self.envoy.now_us += self.envoy.tick.as_micros() as u64;
        self.worker.tick(&mut self.envoy);
    }

    fn open_stream(&mut self) {
        self.envoy.has_streams = true;
        self.envoy.now_us += 1_000_000;
        self.tick();
        self.answer(is_heartbeat, []);
    }

    fn break_stream(&mut self) {
        if let Some(stream) = self.envoy.stream.take() {
            self.worker.stream_closed(&mut self.envoy, stream);
        }
    }

    fn chunk(&mut self, context: ContextId, text: &str, end: bool) -> String {
        self.envoy.exchange(context).chunk = text.into();
        self.worker.response_body(&mut self.envoy, context, text.len(), end);
        String::from_utf8(self.envoy.exchange(context).chunk.clone()).unwrap()
    }

    fn response(&mut self, context: ContextId, status: u16) {
        let exchange = self.envoy.exchange(context);
        (exchange.status, exchange.held) = (status, false);
        self.worker.response_headers(&mut self.envoy, context, false);
    }

    fn finish(&mut self, context: ContextId) {
        self.envoy.exchange(context).held = false;
        self.worker.finished(&mut self.envoy, context);
        self.envoy.requests.remove(&context);
    }
}

fn is_ask(kind: &CallKind) -> bool {
    matches!(kind, CallKind::Ask(_))
}

fn is_poll(kind: &CallKind) -> bool {
    matches!(kind, CallKind::Poll { .. })
}

fn is_heartbeat(kind: &CallKind) -> bool {
    matches!(kind, CallKind::Heartbeat(_))
}

fn route() -> Route {
    Route { destinations: "a:1,b:1".into(), ..Route::default() }
}

#[test]
fn one_report_rides_on_the_next_ask_or_leaves_within_ten_milliseconds() {
    let mut rig = Rig::new("");
    rig.tick();
    for context in [1, 2] {
        rig.post(context, "{}");
        rig.answer(is_ask, [(context.into(), Verdict::Route(route().into()))]);
        rig.response(context, 200);
        rig.chunk(context, r#"{"usage":{"prompt_tokens":9}}"#, true);
        rig.finish(context);
    }
    let (_, ask) = rig.last(is_ask);
    assert!(matches!(&ask.reports[..], [report] if report.end.unwrap().usage.prompt_tokens == Some(9)));
    assert!(!format!("{ask:?}").contains("secret"));

    let finished_at = rig.envoy.now_us;
    while rig.last(|_| true).1.kind != CallKind::Report {
        rig.tick();
    }
    assert!(rig.envoy.now_us - finished_at <= 10_000);
    assert!(rig.envoy.tick > Duration::from_millis(100), "an idle worker rests");
}

#[test]
fn a_final_report_is_repeated_until_a_call_that_carried_it_is_answered() {
    let mut rig = Rig::new("");
    rig.post(1, "{}");
    rig.answer(is_ask, [(1, Verdict::Route(route().into()))]);
    rig.finish(1);
    for (context, is_answered, carried) in [(2, false, 1), (3, true, 1), (4, true, 0)] {
        rig.post(context, "{}");
        assert_eq!(rig.last(is_ask).1.reports.iter().filter(|report| report.end.is_some()).count(), carried);
        if is_answered { rig.answer(is_ask, []) } else { rig.fail(is_ask) }
    }
}

#[test]
fn as_memory_runs_short_large_bodies_lose_their_retry_then_go_unread_and_only_then_are_refused() {
    let mut rig = Rig::new(r#"{"memory_limit_bytes":33554432}"#);
    let body = format!(r#"{{"model":"m","prompt":"{}"}}"#, "a".repeat(1 << 20));
    let mut fate = |context: ContextId, body: &str| {
        rig.post(context, body);
        let was_read = rig.envoy.exchange(context).held && rig.envoy.exchange(context).refused.is_none();
        if was_read {
            rig.answer(is_ask, [(context.into(), Verdict::Route(route().into()))]);
        }
        let exchange = rig.envoy.exchange(context);
        (exchange.refused, was_read, !exchange.headers.contains_key("x-usher-unbuffered"))
    };
    let mut fates: Vec<_> = (1..20).map(|context| fate(context, &body)).collect();
    fates.dedup();
    assert_eq!(fates, [(None, true, true), (None, true, false), (None, false, false), (Some(503), false, true)]);
    assert_eq!(fate(20, "{}"), (None, true, false));
}

#[test]
fn waiters_share_one_poll_and_are_released_if_it_keeps_failing() {
    let mut rig = Rig::new("");
    for context in [1, 2] {
        rig.post(context, "{}");
        rig.answer(is_ask, [(context.into(), Verdict::Wait)]);
        rig.tick();
    }
    assert_eq!(rig.envoy.calls.iter().filter(|(call, _)| is_poll(&call.kind)).count(), 1);
    rig.answer(is_poll, [(2, Verdict::Route(route().into()))]);
    assert_eq!(rig.envoy.exchange(2).headers[DESTINATION_HEADER], "a:1,b:1");
    assert_eq!(rig.last(is_poll).1.kind, CallKind::Poll { received: vec![2] });

    for _ in 0..3 {
        assert!(rig.envoy.exchange(1).held);
        rig.fail(is_poll);
    }
    assert!(!rig.envoy.exchange(1).held);
    assert_eq!(rig.envoy.counted, [Counter::FailOpen]);
}

#[test]
fn a_waiter_that_the_sidecar_has_forgotten_sends_its_body_again() {
    let mut rig = Rig::new("");
    rig.post(1, "the body");
    rig.answer(is_ask, [(1, Verdict::Wait)]);
    rig.tick();
    assert_eq!(rig.last(is_heartbeat).1.reports[0].phase, Phase::Waiting);
    rig.answer(is_heartbeat, [(1, Verdict::Unknown)]);
    assert_eq!(rig.envoy.calls.iter().filter(|(_, body)| body == b"the body").count(), 2);
}

#[test]
fn repeated_failures_bypass_the_sidecar_until_a_heartbeat_is_answered() {
    let mut rig = Rig::new("");
    for context in 1..=3 {
        rig.post(context, "{}");
        rig.fail(is_ask);
    }
    rig.post(4, "{}");
    assert_eq!((rig.envoy.calls.len(), rig.envoy.exchange(4).held), (3, false));
    assert_eq!((rig.envoy.log.len(), rig.envoy.counted.len()), (1, 4));

    rig.tick();
    assert_eq!(rig.last(is_heartbeat).1.reports.len(), 4, "it lists the requests that failed open");
    rig.answer(is_heartbeat, []);
    rig.post(5, "{}");
    assert!(rig.envoy.exchange(5).held);
}

#[test]
fn small_asks_take_the_stream_and_fail_open_if_it_breaks_or_is_mute() {
    let mut rig = Rig::new("");
    rig.open_stream();
    rig.post(1, &" ".repeat(usher_wire::MAX_STREAM_FRAME_BYTES));
    rig.post(2, "{}");
    rig.post(3, "{}");
    assert_eq!(rig.envoy.sent.len(), 2);
    let answer =
        Answer { seq: rig.envoy.sent[0].seq, verdicts: vec![(2, Verdict::Route(route().into()))], barred: Vec::new() };
    rig.worker.stream_message(&mut rig.envoy, &answer.encode(None));
    rig.break_stream();
    assert_eq!([1, 2, 3].map(|context| rig.envoy.exchange(context).held), [true, false, false]);
    assert_eq!(rig.envoy.counted, [Counter::FailOpen]);

    rig.open_stream();
    rig.post(4, "{}");
    let asked_at = rig.envoy.now_us;
    while rig.envoy.exchange(4).held {
        rig.tick();
    }
    assert!((1_000_000..=1_250_000).contains(&(rig.envoy.now_us - asked_at)) && rig.envoy.stream.is_none());
}

#[test]
fn a_mute_sidecar_is_bypassed_even_if_every_client_leaves_first() {
    let mut rig = Rig::new("");
    rig.open_stream();
    for context in 1..=3 {
        rig.post(context, "{}");
        rig.finish(context);
    }
    rig.envoy.now_us += 1_000_000;
    rig.tick();
    rig.post(4, "{}");
    assert!(!rig.envoy.exchange(4).held);
}

#[test]
fn an_edit_changes_its_bytes_and_the_length() {
    let mut rig = Rig::new("");
    rig.post(1, r#"{"model":"a","n":1.0}"#);
    let edits = vec![Edit { start: 9, end: 12, text: r#""long""#.into() }];
    rig.answer(is_ask, [(1, Verdict::Route(Route { edits, ..route() }.into()))]);
    let exchange = rig.envoy.exchange(1);
    assert_eq!((&exchange.body[..], &*exchange.headers["content-length"]), (&br#"{"model":"long","n":1.0}"#[..], "24"));
}

#[test]
fn a_response_is_replaced_only_on_a_200() {
    let mut rig = Rig::new("");
    for (context, status, expected) in [(1, 200, "union"), (2, 401, "one two")] {
        rig.post(context, "");
        rig.answer(is_ask, [(context.into(), Verdict::Route(Route { reply: Some("union".into()), ..route() }.into()))]);
        rig.response(context, status);
        assert_eq!(rig.chunk(context, "one ", false) + &rig.chunk(context, "two", true), expected);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_order_of_events_traps_or_strands_a_request(
        fail_closed: bool,
        steps in prop::collection::vec((0..13u8, any::<prop::sample::Index>(), 0..12u64), 0..300),
    ) {
        let mut rig = Rig::new(&format!(r#"{{"fail_closed":{fail_closed},"inspect_limit_bytes":90000,"buffer_budget_bytes":99000}}"#));
        rig.open_stream();
        let (mut last, mut uploading) = (0, Vec::new());
        for (step, choice, id) in steps {
            let open: Vec<_> = rig.envoy.requests.keys().copied().collect();
            let context = (!open.is_empty()).then(|| *choice.get(&open));
            let token = choice.index(rig.envoy.calls.len() + 1) as u32;
            let mut answer = |verdict| {
                let on_stream = rig.envoy.sent.last().filter(|_| id % 2 == 0).map(|call| call.seq);
                let frame = Answer { seq: on_stream.unwrap_or(0), verdicts: vec![(id, verdict)], barred: Vec::new() }.encode(None);
                match on_stream {
                    Some(_) => rig.worker.stream_message(&mut rig.envoy, &frame),
                    None => rig.worker.answered(&mut rig.envoy, token, &frame),
                }
            };
            match (step, context) {
                (0, _) => {
                    last += 1;
                    uploading.push(last);
                    rig.open(last);
                }
                (1 | 2, Some(context)) if uploading.contains(&context) => {
                    uploading.retain(|&other| step == 1 || other != context);
                    rig.upload(context, &vec![b' '; id as usize * 7000], step == 2);
                }
                (3, _) => answer(Verdict::Route(Route { edits: vec![Edit { start: 1, end: 7001, text: "x".into() }], ..route() }.into())),
                (4, _) => answer(Verdict::Wait),
                (5, _) => answer(Verdict::Unknown),
                (6, _) => rig.worker.answered(&mut rig.envoy, token, b"upstream request timeout"),
                (7, Some(context)) => rig.response(context, 408),
                (8, Some(context)) => rig.finish(context),
                (9, _) => rig.envoy.refuses_calls = id < 3,
                (10, _) => rig.break_stream(),
                _ => rig.tick(),
            }
        }
        // The sidecar dies: every call fails, those still to be made too.
        rig.envoy.refuses_calls = true;
        rig.break_stream();
        for token in 0..rig.envoy.calls.len() {
            rig.worker.answered(&mut rig.envoy, token as u32, b"");
        }
        rig.tick();
        for (context, exchange) in &rig.envoy.requests {
            prop_assert!(!exchange.held || uploading.contains(context), "request {context} hangs");
        }
    }
}

#[test]
fn the_first_requests_keep_their_tenant_session_and_rank_before_the_sidecar_has_named_any_header() {
    let mut rig = Rig::new("");
    let own = [("x-usher-tenant", "a"), ("x-data-parallel-rank", "1"), ("x-session-id", "mine")]
        .map(|(name, value)| (name.into(), value.into()));
    rig.envoy.requests.insert(1, Exchange { headers: own.clone().into(), held: true, ..Exchange::default() });
    rig.worker.request_headers(&mut rig.envoy, 1, true);
    let CallKind::Ask(ask) = rig.last(is_ask).1.kind else { unreachable!() };
    assert_eq!(BTreeMap::from_iter(ask.head.headers), own.into());
}

#[test]
fn a_large_body_is_abridged_as_it_arrives_unless_the_sidecar_needs_its_text() {
    let body = format!(r#"{{"messages":[{{"content":"{}"}}],"model":"m"}}"#, "A line\\n".repeat(40_000));
    for needs_text in [false, true] {
        let mut rig = Rig::new("");
        rig.tick();
        let settings = EncodedSettings::new(&Settings { needs_text, ..Settings::default() });
        let token = rig.last(is_heartbeat).0;
        rig.worker.answered(&mut rig.envoy, token, &Answer::default().encode(Some(&settings)));

        rig.open(1);
        body.as_bytes().chunks(50_001).for_each(|chunk| rig.upload(1, chunk, false));
        rig.upload(1, b"", true);
        let sent = &rig.envoy.calls[rig.last(is_ask).0 as usize].1;
        assert_eq!(sent, if needs_text { &body } else { r#"{"messages":[{"content":""}],"model":"m"}"# }.as_bytes());
        assert_eq!(rig.envoy.exchange(1).body, body.as_bytes());
    }
}

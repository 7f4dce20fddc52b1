//! The worker, natively, for the orders of events that real Envoy produces only by chance.

#![allow(clippy::indexing_slicing)]

mod envoy;

use std::time::Duration;

use proptest::prelude::*;
use usher_wire::{Answer, Call, DESTINATION_HEADER, Edit, Errand, Phase, Route, Verdict};

use self::envoy::{Envoy, Exchange};
use crate::{Config, Counter, Flow, Stream, Worker};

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
    fn open(&mut self, stream: Stream) {
        let headers = [(":method", "POST"), (":path", "/v1/completions?key=secret"), ("content-length", "0")];
        let headers = headers.map(|(name, value)| (name.into(), value.into())).into();
        self.envoy.requests.insert(stream, Exchange { headers, held: true, ..Exchange::default() });
        assert_eq!(self.worker.request_headers(&mut self.envoy, stream, false), Flow::Hold);
    }

    fn upload(&mut self, stream: Stream, bytes: &[u8], end: bool) {
        self.envoy.exchange(stream).body.extend(bytes);
        let size = self.envoy.exchange(stream).body.len();
        if self.worker.request_body(&mut self.envoy, stream, size, end) == Flow::Continue {
            self.envoy.exchange(stream).held = false;
        }
    }

    fn post(&mut self, stream: Stream, body: &str) {
        self.open(stream);
        self.upload(stream, body.as_bytes(), true);
    }

    fn last(&self, wanted: impl Fn(&Errand) -> bool) -> (u32, Call) {
        let token = self.envoy.calls.iter().rposition(|(call, _)| wanted(&call.errand)).unwrap();
        (token as u32, self.envoy.calls[token].0.clone())
    }

    fn answer(&mut self, wanted: impl Fn(&Errand) -> bool, verdicts: impl Into<Vec<(u64, Verdict)>>) {
        let (token, frame) = (self.last(wanted).0, Answer { verdicts: verdicts.into(), ..Answer::default() }.encode());
        self.worker.answered(&mut self.envoy, token, &frame);
    }

    fn fail(&mut self, wanted: impl Fn(&Errand) -> bool) {
        let token = self.last(wanted).0;
        self.worker.answered(&mut self.envoy, token, b"");
    }

    fn tick(&mut self) {
        self.envoy.now_us += self.envoy.tick.as_micros() as u64;
        self.worker.tick(&mut self.envoy);
    }

    fn open_line(&mut self) {
        self.envoy.has_lines = true;
        self.envoy.now_us += 1_000_000;
        self.tick();
        self.answer(is_heartbeat, []);
    }

    fn break_line(&mut self) {
        if let Some(line) = self.envoy.line.take() {
            self.worker.line_broke(&mut self.envoy, line);
        }
    }

    fn chunk(&mut self, stream: Stream, text: &str, end: bool) -> String {
        self.envoy.exchange(stream).chunk = text.into();
        self.worker.reply_body(&mut self.envoy, stream, text.len(), end);
        String::from_utf8(self.envoy.exchange(stream).chunk.clone()).unwrap()
    }

    fn reply(&mut self, stream: Stream, status: u16) {
        let exchange = self.envoy.exchange(stream);
        (exchange.status, exchange.held) = (status, false);
        self.worker.reply_headers(&mut self.envoy, stream, false);
    }

    fn finish(&mut self, stream: Stream) {
        self.envoy.exchange(stream).held = false;
        self.worker.finished(&mut self.envoy, stream);
        self.envoy.requests.remove(&stream);
    }
}

fn is_ask(errand: &Errand) -> bool {
    matches!(errand, Errand::Ask(_))
}

fn is_poll(errand: &Errand) -> bool {
    matches!(errand, Errand::Poll { .. })
}

fn is_heartbeat(errand: &Errand) -> bool {
    matches!(errand, Errand::Heartbeat(_))
}

fn route() -> Route {
    Route { destinations: "a:1,b:1".into(), read_usage: true, ..Route::default() }
}

#[test]
fn one_report_rides_on_the_next_ask_or_leaves_within_ten_milliseconds() {
    let mut rig = Rig::new("");
    rig.tick();
    for stream in [1, 2] {
        rig.post(stream, "{}");
        rig.answer(is_ask, [(stream.into(), Verdict::Route(route()))]);
        rig.reply(stream, 200);
        rig.chunk(stream, r#"{"usage":{"prompt_tokens":9}}"#, true);
        rig.finish(stream);
    }
    let (_, ask) = rig.last(is_ask);
    assert!(matches!(&ask.reports[..], [report] if report.end.unwrap().usage.prompt_tokens == Some(9)));
    assert!(!format!("{ask:?}").contains("secret"));

    let finished_at = rig.envoy.now_us;
    while rig.last(|_| true).1.errand != Errand::Report {
        rig.tick();
    }
    assert!(rig.envoy.now_us - finished_at <= 10_000);
    assert!(rig.envoy.tick > Duration::from_millis(100), "an idle worker rests");
}

#[test]
fn waiters_share_one_poll_and_are_released_if_it_keeps_failing() {
    let mut rig = Rig::new("");
    for stream in [1, 2] {
        rig.post(stream, "{}");
        rig.answer(is_ask, [(stream.into(), Verdict::Wait)]);
        rig.tick();
    }
    assert_eq!(rig.envoy.calls.iter().filter(|(call, _)| is_poll(&call.errand)).count(), 1);
    rig.answer(is_poll, [(2, Verdict::Route(route()))]);
    assert_eq!(rig.envoy.exchange(2).headers[DESTINATION_HEADER], "a:1,b:1");
    assert_eq!(rig.last(is_poll).1.errand, Errand::Poll { received: vec![2] });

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
    for stream in 1..=3 {
        rig.post(stream, "{}");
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
fn small_asks_take_the_line_and_fail_open_if_it_breaks_or_is_mute() {
    let mut rig = Rig::new("");
    rig.open_line();
    rig.post(1, &" ".repeat(usher_wire::MAX_LINE_BYTES));
    rig.post(2, "{}");
    rig.post(3, "{}");
    assert_eq!(rig.envoy.sent.len(), 2);
    let answer = Answer { seq: rig.envoy.sent[0].seq, verdicts: vec![(2, Verdict::Route(route()))], directions: None };
    rig.worker.line_spoke(&mut rig.envoy, &answer.encode());
    rig.break_line();
    assert_eq!([1, 2, 3].map(|stream| rig.envoy.exchange(stream).held), [true, false, false]);
    assert_eq!(rig.envoy.counted, [Counter::FailOpen]);

    rig.open_line();
    rig.post(4, "{}");
    let asked_at = rig.envoy.now_us;
    while rig.envoy.exchange(4).held {
        rig.tick();
    }
    assert!((1_000_000..=1_250_000).contains(&(rig.envoy.now_us - asked_at)) && rig.envoy.line.is_none());
}

#[test]
fn a_mute_sidecar_is_bypassed_even_if_every_client_leaves_first() {
    let mut rig = Rig::new("");
    rig.open_line();
    for stream in 1..=3 {
        rig.post(stream, "{}");
        rig.finish(stream);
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
    let edit = Some(Edit { start: 9, end: 12, text: r#""long""#.into() });
    rig.answer(is_ask, [(1, Verdict::Route(Route { edit, ..route() }))]);
    let exchange = rig.envoy.exchange(1);
    assert_eq!((&exchange.body[..], &*exchange.headers["content-length"]), (&br#"{"model":"long","n":1.0}"#[..], "24"));
}

#[test]
fn a_reply_is_replaced_only_on_a_200() {
    let mut rig = Rig::new("");
    for (stream, status, expected) in [(1, 200, "union"), (2, 401, "one two")] {
        rig.post(stream, "");
        rig.answer(is_ask, [(stream.into(), Verdict::Route(Route { reply: Some("union".into()), ..route() }))]);
        rig.reply(stream, status);
        assert_eq!(rig.chunk(stream, "one ", false) + &rig.chunk(stream, "two", true), expected);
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
        rig.open_line();
        let (mut last, mut uploading) = (0, Vec::new());
        for (step, choice, id) in steps {
            let open: Vec<_> = rig.envoy.requests.keys().copied().collect();
            let stream = (!open.is_empty()).then(|| *choice.get(&open));
            let token = choice.index(rig.envoy.calls.len() + 1) as u32;
            let mut answer = |verdict| {
                let on_line = rig.envoy.sent.last().filter(|_| id % 2 == 0).map(|call| call.seq);
                let frame = Answer { seq: on_line.unwrap_or(0), verdicts: vec![(id, verdict)], directions: None }.encode();
                match on_line {
                    Some(_) => rig.worker.line_spoke(&mut rig.envoy, &frame),
                    None => rig.worker.answered(&mut rig.envoy, token, &frame),
                }
            };
            match (step, stream) {
                (0, _) => {
                    last += 1;
                    uploading.push(last);
                    rig.open(last);
                }
                (1 | 2, Some(stream)) if uploading.contains(&stream) => {
                    uploading.retain(|&other| step == 1 || other != stream);
                    rig.upload(stream, &vec![b' '; id as usize * 7000], step == 2);
                }
                (3, _) => answer(Verdict::Route(Route { edit: Some(Edit { start: 1, end: 7001, text: "x".into() }), ..route() })),
                (4, _) => answer(Verdict::Wait),
                (5, _) => answer(Verdict::Unknown),
                (6, _) => rig.worker.answered(&mut rig.envoy, token, b"upstream request timeout"),
                (7, Some(stream)) => rig.reply(stream, 408),
                (8, Some(stream)) => rig.finish(stream),
                (9, _) => rig.envoy.refuses_calls = id < 3,
                (10, _) => rig.break_line(),
                _ => rig.tick(),
            }
        }
        // The sidecar dies: every call fails, those still to be made too.
        rig.envoy.refuses_calls = true;
        rig.break_line();
        for token in 0..rig.envoy.calls.len() {
            rig.worker.answered(&mut rig.envoy, token as u32, b"");
        }
        rig.tick();
        for (stream, exchange) in &rig.envoy.requests {
            prop_assert!(!exchange.held || uploading.contains(stream), "request {stream} hangs");
        }
    }
}

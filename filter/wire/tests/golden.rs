//! A filter and a sidecar of two releases may meet, so a message that is encoded differently needs a new version. If a
//! hash here changes, raise [`VERSION`].

use std::time::Duration;

use usher_api::{
    Account, Head, Pace, Refusal, Work,
    pairing::Prefill,
    request::{Edit, ModelRule, Objective, Rules, Slo, Trusted, WhenLate},
    response::{Cause, End},
    stored::ResponseKey,
    tenants::{Grant, KeyHash, Tenants},
};
use usher_wire::*;
use xxhash_rust::xxh3::xxh3_64;

fn account() -> Account {
    let work = Work::Read { key: ResponseKey::of("id", Some("t")), may_be_uncounted: true };
    Account { tenant: Some("t".into()), work, prompt_tokens: 5, pace: Some(Pace::default()), ..Account::default() }
}

#[test]
fn calls_keep_their_bytes() {
    let end = End {
        status: 200,
        flags: 64,
        cause: Some(Cause::RequestTimeout),
        duration: Duration::from_micros(9),
        ..End::default()
    };
    let ended =
        Report { id: 7, endpoint: Some("a:1".into()), account: Some(account()), end: Some(end), ..Report::default() };
    let fallbacks = {
        use Unpicked::*;
        [TooLarge, BufferFull, SidecarFailed, SidecarBypassed, VersionMismatch].map(Phase::Unrouted)
    };
    let phases =
        [Phase::Receiving, Phase::Asking, Phase::Waiting, Phase::Routed, Phase::Refused].into_iter().chain(fallbacks);
    let reports: Vec<_> = phases.map(|phase| Report { phase, ..ended.clone() }).collect();
    let head = Head::read(
        [(":method", "POST"), (":path", "/p?model=m"), ("x-session-id", "s"), ("x-api-key", "k")]
            .map(|(name, value)| (name, value.as_bytes())),
    );
    let kinds = [
        CallKind::Report,
        CallKind::Ask(Ask { id: 7, head, body_bytes: 2, annotate: true, ..Ask::default() }),
        CallKind::Poll { received: vec![7, 8] },
        CallKind::Heartbeat(Heartbeat { generation: 6, siblings: 2 }),
    ];
    let frames = kinds
        .map(|kind| Call { vm: 300, seq: 5, settings_version: 9, reports: reports.clone(), kind }.encode(Vec::new()));
    assert_eq!((VERSION, xxh3_64(&frames.concat())), (6, 16_350_873_397_971_031_867));
}

#[test]
fn answers_keep_their_bytes() {
    let route = Route {
        destinations: "a:1".into(),
        edits: vec![Edit { start: 1, end: 2, text: "m".into() }],
        headers: vec![("h".into(), None)],
        prefill: Some(Prefill::default()),
        account: account(),
        annotations: Some(Annotations { pods: vec!["p".into()], wait_ms: 3, facts: vec![("a".into(), "b".into())] }),
        ..Route::default()
    };
    let verdicts =
        [Verdict::Route(route.into()), Verdict::Refuse(Refusal::new(429, "c", "m")), Verdict::Wait, Verdict::Unknown];
    let mut rules = Rules { models: vec![ModelRule::default()], ..Rules::default() };
    rules.classifier.trusted = vec![Trusted::Priority, Trusted::Objective, Trusted::Tenant, Trusted::Rewrite];
    let max_wait = Some(Duration::from_secs(1));
    let objective = Objective { priority: -1, slo: Some(Slo::default()), when_late: WhenLate::Overflow, max_wait };
    rules.classifier.objectives.insert("o".into(), objective);
    let grant = Grant { objective: Some("o".into()), models: Some(vec!["m".into()]) };
    let (keys, grants) = ([(KeyHash::of(b"k"), "t".into())].into(), [("t".into(), grant)].into());
    rules.classifier.tenants = Tenants { keys, grants, ..Tenants::default() }.into();
    let settings =
        Settings { rules, endpoints: vec!["a:1".into()], models: vec![("m".into(), vec![0])], ..Settings::default() };
    let frame =
        Answer { seq: 5, verdicts: (1..).zip(verdicts).collect(), barred: vec![(None, Refusal::invalid_key())] }
            .encode(Some(&EncodedSettings::new(&settings)));
    assert_eq!((VERSION, xxh3_64(&frame)), (6, 11_321_813_081_296_887_307));
    assert_eq!(Settings::decode(Answer::decode(&frame).unwrap().1).unwrap().1, settings);
}

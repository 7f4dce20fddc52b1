//! The bytes of every message in version 1. A filter and a sidecar of two releases may meet, so these never change: a
//! different message needs a new version.

use usher_wire::*;

fn hex(frame: &[u8]) -> String {
    frame.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn calls_keep_their_bytes() {
    let end = End {
        status: 200,
        flags: 0x40,
        complete: true,
        model_not_found: false,
        duration_us: 9,
        chunks: 3,
        reply_bytes: 70,
        usage: Usage { prompt_tokens: Some(5), cached_tokens: None, output_tokens: Some(2) },
    };
    let (endpoint, first_byte_us) = (Some("a:1".into()), Some(4));
    let ended = Report { id: 7, body_bytes: 2, phase: Phase::Routed, endpoint, first_byte_us, end: Some(end) };
    let fallbacks = {
        use Fallback::*;
        [TooLarge, BufferFull, SidecarFailed, SidecarBypassed, VersionMismatch].map(Phase::Unrouted)
    };
    let phases = [Phase::Receiving, Phase::Asking, Phase::Waiting, Phase::Refused].into_iter().chain(fallbacks);
    let headers = vec![("h".into(), "v".into())];
    let head = Head { method: "POST".into(), path: "/p".into(), request_id: "r".into(), headers };
    for (errand, reports, golden) in [
        (CallKind::Report, vec![ended], "ac020509010702030103613a31010401c8014001000903460105000102001e000000f501"),
        (
            CallKind::Ask(Ask { id: 7, head, body_bytes: 2, annotate: true }),
            vec![],
            "ac02050900010704504f5354022f7001720101680176020118000000f501",
        ),
        (CallKind::Poll { received: vec![7, 8] }, vec![], "ac020509000202070809000000f501"),
        (
            CallKind::Heartbeat(Heartbeat { generation: 6, siblings: 2 }),
            phases.map(|phase| Report { phase, ..Report::default() }).collect(),
            "ac02050909000000000000000001000000000002000000000005000000\
             0000040000000000000401000000000004020000000000040300000000000404000000\
             03060243000000f501",
        ),
    ] {
        let call = Call { vm: 300, seq: 5, directions: 9, reports, errand };
        assert_eq!(hex(&call.encode(Vec::new())), golden, "{call:?}");
    }
}

#[test]
fn answers_keep_their_bytes() {
    let route = Route {
        destinations: "a:1".into(),
        edit: Some(Edit { start: 1, end: 2, text: "m".into() }),
        read_usage: true,
        reply: Some("{}".into()),
        note: Some(Annotations { pods: vec!["p".into()], wait_ms: 3, predicted_cached_tokens: 4 }),
    };
    let refusal = Refusal { status: 429, retry_after_s: 1, code: "c".into(), message: "m".into() };
    let verdicts = (1..).zip([Verdict::Route(route), Verdict::Refuse(refusal), Verdict::Wait, Verdict::Unknown]);
    let settings =
        FilterSettings { version: 9, headers: vec!["h".into()], models: vec![("m".into(), vec!["a:1".into()])] };
    let answer = Answer { seq: 5, verdicts: verdicts.collect(), directions: None };

    let golden = "0504010003613a31010102016d0101027b7d0101017003040201ad03010163016d03020403\
                  010901016801016d0103613a3132000000f501";
    assert_eq!(hex(&answer.encode_with(Some(&EncodedSettings::new(&settings)))), golden);
    assert_eq!(hex(&Answer { directions: Some(settings), ..answer }.encode()), golden);
}

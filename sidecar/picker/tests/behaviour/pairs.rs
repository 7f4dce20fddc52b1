//! Prefillers and decoders.

use usher_picker::*;

use crate::rig::*;

impl Rig {
    /// The first so many pods only prefill.
    fn split(prefillers: usize, decoders: usize, handover: Handover, remote_prefill: RemotePrefill) -> Self {
        let config = Config { disaggregation: Some(Disaggregation { handover, remote_prefill }), ..Config::default() };
        let mut rig = Self::with(config, 0);
        rig.prefillers = prefillers;
        rig.set_pool(0..prefillers + decoders);
        rig
    }

    /// Returns the request's id and its prefiller.
    fn generate(&mut self, request: Request) -> (RequestId, Option<usize>) {
        let id = self.send(Request { generation: Generation::Single, ..request });
        (id, self.routes.get(&id).and_then(|pick| Some(number(pick.prefiller.as_ref()?.candidate.address))))
    }

    fn generate_unrelated(&mut self, bytes: u32) -> (RequestId, Option<usize>) {
        let request = self.unrelated(bytes);
        self.generate(request)
    }

    fn prefilled(&mut self, id: RequestId, status: u16, took_ms: u64) {
        let ending = if status == 200 { Ending::Served } else { Ending::Failed };
        let outcome = Outcome { ending, status: Some(status), duration: Some(ms(took_ms)), ..Outcome::default() };
        self.tell(Event::Prefilled { id, outcome });
    }

    fn with_streams(mut self, count: usize) -> Self {
        self.send_unrelated(count, 100);
        self.answer_all();
        self
    }
}

#[test]
fn a_conversation_keeps_its_prefiller_and_both_pods_are_booked_at_once() {
    let mut rig = Rig::split(3, 2, Handover::InTurn, RemotePrefill::Always);
    let (id, first) = rig.generate(chat(&[(1, 40_000)]));
    assert_eq!((rig.in_flight()[first.unwrap()], rig.in_flight()[rig.pod_of(id)], rig.pod_of(id) >= 3), (1, 1, true));
    rig.prefilled(id, 200, 300);
    assert_eq!(rig.in_flight()[..3], [0; 3]);
    rig.wait(SECOND);
    rig.end(id, Ending::Served);
    assert_eq!(rig.generate(chat(&[(1, 40_000), (2, 500)])).1, first);
}

#[test]
fn a_prefiller_is_used_only_when_it_saves_more_than_the_transfer_costs() {
    let mut idle = Rig::split(1, 1, Handover::InTurn, RemotePrefill::Auto);
    assert_eq!(idle.generate_unrelated(40_000).1, None);
    let mut busy = Rig::split(1, 1, Handover::InTurn, RemotePrefill::Auto).with_streams(8);
    assert_eq!([40, 40_000].map(|bytes| busy.generate_unrelated(bytes).1), [None, Some(0)]);
}

#[test]
fn a_slow_link_is_learnt_and_tried_again_later() {
    let mut rig = Rig::split(1, 1, Handover::InTurn, RemotePrefill::Auto).with_streams(8);
    let (id, _) = rig.generate_unrelated(40_000);
    rig.prefilled(id, 200, 300);
    rig.wait(20 * SECOND);
    rig.finish(id, Some(20 * SECOND), 21 * SECOND);
    let (id, prefiller) = rig.generate_unrelated(40_000);
    assert_eq!(prefiller, None);
    rig.end(id, Ending::Served);
    rig.wait(600 * SECOND);
    assert_eq!(rig.generate_unrelated(40_000).1, Some(0));
}

#[test]
fn a_failing_prefiller_is_ejected_and_its_decoders_are_not() {
    for handover in [Handover::InTurn, Handover::AtOnce, Handover::Delegated] {
        let mut rig = Rig::split(2, 2, handover, RemotePrefill::Always);
        for _ in 0..20 {
            let requests = [(); 4].map(|()| rig.generate_unrelated(4000));
            rig.wait(ms(10));
            for (id, prefiller) in requests {
                let status = if prefiller == Some(0) { 500 } else { 200 };
                if handover != Handover::Delegated {
                    rig.prefilled(id, status, 10);
                }
                if status == 200 || handover == Handover::InTurn {
                    rig.finish(id, Some(ms(60)), SECOND)
                } else {
                    rig.fail(id, 502)
                }
            }
        }
        assert_eq!((rig.ejected(), rig.picker.in_flight()), (vec![0], 0), "{handover:?}");
    }
}

#[test]
fn a_prefill_whose_end_nothing_reports_ends_by_the_clock() {
    let mut rig = Rig::split(1, 1, Handover::Delegated, RemotePrefill::Always);
    rig.show(0, page(0, 0, 0.0));
    let (id, _) = rig.generate(Request { streamed: false, ..chat(&[(1, 40_000)]) });
    rig.wait(120 * SECOND);
    assert_eq!((rig.in_flight(), rig.ejected()), (vec![0, 1], vec![]));
    rig.end(id, Ending::Served);
    assert_eq!(rig.picker.in_flight(), 0);
}

#[test]
fn a_model_with_only_prefillers_is_refused_and_not_sent_to_another_model() {
    let mut rig = Rig::split(1, 1, Handover::InTurn, RemotePrefill::Always);
    for (pod, name) in ["big", "small"].into_iter().enumerate() {
        rig.tell(Event::Models { address: address(pod), models: Some(vec![Model::named(name)]) });
    }
    let [big, small] =
        ["big", "small"].map(|name| rig.generate(Request { model: Some(name.into()), ..chat(&[(1, 100)]) }));
    assert_eq!(rig.refusals[&big.0].reason, RefusalReason::NoEndpoints);
    assert_eq!((rig.pod_of(small.0), small.1), (1, None));
}

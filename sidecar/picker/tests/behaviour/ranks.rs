//! Data-parallel engines behind one port.

use usher_picker::*;

use crate::rig::*;

impl Rig {
    fn with_ranks(ranks: &[usize]) -> Self {
        let mut rig = Self::new(ranks.len());
        ranks.iter().enumerate().for_each(|(pod, &ranks)| rig.show_ranks(pod, ranks));
        rig
    }

    fn show_ranks(&mut self, pod: usize, ranks: usize) {
        self.tell(Event::Scraped { address: address(pod), pages: vec![page(0, 0, 0.0); ranks] });
    }

    fn rank_of(&self, request: RequestId) -> Option<u16> {
        self.routes[&request].directions.rank
    }
}

#[test]
fn each_rank_takes_a_share_and_keeps_its_conversations() {
    let mut rig = Rig::with_ranks(&[3, 1]);
    let firsts: Vec<_> = (0..4).map(|text| rig.send(chat(&[(text, 16_000)]))).collect();
    assert_eq!(rig.in_flight(), [3, 1]);
    firsts.iter().for_each(|&id| rig.end(id, Ending::Served));
    for (&first, text) in firsts.iter().zip(0..) {
        let next = rig.send(chat(&[(text, 16_000), (9, 100)]));
        assert_eq!((rig.pod_of(next), rig.rank_of(next)), (rig.pod_of(first), rig.rank_of(first)));
        assert_eq!(rig.rank_of(next).is_some(), rig.pod_of(next) == 0, "a server with one engine needs no pin");
    }
}

#[test]
fn a_retry_goes_only_to_pods_that_have_the_rank() {
    let (mut rig, ranks) = (Rig::with_ranks(&[4, 2, 1]), [4, 2, 1]);
    for id in rig.send_unrelated(21, 1000) {
        let (rank, pods) =
            (rig.rank_of(id).unwrap_or(0), rig.routes[&id].candidates.iter().map(|it| number(it.address)));
        let mut pods: Vec<_> = pods.collect();
        pods.sort_unstable();
        assert_eq!(pods, Vec::from_iter((0..3).filter(|&pod| ranks[pod] > rank)));
    }
}

#[test]
fn a_client_keeps_the_rank_that_it_chose_even_if_no_pod_has_it() {
    let mut rig = Rig::with_ranks(&[1, 4]);
    for rank in [3, 3, 3, 9] {
        let request = Request { rank: Some(rank), ..rig.unrelated(100) };
        let id = rig.send(request);
        assert_eq!((rig.rank_of(id), rig.pod_of(id) == 1 || rank == 9), (None, true));
    }
    assert_eq!(rig.views()[1].ranks[3].in_flight, 3);
}

#[test]
fn the_ranks_of_a_pod_are_ejected_together() {
    let mut rig = Rig::with_ranks(&[2, 2, 2]);
    for _ in 0..60 {
        let id = rig.send_unrelated(1, 1000)[0];
        rig.wait(ms(10));
        if rig.pod_of(id) == 1 {
            rig.fail(id, 500)
        } else {
            rig.end(id, Ending::Served)
        }
        let id = only_on(1, rig.unrelated(1000));
        let id = rig.send(id);
        rig.fail(id, 500);
    }
    assert_eq!((rig.ejected(), rig.eligible(&Request::default())), (vec![1], vec![0, 2]));
}

#[test]
fn counts_return_to_zero_when_a_server_comes_back_with_fewer_ranks() {
    let mut rig = Rig::with_ranks(&[4]);
    let before = rig.send_unrelated(8, 1000);
    rig.show_ranks(0, 2);
    let after = rig.send_unrelated(4, 1000);
    assert!(after.iter().all(|&id| rig.rank_of(id).is_some_and(|rank| rank < 2)));
    before.iter().chain(&after).for_each(|&id| rig.end(id, Ending::Served));
    assert_eq!((rig.in_flight(), rig.picker.in_flight()), (vec![0], 0));
}

#[test]
fn ranks_that_the_server_has_lost_are_left_out_for_a_while() {
    let mut rig = Rig::with_ranks(&[4]);
    let ranks_of_next = |rig: &mut Rig, exist: u16| {
        let sent = rig.send_unrelated(8, 100);
        let ranks = std::collections::BTreeSet::from_iter(sent.iter().filter_map(|&id| rig.rank_of(id)));
        for id in sent {
            let lacks_rank = rig.rank_of(id) >= Some(exist);
            let ending = if lacks_rank { Ending::Rejected } else { Ending::Served };
            rig.tell(Event::End { id, outcome: Outcome { lacks_rank, ..ending.into() } });
        }
        ranks.len()
    };
    assert_eq!([2, 2, 4].map(|exist| ranks_of_next(&mut rig, exist)), [4, 2, 2]);
    rig.now += 61 * SECOND;
    assert_eq!(ranks_of_next(&mut rig, 4), 4);
}

#[test]
fn a_server_whose_page_starts_past_zero_is_numbered_as_it_turns_out_to_want() {
    for wanted in [0..2, 4..6] {
        let mut rig = Rig::new(1);
        let pages = [4, 5].map(|rank| Metrics { rank, ..page(0, 0, 0.0) }).into();
        rig.tell(Event::Scraped { address: address(0), pages });
        // The third round has a client's own mistakes.
        let failures = [false, false, true, false].map(|is_bad| {
            rig.now += ms(1);
            let sent = rig.send_unrelated(4, 100);
            rig.now += ms(1);
            let fails = |id: &&RequestId| is_bad || !wanted.contains(&rig.routes[id].directions.rank_number().unwrap());
            let (failed, served): (Vec<_>, Vec<_>) = sent.iter().partition(fails);
            failed.iter().for_each(|&id| rig.fail(id, 400));
            served.into_iter().for_each(|id| rig.end(id, Ending::Served));
            failed.len()
        });
        assert_eq!(failures, [if wanted.start == 0 { 0 } else { 4 }, 0, 4, 0]);
    }
}

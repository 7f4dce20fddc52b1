use proptest::prelude::*;
use usher_picker::{Config, Ending, Endpoint, Picker, Usage};

use super::*;

/// A replica that listens, with a real picker and two pods.
struct Listener {
    peers: Peers,
    picker: Picker,
    now: Instant,
}

impl Listener {
    fn new() -> Self {
        let mut listener =
            Self { peers: Peers::default(), picker: Picker::new(Config::default()), now: Instant::now() };
        let pods = [0, 1].map(|pod| Endpoint { incarnation: 7, ..Endpoint::new("pod", address(pod)) });
        listener.tell(vec![Event::Endpoints(pods.into())]);
        listener
    }

    fn tell(&mut self, events: Vec<Event>) {
        events.into_iter().for_each(|event| self.picker.handle(event, self.now).for_each(drop));
    }

    fn hear(&mut self, age: Age<'_>, changes: Vec<Change>, in_flight: Option<Vec<Load>>) {
        let events = self.peers.receive(Batch { replica: 1, changes, in_flight, ..Batch::default() }, age, self.now);
        self.tell(events);
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        let events = self.peers.sweep(self.now);
        self.tell(events);
    }

    fn in_flight(&self) -> Vec<u32> {
        self.picker.snapshot(self.now).endpoints.iter().map(|pod| pod.in_flight).collect()
    }

    fn cached(&self) -> Vec<bool> {
        self.picker.snapshot(self.now).endpoints.iter().map(|pod| pod.indexed_tokens > 0).collect()
    }
}

fn address(pod: u16) -> SocketAddr {
    ([10, 0, 0, 1], 8000 + pod).into()
}

fn load(id: u64, pod: u16) -> Load {
    Load { id, address: address(pod), body_bytes: 5000, answered: false }
}

fn assigned(id: u64, pod: u16) -> Change {
    Change::Assigned { load: load(id, pod), prompt: Prompt::chain(id, [(0, 4096)]).into(), incarnation: Some(7) }
}

fn ended(id: u64, ending: Ending) -> Change {
    Change::Ended { id, ending, usage: Usage::default() }
}

#[test]
fn a_request_is_load_while_it_is_open_and_a_prefix_if_it_was_served() {
    let mut listener = Listener::new();
    listener.hear(Age::Fresh, vec![assigned(1, 1), assigned(2, 1), assigned(1, 0)], None);
    assert_eq!(listener.in_flight(), [1, 1]);
    listener.hear(Age::Fresh, vec![ended(1, Ending::Served), ended(2, Ending::Rejected)], None);
    assert_eq!((listener.in_flight(), listener.cached()), (vec![0, 0], vec![true, false]));
}

#[test]
fn a_heartbeat_makes_up_for_lost_batches() {
    let mut listener = Listener::new();
    listener.hear(Age::Fresh, vec![assigned(1, 0), assigned(2, 0)], None);
    listener.hear(Age::Fresh, vec![], Some(vec![load(2, 1), load(3, 1)]));
    assert_eq!(listener.in_flight(), [0, 2]);
}

#[test]
fn the_past_is_cache_and_becomes_load_only_if_it_is_still_open() {
    let (mut listener, servers) = (Listener::new(), Incarnations::default());
    let history = vec![assigned(1, 0), ended(1, Ending::Served), assigned(2, 1), assigned(3, 1)];
    listener.hear(Age::Past(&servers), history, Some(vec![load(2, 1), load(3, 1)]));
    assert_eq!((listener.in_flight(), listener.cached()), (vec![0, 0], vec![true, false]));
    listener.hear(Age::Fresh, vec![], Some(vec![load(3, 1)]));
    assert_eq!((listener.in_flight(), listener.cached()), (vec![0, 1], vec![true, true]));
}

#[test]
fn the_past_of_a_server_that_has_restarted_is_not_cache() {
    let (mut listener, servers) = (Listener::new(), [(address(0), 8), (address(1), 7)].into_iter().collect());
    let history = vec![assigned(1, 0), assigned(2, 1), ended(1, Ending::Served), ended(2, Ending::Served)];
    listener.hear(Age::Past(&servers), history, None);
    assert_eq!(listener.cached(), [false, true]);
}

#[test]
fn load_lasts_for_as_long_as_its_replica_speaks() {
    let mut listener = Listener::new();
    for _ in 0..1200 {
        listener.hear(Age::Fresh, vec![], Some(vec![load(1, 0)]));
        listener.wait(HEARTBEAT_PERIOD);
        assert_eq!(listener.in_flight(), [1, 0]);
    }
    listener.wait(SILENCE);
    assert_eq!(listener.in_flight(), [0, 0]);
}

#[test]
fn a_replica_cannot_fill_the_memory() {
    let (mut peers, prompt) = (Peers::default(), Arc::new(Prompt::chain(0, (0..60_000).map(|piece| (piece, 1)))));
    let changes = (0..1000).map(|id| Change::Assigned { load: load(id, 0), prompt: prompt.clone(), incarnation: None });
    let events =
        peers.receive(Batch { replica: 1, changes: changes.collect(), ..Batch::default() }, Age::Fresh, Instant::now());
    assert_eq!(events.len(), MAX_WEIGHT / batch::weight(&prompt));
}

/// Any change that passes [`Batch::decode`]. Its hashes need not be a chain: they repeat, with other ends.
fn any_note() -> impl Strategy<Value = Change> {
    let blocks = prop::collection::vec((0..5u64, prop_oneof![1..9u32, Just(u32::MAX / 6)]), 0..6);
    let assigned = (0..6u64, 0..3u16, blocks, any::<u64>()).prop_map(|(id, pod, blocks, body_bytes)| {
        let blocks = blocks.into_iter().scan(0, |end, (hash, bytes)| {
            *end += bytes;
            Some(usher_picker::Block { hash, end: *end })
        });
        let prompt = Prompt::from_blocks(blocks.collect()).map(Arc::new).unwrap();
        Change::Assigned { load: Load { body_bytes, ..load(id, pod) }, prompt, incarnation: None }
    });
    let ended = (0..6u64, any::<bool>(), any::<[Option<u32>; 3]>()).prop_map(|(id, served, [a, b, c])| Change::Ended {
        id,
        ending: if served { Ending::Served } else { Ending::Failed },
        usage: Usage { prompt_tokens: a, cached_tokens: b, output_tokens: c },
    });
    prop_oneof![assigned, ended, (0..6u64).prop_map(|id| Change::FirstByte { id })]
}

proptest! {
    #[test]
    fn whatever_a_replica_said_nothing_is_counted_once_it_is_gone(
        changes in prop::collection::vec((any_note(), any::<bool>()), 0..60),
    ) {
        let (mut listener, servers) = (Listener::new(), Incarnations::default());
        for (change, fresh) in changes {
            listener.hear(if fresh { Age::Fresh } else { Age::Past(&servers) }, vec![change], None);
        }
        listener.wait(SILENCE);
        prop_assert_eq!((listener.picker.in_flight(), listener.peers.weight), (0, 0));
        prop_assert!(listener.picker.snapshot(listener.now).endpoints.iter().all(|pod| pod.ejected.is_none()));
    }
}

#[test]
fn notes_reach_the_picker_with_the_events_of_their_request() {
    let notes =
        [Note::Rank(4), Note::Conversation { name: Some(3), priority: 2 }, Note::CalledTool].map(|note| (7, note));
    let extras = batch::Extras { notes: notes.into(), stored: Vec::new(), paces: vec![(7, Duration::from_millis(9))] };
    let batch = Batch { replica: 1, changes: vec![assigned(7, 0), ended(7, Ending::Served)], in_flight: None, extras };
    let events = Peers::default().receive(batch, Age::Fresh, Instant::now());
    let [Event::Adopt { request, .. }, Event::End { outcome, .. }] = &events[..] else { panic!("{events:?}") };
    assert_eq!(
        (request.rank, request.conversation, request.priority, outcome.called_tool),
        (Some(4), Some(3), 2, true)
    );
    assert_eq!(request.slo.map(|slo| slo.tpot), Some(Duration::from_millis(9)));
}

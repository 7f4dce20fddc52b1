//! A subscriber against a publisher that loses batches, repeats them and restarts.

use std::time::Duration;

use tokio::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
};
use usher_harness::{publisher::Publisher, wait::PATIENCE};
use usher_picker::cache::{CacheEvent, News, Tagging, Tier};

use super::subscriber::{Source, Subscriber};
use crate::{base::zeromq::Socket, sources::scrape::settings::Feed};

const FOLLOWING: News = News::Following(Tagging::Header);

fn events(mark: u64) -> Vec<CacheEvent> {
    vec![CacheEvent::Removed { hashes: vec![mark], tier: Tier::Gpu, group: 0 }]
}

fn told(mark: u64) -> News {
    News::Events(events(mark))
}

struct Scene {
    publisher: Publisher,
    news: mpsc::UnboundedReceiver<News>,
    _subscriber: JoinSet<()>,
}

impl Scene {
    /// The subscriber comes after the batches 0 and 1, and has been told those that can be replayed.
    async fn new(replays: bool) -> Self {
        let (publisher, (sender, news), mut task) =
            (Publisher::bind().await, mpsc::unbounded_channel(), JoinSet::new());
        let (ip, port, replay_port) =
            (publisher.live.ip(), publisher.live.port(), replays.then(|| publisher.replays.port()));
        let source = Source { ip, feed: Feed { port, replay_port }, tagging: Tagging::Header, clears_all_tiers: false };
        task.spawn(async move {
            let (mut subscriber, tell) = (Subscriber::default(), |news| drop(sender.send(news)));
            while subscriber.follow(source, &tell).await.is_err() {}
        });
        let mut scene = Self { publisher, news, _subscriber: task };
        scene.keep(0..2, 0);
        scene.publisher.await_subscriber().await;
        // The picker may have a mirror from an earlier subscriber.
        scene.hears(&[News::Gap]).await;
        scene.hears(&[told(0), told(1), FOLLOWING][if replays { 0 } else { 2 }..]).await;
        scene
    }

    /// Batches of another `life` of the engine have other contents.
    fn keep(&self, numbers: std::ops::Range<u64>, life: u64) {
        *self.publisher.kept.lock() =
            numbers.map(|number| (number, usher_kv_events::encode(&events(life + number), 0))).collect();
    }

    async fn publish(&mut self, numbers: &[u64]) {
        for &number in numbers {
            self.publisher.publish(number, &usher_kv_events::encode(&events(number), 0)).await;
        }
    }

    async fn hears(&mut self, expected: &[News]) {
        for news in expected {
            assert_eq!(tokio::time::timeout(*PATIENCE, self.news.recv()).await.unwrap().as_ref(), Some(news));
        }
    }
}

#[tokio::test]
async fn a_gap_is_replayed_and_no_batch_is_told_twice() {
    let mut scene = Scene::new(true).await;
    scene.keep(0..6, 0);
    scene.publish(&[1, 4, 5, 6]).await;
    scene.hears(&[2, 3, 4, 5, 6].map(told)).await;
}

#[tokio::test]
async fn a_gap_is_told_if_there_is_no_replay_or_it_starts_too_late() {
    for replays in [false, true] {
        let mut scene = Scene::new(replays).await;
        scene.keep(8..10, 0);
        scene.publish(&[2, 8, 9]).await;
        scene.hears(&[told(2), News::Gap, told(8), told(9)]).await;
    }
}

#[tokio::test]
async fn a_replay_that_drops_its_end_or_its_middle_is_asked_for_again() {
    for dropped in [3..usize::MAX, 3..5] {
        let mut scene = Scene::new(true).await;
        scene.keep(0..9, 0);
        *scene.publisher.dropped.lock() = dropped;
        scene.publish(&[9]).await;
        scene.hears(&Vec::from_iter((2..10).map(told))).await;
    }
}

#[tokio::test]
async fn a_batch_that_cannot_be_read_is_a_gap() {
    let mut scene = Scene::new(true).await;
    scene.publisher.publish(2, b"\xc1").await;
    scene.publish(&[3]).await;
    scene.hears(&[News::Gap, told(3)]).await;
}

#[tokio::test]
async fn a_restart_is_told_from_a_lost_connection_even_once_it_has_passed_the_old_number() {
    let cases = [
        (0..3, 0, vec![told(2)]),
        (0..1, 100, vec![News::Restarted, told(100)]),
        (0..3, 100, vec![News::Restarted, told(100), told(101), told(102)]),
    ];
    for (numbers, life, news) in cases {
        let mut scene = Scene::new(true).await;
        scene.keep(numbers, life);
        scene.publisher.await_subscriber().await;
        scene.hears(&[news, vec![FOLLOWING]].concat()).await;
    }
}

#[tokio::test]
async fn real_vllm_s_replay_that_starts_late_and_its_restart_are_told() {
    let lines = include_str!("../../../../kv-events/tests/captured/numbered.jsonl").lines();
    let batches = Vec::from_iter(lines.map(|line| {
        let (number, hex): (u64, String) = serde_json::from_str(line).unwrap();
        (number, Vec::from_iter((0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())))
    }));
    let mut scene = Scene::new(true).await;
    for (kept, first) in [(&batches[..2], News::Gap), (&batches[2..], News::Restarted)] {
        *scene.publisher.kept.lock() = kept.iter().cloned().collect();
        scene.publisher.await_subscriber().await;
        let events = kept.iter().map(|(_, batch)| News::Events(usher_kv_events::decode(batch, false).unwrap()));
        scene.hears(&Vec::from_iter([first].into_iter().chain(events).chain([FOLLOWING]))).await;
    }
}

#[tokio::test]
async fn without_a_replay_a_new_connection_is_a_gap_and_numbers_may_start_again() {
    let mut scene = Scene::new(false).await;
    scene.publish(&[2]).await;
    scene.hears(&[told(2)]).await;
    scene.publisher.await_subscriber().await;
    scene.publish(&[0]).await;
    scene.hears(&[News::Gap, FOLLOWING, told(0)]).await;
}

#[tokio::test]
async fn a_port_that_stays_silent_is_given_up() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let stream = TcpStream::connect(silent.local_addr().unwrap()).await.unwrap();
    tokio::time::pause();
    let opened = tokio::time::timeout(Duration::from_secs(60), Socket::open(stream, "SUB")).await.unwrap();
    assert_eq!(opened.unwrap_err().to_string(), "the port does not answer");
}

use std::ops::Range;

use tokio::sync::mpsc;

use super::*;

fn member(pod: u16, port: u16, excluded: Option<&str>) -> Member {
    let address = Some(([10, 0, 0, pod as u8], port).into());
    Member { name: format!("llm/p{pod}").into(), address, excluded: excluded.map(Into::into), ..Member::default() }
}

fn ready(pods: Range<u16>) -> Listing {
    Listing { members: Some(pods.map(|pod| member(pod, 80, None)).collect()), problem: None }
}

/// A source to write to, and the changes that are told.
fn reporter() -> (watch::Sender<Listing>, mpsc::UnboundedReceiver<Change>) {
    let (source, listing) = watch::channel(Listing::default());
    let (sender, told) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut reporter = Reporter::new(listing, Unit::Pods);
        while let Some(change) = reporter.next().await {
            sender.send(change).unwrap();
        }
    });
    (source, told)
}

#[test]
fn a_change_names_the_pods_and_counts_each_once() {
    let old = Membership::of(&[member(0, 80, None), member(1, 80, None), member(2, 80, Some("no IP"))], Unit::Pods);
    let new = [
        member(1, 80, Some("leaving")),
        member(2, 80, Some("not ready")),
        member(3, 80, Some("off")),
        member(3, 81, None),
    ];
    let change = old.change_to(&Membership::of(&new, Unit::Pods)).unwrap();
    assert_eq!(change.to_string(), "Ready pods went from 2 to 1; added llm/p3; removed llm/p0, llm/p1");
    assert_eq!(change.excluded.unwrap(), "llm/p1 (leaving)");
}

#[tokio::test(start_paused = true)]
async fn ten_steady_minutes_tell_nothing() {
    let (source, mut told) = reporter();
    source.send_replace(ready(0..100));
    assert!(told.recv().await.unwrap().added.unwrap().ends_with(" and 90 more"));
    for _ in 0..600 {
        source.send_replace(ready(0..100));
        sleep(seconds(1)).await;
    }
    assert!(told.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_ten_minute_rollout_of_100_pods_takes_a_few_lines_that_add_up() {
    let (source, mut told) = reporter();
    source.send_replace(ready(0..100));
    let mut count = told.recv().await.unwrap().to;
    sleep(seconds(3600)).await;
    for pod in 1..=100 {
        for listing in [ready(pod..pod + 99), ready(pod..pod + 100)] {
            source.send_replace(listing);
            sleep(seconds(3)).await;
        }
    }
    sleep(seconds(3600)).await;
    assert!((2..=7).contains(&told.len()), "{} lines", told.len());
    while let Ok(change) = told.try_recv() {
        assert_eq!(std::mem::replace(&mut count, change.to), change.from);
    }
    assert_eq!(count, 100);

    // The spell is over, so the next change is prompt again.
    let start = Instant::now();
    source.send_replace(ready(100..199));
    told.recv().await.unwrap();
    assert_eq!(start.elapsed(), GATHER);
}

#[tokio::test(start_paused = true)]
async fn losing_the_last_pod_is_not_held_back() {
    let (source, mut told) = reporter();
    for size in 1..10 {
        source.send_replace(ready(0..size));
        told.recv().await.unwrap();
    }
    let start = Instant::now();
    source.send_replace(ready(0..0));
    assert_eq!(told.recv().await.unwrap().to, 0);
    assert_eq!(start.elapsed(), URGENT_GAP + GATHER);
}

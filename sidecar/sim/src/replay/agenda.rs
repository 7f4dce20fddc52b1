//! Virtual time.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

/// What is to happen, by time and then in the order that it was planned.
pub struct Agenda<T> {
    now: Duration,
    planned: u64,
    /// Nanoseconds, order of planning, and place in `items`.
    queue: BinaryHeap<Reverse<(u64, u64, usize)>>,
    items: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Agenda<T> {
    pub fn new() -> Self {
        Self { now: Duration::ZERO, planned: 0, queue: BinaryHeap::new(), items: vec![], vacant: vec![] }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn plan(&mut self, after: Duration, item: T) {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.items.push(None);
            self.items.len() - 1
        });
        self.items[place] = Some(item);
        self.planned += 1;
        self.queue.push(Reverse(((self.now + after).as_nanos() as u64, self.planned, place)));
    }

    /// Moves the clock to the next item, and gives it.
    pub fn advance(&mut self) -> Option<T> {
        let Reverse((nanos, _, place)) = self.queue.pop()?;
        self.now = Duration::from_nanos(nanos);
        self.vacant.push(place);
        self.items[place].take()
    }
}

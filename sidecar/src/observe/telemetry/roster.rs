//! Decides which of the names that clients send get series of their own.
//!
//! A model that a pod lists gets a seat at once. Any other name must first be served, and competes for a few guest seats.
//! While guests are being turned away, the least used ones leave, at a pace that bounds the churn in Prometheus too.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};

/// The label value of everything without a seat.
const OTHER: &str = "other";
const LONGEST_NAME: usize = 256;
const SEATS: usize = 500;
pub const GUEST_SEATS: usize = 100;
const TERM: Duration = Duration::from_secs(60);
const LEAVERS_PER_TERM: usize = 10;

/// The labels that come from a client.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key {
    /// After any rewrite.
    pub model: Option<Arc<str>>,
    /// Set if it was rewritten.
    pub alias: Option<Arc<str>>,
    pub priority: i32,
}

impl Key {
    pub fn other() -> Self {
        Self { model: Some(OTHER.into()), ..Self::default() }
    }

    pub fn model(&self) -> &str {
        self.model.as_deref().unwrap_or_default()
    }

    pub fn is_short(&self) -> bool {
        self.names().all(|name| name.len() <= LONGEST_NAME)
    }

    pub fn is_printable(&self) -> bool {
        !self.names().any(|name| name.contains(char::is_control))
    }

    fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.model.iter().chain(&self.alias)
    }

    fn is_listed(&self, listed: &HashSet<Arc<str>>) -> bool {
        self.alias.is_none() && self.priority == 0 && self.model.as_ref().is_none_or(|model| listed.contains(model))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Roster<T> {
    seats: HashMap<Key, Seat<T>>,
    other: T,
    listed: Arc<HashSet<Arc<str>>>,
    guests: usize,
    turned_away: bool,
    term_began: Option<Instant>,
}

#[derive(Clone, Debug, Default)]
struct Seat<T> {
    figures: Box<T>,
    uses_this_term: u64,
}

impl<T: Default> Roster<T> {
    /// Counts a request into the figures of its key, or those of `other`.
    pub fn count(&mut self, key: Key, served: bool, count: impl FnOnce(&mut T)) {
        if !key.is_short() {
            return count(&mut self.other);
        }
        let seat = match self.seats.get_mut(&key) {
            Some(seat) => seat,
            None => {
                if !self.admit(&key, served) {
                    return count(&mut self.other);
                }
                self.seats.entry(key).or_default()
            }
        };
        seat.uses_this_term += 1;
        count(&mut seat.figures);
    }

    pub fn has_seat(&self, key: &Key) -> bool {
        self.seats.contains_key(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.seats.iter().map(|(key, seat)| (key.clone(), &*seat.figures)).chain([(Key::other(), &self.other)])
    }

    /// Takes the models that pods now list, and frees seats if it is time to.
    pub fn review(&mut self, listed: &Arc<HashSet<Arc<str>>>, now: Instant) {
        self.listed = listed.clone();
        if now >= *self.term_began.get_or_insert(now) + TERM {
            self.term_began = Some(now);
            if std::mem::take(&mut self.turned_away) {
                self.dismiss_least_used();
            }
            self.seats.values_mut().for_each(|seat| seat.uses_this_term = 0);
        }
        self.guests = self.seats.keys().filter(|key| !key.is_listed(listed)).count();
    }

    fn admit(&mut self, key: &Key, served: bool) -> bool {
        let is_guest = !key.is_listed(&self.listed);
        if (is_guest && !served) || !key.is_printable() {
            return false;
        }
        let has_room = self.seats.len() < SEATS && !(is_guest && self.guests >= GUEST_SEATS);
        self.turned_away |= !has_room;
        self.guests += usize::from(has_room && is_guest);
        has_room
    }

    fn dismiss_least_used(&mut self) {
        let guests = self.seats.iter().filter(|(key, _)| !key.is_listed(&self.listed));
        let mut guests: Vec<_> = guests.map(|(key, seat)| (seat.uses_this_term, key.clone())).collect();
        guests.sort_unstable_by_key(|(uses, _)| *uses);
        // Models that have left the pool's lists are guests too, so there may be more of them than seats.
        let leavers = guests.len().saturating_sub(GUEST_SEATS) + LEAVERS_PER_TERM;
        for (_, key) in guests.iter().take(leavers) {
            self.seats.remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(model: &str) -> Key {
        Key { model: Some(model.into()), ..Key::default() }
    }

    fn send(roster: &mut Roster<u64>, model: &str, served: bool) {
        roster.count(key(model), served, |count| *count += 1);
    }

    #[test]
    fn a_hundred_thousand_names_level_off_and_leave_room_for_a_listed_model() {
        let mut roster = Roster::default();
        roster.review(&Arc::new(["real".into()].into_iter().collect()), Instant::now());
        (0..100_000).for_each(|n| send(&mut roster, &format!("junk-{n}"), true));
        send(&mut roster, "real", false);
        assert!(roster.has_seat(&key("real")));
        assert_eq!(roster.seats.len(), GUEST_SEATS + 1);
        assert_eq!(roster.iter().map(|(_, count)| count).sum::<u64>(), 100_001);
    }

    #[test]
    fn a_name_that_is_not_served_or_not_fit_for_a_label_gets_no_seat() {
        let mut roster = Roster::default();
        send(&mut roster, "typo", false);
        send(&mut roster, "\u{1b}[2J", true);
        send(&mut roster, &"x".repeat(LONGEST_NAME + 1), true);
        assert_eq!(roster.iter().collect::<Vec<_>>(), [(Key::other(), &3)]);
    }

    #[test]
    fn an_unlisted_model_in_use_wins_a_seat_from_names_that_keep_coming_back() {
        let (mut roster, start) = (Roster::default(), Instant::now());
        for term in 0..4 {
            roster.review(&Arc::default(), start + TERM * term);
            for n in 0..200 {
                send(&mut roster, &format!("junk-{n}"), true);
                if term > 0 {
                    send(&mut roster, "real", true);
                }
            }
            assert_eq!((roster.has_seat(&key("real")), roster.seats.len()), (term > 0, GUEST_SEATS));
        }
        assert_eq!(*roster.seats[&key("real")].figures, 600);
    }

    #[test]
    fn guests_make_way_when_listed_models_need_all_the_seats() {
        let (mut roster, start) = (Roster::default(), Instant::now());
        let listed: Arc<HashSet<Arc<str>>> = Arc::new((0..SEATS).map(|n| n.to_string().into()).collect());
        send(&mut roster, "junk", true);
        for term in 0..2 {
            roster.review(&listed, start + TERM * term);
            listed.iter().for_each(|model| send(&mut roster, model, true));
        }
        assert!(listed.iter().all(|model| roster.has_seat(&key(model))));
    }

    #[test]
    fn nobody_loses_a_seat_that_nobody_wants() {
        let (mut roster, start) = (Roster::default(), Instant::now());
        (0..GUEST_SEATS).for_each(|n| send(&mut roster, &n.to_string(), true));
        (0..4).for_each(|term| roster.review(&Arc::default(), start + TERM * term));
        assert_eq!(roster.seats.len(), GUEST_SEATS);
    }
}

//! Decides which of the names that clients send get series of their own.
//!
//! A model that a pod lists gets a series at once. Any other name must first be served, and competes for a few series.
//! While unlisted names are being turned away, the least used ones leave, at a pace that bounds the churn in Prometheus
//! too.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};

/// The label value of everything without a series.
pub const OTHER: &str = "other";
const LONGEST_NAME: usize = 256;
const MAX_SERIES: usize = 500;
pub const MAX_UNLISTED: usize = 100;
const REVIEW_PERIOD: Duration = Duration::from_secs(60);
const EVICTIONS_PER_PERIOD: usize = 10;

/// The labels that come from a client.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key {
    /// The model's name after any rewrite.
    pub model: Option<Arc<str>>,
    /// The name that the client sent, if the model was rewritten.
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
pub struct CardinalityLimiter<T> {
    series: HashMap<Key, Series<T>>,
    other: T,
    listed: Arc<HashSet<Arc<str>>>,
    unlisted: usize,
    turned_away: bool,
    period_began: Option<Instant>,
}

#[derive(Clone, Debug, Default)]
struct Series<T> {
    /// Shared, so that a copy of all series is quick to take.
    figures: Arc<T>,
    recent_uses: u64,
}

impl<T: Clone + Default> CardinalityLimiter<T> {
    /// Counts a request into the figures of its key, or those of `other`.
    pub fn count(&mut self, key: Key, served: bool, count: impl FnOnce(&mut T)) {
        if !key.is_short() {
            return count(&mut self.other);
        }
        let series = match self.series.get_mut(&key) {
            Some(series) => series,
            None => {
                if !self.admit(&key, served) {
                    return count(&mut self.other);
                }
                self.series.entry(key).or_default()
            }
        };
        series.recent_uses += 1;
        count(Arc::make_mut(&mut series.figures));
    }

    pub fn has_series(&self, key: &Key) -> bool {
        self.series.contains_key(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.series.iter().map(|(key, series)| (key.clone(), &*series.figures)).chain([(Key::other(), &self.other)])
    }

    /// Takes the models that pods now list, and frees series if it is time to.
    pub fn review(&mut self, listed: &Arc<HashSet<Arc<str>>>, now: Instant) {
        self.listed = listed.clone();
        if now >= *self.period_began.get_or_insert(now) + REVIEW_PERIOD {
            self.period_began = Some(now);
            if std::mem::take(&mut self.turned_away) {
                self.evict_least_used();
            }
            self.series.values_mut().for_each(|series| series.recent_uses = 0);
        }
        self.unlisted = self.series.keys().filter(|key| !key.is_listed(listed)).count();
    }

    fn admit(&mut self, key: &Key, served: bool) -> bool {
        let is_unlisted = !key.is_listed(&self.listed);
        if (is_unlisted && !served) || !key.is_printable() {
            return false;
        }
        let has_room = self.series.len() < MAX_SERIES && !(is_unlisted && self.unlisted >= MAX_UNLISTED);
        self.turned_away |= !has_room;
        self.unlisted += usize::from(has_room && is_unlisted);
        has_room
    }

    fn evict_least_used(&mut self) {
        let unlisted = self.series.iter().filter(|(key, _)| !key.is_listed(&self.listed));
        let mut unlisted: Vec<_> = unlisted.map(|(key, series)| (series.recent_uses, key.clone())).collect();
        unlisted.sort_unstable_by_key(|(uses, _)| *uses);
        // Models that have left the pool's lists are unlisted too, so there may be more of them than series.
        let evictions = unlisted.len().saturating_sub(MAX_UNLISTED) + EVICTIONS_PER_PERIOD;
        for (_, key) in unlisted.iter().take(evictions) {
            self.series.remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(model: &str) -> Key {
        Key { model: Some(model.into()), ..Key::default() }
    }

    fn send(limiter: &mut CardinalityLimiter<u64>, model: &str, served: bool) {
        limiter.count(key(model), served, |count| *count += 1);
    }

    #[test]
    fn a_hundred_thousand_names_level_off_and_leave_room_for_a_listed_model() {
        let mut limiter = CardinalityLimiter::default();
        limiter.review(&Arc::new(["real".into()].into_iter().collect()), Instant::now());
        (0..100_000).for_each(|n| send(&mut limiter, &format!("junk-{n}"), true));
        send(&mut limiter, "real", false);
        assert!(limiter.has_series(&key("real")));
        assert_eq!(limiter.series.len(), MAX_UNLISTED + 1);
        assert_eq!(limiter.iter().map(|(_, count)| count).sum::<u64>(), 100_001);
    }

    #[test]
    fn a_name_that_is_not_served_or_not_fit_for_a_label_gets_no_series() {
        let mut limiter = CardinalityLimiter::default();
        send(&mut limiter, "typo", false);
        send(&mut limiter, "\u{1b}[2J", true);
        send(&mut limiter, &"x".repeat(LONGEST_NAME + 1), true);
        assert_eq!(limiter.iter().collect::<Vec<_>>(), [(Key::other(), &3)]);
    }

    #[test]
    fn an_unlisted_model_in_use_wins_a_series_from_names_that_keep_coming_back() {
        let (mut limiter, start) = (CardinalityLimiter::default(), Instant::now());
        for term in 0..4 {
            limiter.review(&Arc::default(), start + REVIEW_PERIOD * term);
            for n in 0..200 {
                send(&mut limiter, &format!("junk-{n}"), true);
                if term > 0 {
                    send(&mut limiter, "real", true);
                }
            }
            assert_eq!((limiter.has_series(&key("real")), limiter.series.len()), (term > 0, MAX_UNLISTED));
        }
        assert_eq!(*limiter.series[&key("real")].figures, 600);
    }

    #[test]
    fn unlisted_names_make_way_when_listed_models_need_all_the_series() {
        let (mut limiter, start) = (CardinalityLimiter::default(), Instant::now());
        let listed: Arc<HashSet<Arc<str>>> = Arc::new((0..MAX_SERIES).map(|n| n.to_string().into()).collect());
        send(&mut limiter, "junk", true);
        for term in 0..2 {
            limiter.review(&listed, start + REVIEW_PERIOD * term);
            listed.iter().for_each(|model| send(&mut limiter, model, true));
        }
        assert!(listed.iter().all(|model| limiter.has_series(&key(model))));
    }

    #[test]
    fn nobody_loses_a_series_that_nobody_wants() {
        let (mut limiter, start) = (CardinalityLimiter::default(), Instant::now());
        (0..MAX_UNLISTED).for_each(|n| send(&mut limiter, &n.to_string(), true));
        (0..4).for_each(|term| limiter.review(&Arc::default(), start + REVIEW_PERIOD * term));
        assert_eq!(limiter.series.len(), MAX_UNLISTED);
    }
}

use usher_api::Count;

use super::*;

/// Replicas on one stream, which delivers when it is told to.
struct Rig {
    replicas: Vec<Budgets>,
    now: Instant,
    is_store_up: bool,
    serial: u64,
}

const TENANT: Tenant = None;
/// 100 tokens, by the first estimate.
const SMALL: Size = Size { prompt_bytes: 100, choices: 1, max_output_tokens: Some(50) };

fn counts(input: u32, cached: u32, output: u32) -> Counts {
    let [input, cached, output] = [input, cached, output].map(|tokens| Count { tokens, is_estimate: false });
    Counts { input, cached, output }
}

fn header<'a>(refusal: &'a Refusal, name: &str) -> &'a str {
    refusal.headers.iter().find(|(own, _)| own == name).map_or("", |(_, value)| value)
}

impl Rig {
    /// It begins at noon.
    fn new(replicas: u64, limits: &str) -> Self {
        let now = Instant::now();
        let table = Arc::new(LimitTable { usual: serde_json::from_str(limits).unwrap(), ..LimitTable::default() });
        let replica = |sidecar| {
            let mut budgets = Budgets::new(sidecar, replicas > 1, now);
            budgets.set_table(table.clone());
            budgets.set_clock(now, Duration::from_secs(DAY_S * 20_000 + DAY_S / 2));
            budgets
        };
        let mut rig = Self { replicas: (0..replicas).map(replica).collect(), now, is_store_up: true, serial: 0 };
        rig.exchange();
        rig
    }

    /// All announce at the same moment, and then read.
    fn exchange(&mut self) {
        let stream: Vec<_> = self.replicas.iter_mut().filter_map(|it| it.announce(self.now)).collect();
        for replica in self.replicas.iter_mut().filter(|_| self.is_store_up) {
            stream.iter().for_each(|announcement| replica.receive(announcement.clone(), false, self.now));
        }
    }

    fn wait(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            self.exchange();
        }
    }

    /// Sends so many requests to each replica at once, and gives their rulings by replica.
    fn burst(&mut self, count: usize, size: Size) -> Vec<Vec<Ruling>> {
        for replica in &mut self.replicas {
            for _ in 0..count {
                self.serial += 1;
                replica.claim(RequestId { origin: 0, serial: self.serial }, &TENANT, size, self.now);
            }
        }
        (0..3).for_each(|_| self.exchange());
        self.now += PATIENCE;
        let rulings =
            |it: &mut Budgets| std::iter::from_fn(|| it.next_ruling(self.now)).map(|(_, ruling)| ruling).collect();
        self.replicas.iter_mut().map(rulings).collect()
    }

    fn admitted(&mut self, count: usize) -> Vec<usize> {
        self.burst(count, SMALL).iter().map(|rulings| rulings.iter().flatten().count()).collect()
    }

    fn serve(&mut self, size: Size, counts: Counts) -> Result<(), Refusal> {
        let reservation = self.burst(1, size)[0].remove(0)?;
        self.replicas[0].release(&TENANT, reservation.unwrap());
        self.replicas[0].spend(&TENANT, reservation, counts, true, self.now);
        Ok(())
    }

    fn used(&self) -> u64 {
        self.replicas[0].standings(self.now)[0].used
    }
}

#[test]
fn no_minute_has_more_than_the_limit_and_a_refusal_says_when_there_is_room() {
    let mut rig = Rig::new(1, r#"{"tokensPerMinute": 1000, "requestsPerMinute": 50}"#);
    assert_eq!(rig.admitted(6), [6]);
    rig.wait(20);
    assert_eq!(rig.admitted(6), [4]);
    let refusal = rig.serve(SMALL, Counts::default()).unwrap_err();
    let names = ["limit-tokens", "remaining-tokens", "reset-tokens", "remaining-requests"];
    assert_eq!(names.map(|name| header(&refusal, &format!("x-ratelimit-{name}"))), ["1000", "0", "60s", "40"]);
    assert_eq!(refusal.retry_after_s, Some(40));
    rig.wait(38);
    assert_eq!(rig.admitted(1), [0]);
    rig.wait(1);
    assert_eq!(rig.admitted(9), [6]);
}

#[test]
fn a_request_is_settled_on_its_counts_with_cached_tokens_at_their_weight() {
    let mut rig = Rig::new(1, r#"{"tokensPerMinute": 5000, "cachedTokenWeight": 0.25}"#);
    rig.serve(SMALL, counts(1000, 800, 30)).unwrap();
    assert_eq!(rig.used(), 430);
}

#[test]
fn a_client_that_asks_for_more_than_its_limit_but_uses_little_is_served() {
    let mut rig = Rig::new(1, r#"{"tokensPerMinute": 10000}"#);
    rig.replicas[0].spend(&TENANT, None, counts(50, 0, 50), false, rig.now);
    let greedy = Size { max_output_tokens: Some(32_000), ..SMALL };
    let served = (0..200).take_while(|_| rig.serve(greedy, counts(50, 0, 50)).is_ok()).count();
    assert!((97..=99).contains(&served), "{served}");
}

#[test]
fn a_day_ends_at_midnight_and_counts_what_earlier_sidecars_spent() {
    let mut rig = Rig::new(1, r#"{"tokensPerDay": 1000}"#);
    (0..2).for_each(|_| rig.replicas[0].recall(TENANT, 7, (850, 0), rig.now));
    rig.serve(SMALL, counts(50, 0, 50)).unwrap();
    let refusal = rig.serve(SMALL, Counts::default()).unwrap_err();
    assert_eq!((refusal.retry_after_s, header(&refusal, "x-should-retry")), (Some(12 * 3600), "false"));
    rig.now += Duration::from_secs(12 * 3600);
    assert_eq!(rig.admitted(20), [10]);
}

#[test]
fn a_request_waits_a_moment_for_the_end_of_the_one_before_it() {
    let mut rig = Rig::new(1, r#"{"concurrent": 1}"#);
    let first = rig.burst(1, SMALL)[0].remove(0).unwrap().unwrap();
    assert_eq!(rig.admitted(1), [0]);
    let budgets = &mut rig.replicas[0];
    budgets.claim(RequestId { origin: 1, serial: 1 }, &TENANT, SMALL, rig.now);
    assert!(budgets.next_ruling(rig.now).is_none());
    budgets.release(&TENANT, first);
    assert!(budgets.next_ruling(rig.now).unwrap().1.is_ok());
}

#[test]
fn replicas_that_are_asked_at_the_same_moment_admit_one_budget_between_them() {
    for (limits, count, least, most) in [
        (r#"{"tokensPerMinute": 1000}"#, 22, 10, 10),
        (r#"{"concurrent": 1}"#, 5, 1, 1),
        (r#"{"tokensPerDay": 100000}"#, 900, 1000, 1050),
    ] {
        let admitted: usize = Rig::new(3, limits).admitted(count).iter().sum();
        assert!((least..=most).contains(&admitted), "{limits}: {admitted}");
    }
}

#[test]
fn without_the_store_each_replica_keeps_to_its_share_and_all_of_it_counts_afterwards() {
    let mut rig = Rig::new(3, r#"{"tokensPerDay": 3000}"#);
    assert_eq!(rig.admitted(4), [4; 3]);
    rig.exchange();
    rig.is_store_up = false;
    assert_eq!(rig.admitted(2), [2; 3]);
    rig.wait(30);
    assert_eq!(rig.admitted(30), [4; 3]);
    rig.is_store_up = true;
    rig.replicas.iter_mut().for_each(Budgets::announce_all);
    rig.wait(5);
    assert_eq!((rig.used(), rig.admitted(1)), (3000, vec![0; 3]));
}

#[test]
fn what_a_dead_replica_had_open_is_free_after_a_few_seconds() {
    let mut rig = Rig::new(2, r#"{"concurrent": 6}"#);
    assert_eq!(rig.admitted(3), [3, 3]);
    rig.replicas.pop();
    assert_eq!(rig.admitted(1), [0]);
    rig.wait(6);
    assert_eq!(rig.admitted(9), [3]);
}

#[test]
fn the_filters_are_told_of_a_tenant_for_as_long_as_it_is_at_its_limit() {
    let mut rig = Rig::new(1, r#"{"requestsPerMinute": 2}"#);
    let barred = [(1, 0), (1, 0), (0, 30), (0, 30)].map(|(requests, seconds)| {
        rig.admitted(requests);
        rig.wait(seconds);
        rig.replicas[0].barred(rig.now).len()
    });
    assert_eq!(barred, [0, 1, 1, 0]);
}

//! Draws a sound pool from a seed, and plants one cause of trouble in it.

use std::time::Duration;

use fastrand::Rng;
use usher_picker::{Policy, Slo, WhenLate};

use super::{
    draw::{Dice, measure},
    traffic::{Arrivals, Traffic},
};
use crate::{
    Change, ChangeKind, Fault, Page, Server, Setup, Workload,
    content::mix,
    engine::{Hardware, Profile},
};

/// The traffic lasts this long. A pool that would need more requests for that, or get fewer, is drawn again.
const SPAN: Duration = Duration::from_secs(120);
const REQUESTS: std::ops::RangeInclusive<u32> = 200..=4000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Some pods or all of them crash, hang, sleep, cut their responses off or answer 500.
    BrokenPods,
    /// They answer 429.
    Throttling,
    /// All answer 401.
    WrongKey,
    NoPods,
    SlowPod,
    Overload,
    TightTargets,
    SmallCaches,
    CachingOff,
}

#[derive(Debug)]
pub struct Incident {
    pub workload: Workload,
    pub setup: Setup,
    /// When to look at it.
    pub after: Duration,
}

impl Cause {
    pub const ALL: [Self; 9] = [
        Self::BrokenPods,
        Self::Throttling,
        Self::WrongKey,
        Self::NoPods,
        Self::SlowPod,
        Self::Overload,
        Self::TightTargets,
        Self::SmallCaches,
        Self::CachingOff,
    ];
}

impl Incident {
    /// The cause strikes the model `0`. There may be a second one, which is sound.
    pub fn draw(seed: u64, cause: Option<Cause>) -> Self {
        let mut dice = Dice(Rng::with_seed(mix(2, seed)));
        loop {
            if let Some(incident) = Self::try_to_draw(&mut dice, seed, cause) {
                return incident;
            }
        }
    }

    fn try_to_draw(dice: &mut Dice, seed: u64, cause: Option<Cause>) -> Option<Self> {
        let drawn = dice.traffic();
        // Longer conversations would not reach their full load in time.
        let mut traffic = Traffic { arrivals: Arrivals::Poisson, oversized: 0.0, turns: drawn.turns.min(5), ..drawn };
        let is_of_caches = matches!(cause, Some(Cause::SmallCaches | Cause::CachingOff));
        if is_of_caches {
            let prompt_tokens = dice.between(8000.0..=40_000.0) as u32;
            let output_tokens = dice.between(10.0..=100.0) as u32;
            traffic = Traffic { prompt_tokens, output_tokens, turns: 10, spread: 1.0, system_tokens: 0, ..traffic };
        }
        // The measure of capacity waits for the longest response, so it is too low unless all are alike.
        traffic.spread = if cause == Some(Cause::Overload) { 1.0 } else { traffic.spread };
        let profiles = Profile::shipped();
        let mut server = Server::from(Hardware::from(&profiles[dice.0.usize(..profiles.len())]));
        server.ranks = dice.one_of([1, 1, 1, 2]);
        server.page =
            dice.one_of([Page::Full, Page::Full, Page::Full, if is_of_caches { Page::Full } else { Page::Counts }]);
        let pods = dice.0.usize(if cause == Some(Cause::SlowPod) { 3 } else { 1 }..=8);
        let capacity = measure(&vec![server; pods], &traffic, seed);
        let load = if cause == Some(Cause::Overload) { 1.5..=3.0 } else { 0.1..=0.4 };
        traffic.rate = capacity.requests_per_second * dice.between(load);
        traffic.pause = Duration::from_secs_f64(dice.between(1.0..=3.0));

        let mut setup =
            Setup { non_streamed: traffic.non_streamed, usage: traffic.usage, ..Setup::new(Policy::Usher, 0, seed) };
        setup.servers = vec![server; pods];
        if dice.chance(0.3) && cause != Some(Cause::Overload) {
            setup.servers.extend(vec![Server { model: 1, ..server }; pods]);
            (traffic.second_model, traffic.rate) = (0.5, 2.0 * traffic.rate);
        }
        traffic.requests = Some((traffic.rate * SPAN.as_secs_f64()) as u32).filter(|it| REQUESTS.contains(it))?;
        let loose = capacity.alone * 10 * traffic.spread as u32 + Duration::from_secs(1);
        let slo = Slo { ttft: loose, ttft_per_1k: Duration::ZERO, tpot: loose / traffic.output_tokens };
        setup.targets = dice.chance(0.3).then_some((slo, WhenLate::Wait));

        let at = SPAN.mul_f64(dice.between(0.2..=0.4));
        let strike = |count: usize, kind| Vec::from_iter((0..count).map(|pod| Change { at, pod, kind }));
        let some = dice.one_of([1, pods.div_ceil(2), pods]);
        let share = dice.between(0.1..=1.0);
        match cause {
            None if pods > 3 => setup.changes = strike(1, dice.one_of([ChangeKind::Join, ChangeKind::Leave])),
            None => {}
            Some(Cause::BrokenPods) => {
                let (errors, all) = (Fault::Status { status: 500, share }, Fault::Status { status: 500, share: 1.0 });
                let fault =
                    dice.one_of([Fault::Crash, Fault::Hang, Fault::Freeze, Fault::Sleep, Fault::Reset, errors, all]);
                setup.changes = strike(some, ChangeKind::Break(fault));
            }
            Some(Cause::Throttling) => {
                setup.changes = strike(some, ChangeKind::Break(Fault::Status { status: 429, share }))
            }
            Some(Cause::WrongKey) => {
                setup.changes = strike(pods, ChangeKind::Break(Fault::Status { status: 401, share: 1.0 }))
            }
            Some(Cause::NoPods) => setup.changes = strike(pods, ChangeKind::Leave),
            Some(Cause::SlowPod) => setup.changes = strike(1, ChangeKind::Speed(dice.between(0.05..=0.15))),
            Some(Cause::Overload) => {
                setup.targets.iter_mut().for_each(|it| it.1 = dice.one_of([WhenLate::Wait, WhenLate::Refuse]));
            }
            Some(Cause::TightTargets) => {
                // A response may be stalled once, so a target cannot be too tight for a shorter one.
                Some(()).filter(|()| capacity.alone > Slo::STALL_ALLOWANCE * 3 && traffic.second_model == 0.0)?;
                let tight = capacity.alone / 10;
                setup.targets = Some((Slo { ttft: tight, tpot: tight / traffic.output_tokens, ..slo }, WhenLate::Wait));
            }
            Some(Cause::SmallCaches) => {
                // Each conversation is under way for its turns, and each cache holds a part of its share of them.
                let live = traffic.rate * (1.0 - traffic.second_model) * (traffic.pause + capacity.alone).as_secs_f64();
                let held = live / (pods as f64 * f64::from(server.ranks)) * dice.between(0.2..=0.5);
                let longest = f64::from(traffic.prompt_tokens + traffic.turns * (traffic.output_tokens + 100));
                let kv_tokens = (Some(held).filter(|&held| held > 1.2)? * longest) as u64;
                setup.servers[..pods].iter_mut().for_each(|server| server.hardware.kv_tokens = kv_tokens);
            }
            Some(Cause::CachingOff) => setup.servers[..pods].iter_mut().for_each(|it| it.limits.prefix_caching = false),
        }
        Some(Self {
            workload: traffic.workload(seed),
            setup,
            after: at + Duration::from_secs_f64(dice.between(30.0..=60.0)),
        })
    }
}

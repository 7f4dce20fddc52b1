//! Turns a model server's page into [`Metrics`], whichever engine wrote it. No IO.

mod sources;
#[cfg(test)]
mod tests;

use std::{hash::BuildHasher as _, ops::Range, sync::Arc, time::Duration};

use foldhash::{HashMap, fast::FixedState};
use usher_api::engines::{Quantity, VLLM};
use usher_picker::{Adapters, Metrics};
use usher_promtext::{Labels, Sample};

use self::sources::{Combine, Source};
use super::Config;

/// How many engines, models or adapters of one page are kept.
const MOST: usize = 256;
const LONGEST_NAME: usize = 1024;

#[derive(Debug)]
pub struct Parser {
    sources: Vec<Source>,
    /// The positions of the sources that have each name.
    by_name: HashMap<Box<[u8]>, Vec<usize>>,
    /// The first bytes of every wanted name. A page has hundreds of lines, and nearly all fail this test.
    heads: Vec<u64>,
    /// Covers as much of a head as the shortest name fills.
    mask: u64,
}

impl Default for Parser {
    fn default() -> Self {
        Self::new(&Config::default())
    }
}

impl Parser {
    pub fn new(config: &Config) -> Self {
        let sources = sources::all(config);
        let names = || sources.iter().map(|source| source.spec.name.as_bytes());
        let mask = head(&[0xff; 8][..names().map(<[u8]>::len).fold(8, usize::min)]);
        let mut heads: Vec<_> = names().map(|name| head(name) & mask).collect();
        heads.sort_unstable();
        heads.dedup();
        let mut by_name = HashMap::<_, Vec<_>>::default();
        names().zip(0..).for_each(|(name, position)| by_name.entry(name.into()).or_default().push(position));
        Self { sources, by_name, heads, mask }
    }

    /// The page of each data-parallel rank, or one for the whole server. `None` if nothing on it is known.
    pub fn parse_ranks(&self, page: &[u8]) -> Option<Vec<Metrics>> {
        let (tallies, models) = self.tally(page);
        let Some((label, ranks)) = self.ranks(&tallies) else {
            return Some(vec![self.combine(&tallies, models, 1).or_else(|| self.parse(&as_vllms(page)?))?]);
        };
        let of_rank = |rank: u16| {
            let own: Vec<_> = tallies.iter().map(|tally| tally.of_rank(label, rank)).collect();
            Some(Metrics { rank, ..self.combine(&own, models.clone(), ranks.len())? })
        };
        ranks.clone().map(of_rank).collect()
    }

    /// The whole server as one.
    fn parse(&self, page: &[u8]) -> Option<Metrics> {
        let (tallies, models) = self.tally(page);
        self.combine(&tallies, models, 1)
    }

    /// The label that numbers the ranks, and its values, if the server is one that can be told which rank to use.
    fn ranks(&self, tallies: &[Tally<'_>]) -> Option<(&'static str, Range<u16>)> {
        let mut running = self.sources.iter().zip(tallies).filter(|(source, _)| source.quantity == Quantity::Running);
        let (source, tally) =
            running.find(|(_, tally)| !tally.engines.is_empty()).filter(|(_, tally)| tally.engines.len() > 1)?;
        let label = source.rank_label?;
        let mut ranks: Vec<_> = tally.engines.iter().map(|reading| reading.rank(label)).collect::<Option<_>>()?;
        ranks.sort_unstable();
        // They may be some of a larger group's.
        let all = ranks[0]..ranks[0].checked_add(ranks.len() as u16)?;
        all.clone().eq(ranks).then_some((label, all))
    }

    fn tally<'a>(&self, page: &'a [u8]) -> (Vec<Tally<'a>>, Vec<Arc<str>>) {
        let mut tallies = vec![Tally::default(); self.sources.len()];
        let mut models = Vec::new();
        for line in usher_promtext::lines(page).filter(|line| self.heads.contains(&(head(line) & self.mask))) {
            let name = &line[..memchr::memchr3(b'{', b' ', b'\t', line).unwrap_or(0)];
            let Some(positions) = self.by_name.get(name) else { continue };
            let Some(sample) = Sample::parse(line) else { continue };
            for &position in positions.iter().filter(|&&position| self.sources[position].spec.admits(sample.labels)) {
                tallies[position].add(&self.sources[position], sample);
                if matches!(self.sources[position].quantity, Quantity::Waiting | Quantity::Running) {
                    remember(&mut models, &sample.labels.get("model_name").unwrap_or_default());
                }
            }
        }
        (tallies, models)
    }

    /// The tallies are of one of so many `ranks`.
    fn combine(&self, tallies: &[Tally<'_>], models: Vec<Arc<str>>, ranks: usize) -> Option<Metrics> {
        let found = |quantity| {
            let mut found = self.sources.iter().zip(tallies);
            found.find(|(source, tally)| source.quantity == quantity && !tally.engines.is_empty())
        };
        let value = |quantity| found(quantity).map(|(source, tally)| tally.total(source.combine, ranks));
        let count = |quantity, more| Some((value(quantity)? + value(more).unwrap_or(0.0)).round() as u32);
        let kv_tokens =
            value(Quantity::KvTokens).or_else(|| Some(value(Quantity::BlockSize)? * value(Quantity::Blocks)?));
        let metrics = Metrics {
            waiting: count(Quantity::Waiting, Quantity::AlsoWaiting),
            running: count(Quantity::Running, Quantity::AlsoRunning),
            kv_usage: value(Quantity::KvUsage)
                .or_else(|| Some(value(Quantity::UsedBlocks)? / value(Quantity::Blocks)?))
                .map(|share| share.min(1.0)),
            kv_tokens: kv_tokens.filter(|&tokens| Quantity::KvTokens.is_plausible(tokens)).map(|tokens| tokens as u64),
            models,
            // vLLM leaves a series behind for every set of adapters, and its value is the time when it was last true.
            adapters: found(Quantity::LoraInfo).and_then(|(_, tally)| adapters(tally.engines.first()?.labels)),
            ..Metrics::default()
        };
        let prefill_time =
            value(Quantity::PrefillSeconds).and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        (metrics != Metrics::default()).then(|| Metrics {
            engines: found(Quantity::Running).map_or(0, |(_, tally)| tally.engines.len() as u32),
            asleep: value(Quantity::Awake).is_some_and(|share| share < 1.0),
            prefix_caching: value(Quantity::PrefixCaching).map(|flag| flag > 0.0),
            started: value(Quantity::Started),
            generated_tokens: value(Quantity::GeneratedTokens),
            prefilled: value(Quantity::PrefilledTokens).zip(prefill_time),
            ..metrics
        })
    }
}

/// What a page has for one source: the greatest sample of each engine.
#[derive(Clone, Default)]
struct Tally<'a> {
    engines: Vec<Reading<'a>>,
}

#[derive(Clone)]
struct Reading<'a> {
    engine: u64,
    value: f64,
    labels: Labels<'a>,
}

impl Reading<'_> {
    fn rank(&self, label: &str) -> Option<u16> {
        self.labels.get(label)?.parse().ok()
    }
}

impl<'a> Tally<'a> {
    /// A value that only one series gives, such as the process's start, holds for every rank.
    fn of_rank(&self, label: &str, rank: u16) -> Self {
        let is_own =
            |reading: &&Reading<'_>| self.engines.len() == 1 || reading.rank(label).is_none_or(|own| own == rank);
        Self { engines: self.engines.iter().filter(is_own).cloned().collect() }
    }

    fn add(&mut self, source: &Source, sample: Sample<'a>) {
        let value = source.label.map_or(Some(sample.value), |label| number(&sample.labels.get(label)?));
        let Some(value) = value.filter(|&value| source.quantity.is_plausible(value)) else { return };
        let engine = if matches!(source.combine, Combine::Max | Combine::Total) { 0 } else { engine(sample) };
        let reading = Reading { engine, value, labels: sample.labels };
        match self.engines.iter().position(|known| known.engine == engine) {
            Some(at) if value >= self.engines[at].value => self.engines[at] = reading,
            None if self.engines.len() < MOST => self.engines.push(reading),
            _ => {}
        }
    }

    fn total(&self, combine: Combine, ranks: usize) -> f64 {
        let sum: f64 = self.engines.iter().map(|reading| reading.value).sum();
        match combine {
            Combine::Sum | Combine::Max => sum,
            Combine::Mean => sum / self.engines.len() as f64,
            Combine::Total => sum / ranks as f64,
        }
    }
}

/// Tells engines apart by their labels, less those under which one engine repeats itself: every tensor, pipeline or
/// expert rank reports the same queue, and SGLang adds a series for each priority beside the total.
fn engine(sample: Sample<'_>) -> u64 {
    let repeats = |label: &str| {
        (label.ends_with("_rank") && label != "dp_rank") || (label == "priority" && sample.name.starts_with("sglang"))
    };
    let labels = sample.labels.iter().filter(|(name, _)| !repeats(name));
    labels.map(|pair| FixedState::default().hash_one(pair)).fold(0, u64::wrapping_add)
}

/// The samples of a page that has vLLM's gauges under another prefix, with vLLM's prefix.
fn as_vllms(page: &[u8]) -> Option<Vec<u8>> {
    let running = VLLM.gauges.iter().find(|gauge| gauge.quantity == Quantity::Running)?;
    let samples = || usher_promtext::lines(page).filter_map(|line| Some((line, Sample::parse(line)?)));
    let prefix = samples().find_map(|(_, sample)| sample.name.strip_suffix(running.name))?;
    let renamed =
        samples().filter_map(|(line, _)| Some([VLLM.prefix.as_bytes(), line.strip_prefix(prefix.as_bytes())?, b"\n"]));
    Some(renamed.flatten().flatten().copied().collect())
}

/// A label's value, which may be one of Python's booleans.
fn number(text: &str) -> Option<f64> {
    match text {
        "False" => Some(0.0),
        "True" => Some(1.0),
        _ => text.parse().ok(),
    }
}

fn adapters(labels: Labels<'_>) -> Option<Adapters> {
    let mut active = Vec::new();
    for list in ["running_lora_adapters", "waiting_lora_adapters"].into_iter().filter_map(|label| labels.get(label)) {
        list.split(',').for_each(|name| remember(&mut active, name.trim()));
    }
    Some(Adapters { slots: labels.get("max_lora")?.parse().ok()?, active })
}

fn remember(names: &mut Vec<Arc<str>>, name: &str) {
    if (1..=LONGEST_NAME).contains(&name.len()) && names.len() < MOST && !names.iter().any(|known| **known == *name) {
        names.push(name.into());
    }
}

/// The first eight bytes, padded with zeros.
fn head(text: &[u8]) -> u64 {
    match text.first_chunk() {
        Some(&bytes) => u64::from_le_bytes(bytes),
        None => text.iter().rfold(0, |head, &byte| head << 8 | u64::from(byte)),
    }
}
